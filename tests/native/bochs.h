// Included first in builds for Bochs 3.0, whose `vcvtne2ps2bf16` reads the upper half of its result
// from past its operand's end. Two `vcvtneps2bf16` give what the real one does.
#pragma once

#ifdef __AVX512BF16__
#include <immintrin.h>

#define _mm512_cvtne2ps_pbh(high, low)                                         \
  _mm512_inserti64x4(_mm512_castsi256_si512(__m256i(_mm512_cvtneps_pbh(low))), \
                     __m256i(_mm512_cvtneps_pbh(high)), 1)
#endif
