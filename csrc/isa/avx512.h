// AVX-512 F, DQ, BW and VL: 32 registers of 16 lanes.
#pragma once

#include <immintrin.h>

#define HOTSHOE_LANES 16
#include "../kernel/portable.h"

namespace hotshoe {
namespace {

struct Avx512 : Portable {
  static constexpr int kTileVectors = 4;
  static constexpr int kSums = 24;

  static HOTSHOE_INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
  static HOTSHOE_INLINE bool any(Ints holds) { return _mm512_movepi32_mask(__m512i(holds)); }

  template <class Vector>
  static HOTSHOE_INLINE Vector load_part(const void* from, int bytes) {
    const std::uint64_t wanted = (std::uint64_t{1} << bytes) - 1;
    if constexpr (sizeof(Vector) == 64) {
      return Vector(_mm512_maskz_loadu_epi8(wanted, from));
    } else if constexpr (sizeof(Vector) == 32) {
      return Vector(_mm256_maskz_loadu_epi8(__mmask32(wanted), from));
    } else {
      return Vector(_mm_maskz_loadu_epi8(__mmask16(wanted), from));
    }
  }

  template <class Vector>
  static HOTSHOE_INLINE void store_part(void* to, Vector vector, int bytes) {
    const std::uint64_t wanted = (std::uint64_t{1} << bytes) - 1;
    if constexpr (sizeof(Vector) == 64) {
      _mm512_mask_storeu_epi8(to, wanted, __m512i(vector));
    } else if constexpr (sizeof(Vector) == 32) {
      _mm256_mask_storeu_epi8(to, __mmask32(wanted), __m256i(vector));
    } else {
      _mm_mask_storeu_epi8(to, __mmask16(wanted), __m128i(vector));
    }
  }

  static HOTSHOE_INLINE Bits extend(Shorts x) { return Bits(_mm512_cvtepu16_epi32(__m256i(x))); }
  static HOTSHOE_INLINE Bits extend(Bytes x) { return Bits(_mm512_cvtepu8_epi32(__m128i(x))); }
  static HOTSHOE_INLINE Floats from_float16(Shorts x) { return _mm512_cvtph_ps(__m256i(x)); }
  static HOTSHOE_INLINE Shorts to_float16(Floats x) {
    return Shorts(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
  }

#if defined(__AVX512VNNI__)
  static constexpr int kLargestByte = 255;
  static constexpr int kByteSums = kSums;

  // With the intrinsic, GCC 12 copies every sum to another register and back.
  static HOTSHOE_INLINE Floats dot_bytes(Floats sum, Floats unsigned_bytes, Floats signed_bytes) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(unsigned_bytes), "v"(signed_bytes));
    return sum;
  }

  static HOTSHOE_INLINE Floats pack_bytes(Floats a, Floats b, Floats c, Floats d) {
    const __m512i low = _mm512_packs_epi32(_mm512_cvtps_epi32(a), _mm512_cvtps_epi32(b));
    const __m512i high = _mm512_packs_epi32(_mm512_cvtps_epi32(c), _mm512_cvtps_epi32(d));
    const __m512i order = _mm512_set4_epi32(0x0F0B0703, 0x0E0A0602, 0x0D090501, 0x0C080400);
    return Floats(_mm512_shuffle_epi8(_mm512_packus_epi16(low, high), order));
  }

  static HOTSHOE_INLINE Ints to_integers(Floats x) { return Ints(_mm512_cvtps_epi32(x)); }
  static HOTSHOE_INLINE Bytes to_bytes(Ints x) { return Bytes(_mm512_cvtepi32_epi8(__m512i(x))); }
#endif

  // `reduce` leaves x - floor(x), or 0 for -inf, and `scalef` floors its exponent itself.
  template <class Power>
  static HOTSHOE_INLINE Floats exp2(Floats x, Power power) {
    return _mm512_scalef_ps(power(_mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC)),
                            x);
  }
};

}  // namespace
}  // namespace hotshoe
