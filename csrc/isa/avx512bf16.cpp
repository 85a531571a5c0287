// AVX-512 with VNNI and BF16, whose `vdpbf16ps` multiplies and adds two pairs in each lane.
#include "avx512.h"

namespace hotshoe {
namespace {

struct Isa : Avx512 {
  static constexpr bool kPairsBFloat16 = true;

  static HOTSHOE_INLINE Floats dot_pairs(Floats sum, Floats a, Floats b) {
    return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
  }

  static HOTSHOE_INLINE Floats pack_pairs(Floats low, Floats high) {
    const __m512i interleave =
        _mm512_set_epi16(31, 15, 30, 14, 29, 13, 28, 12, 27, 11, 26, 10, 25, 9, 24, 8,  //
                         23, 7, 22, 6, 21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
    return Floats(_mm512_permutexvar_epi16(interleave, __m512i(_mm512_cvtne2ps_pbh(high, low))));
  }

  static HOTSHOE_INLINE Shorts to_bfloat16(Floats x) { return Shorts(_mm512_cvtneps_pbh(x)); }
};

}  // namespace
}  // namespace hotshoe

#include "../kernel/kernels.h"

namespace hotshoe {
extern const Kernels avx512bf16 = kKernels;
}
