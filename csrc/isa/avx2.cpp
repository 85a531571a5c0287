// AVX2 with FMA and F16C: 16 registers of 8 lanes.
#include <immintrin.h>

#define HOTSHOE_LANES 8
#include "../kernel/portable.h"

namespace hotshoe {
namespace {

struct Isa : Portable {
  static HOTSHOE_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
  static HOTSHOE_INLINE bool any(Ints holds) { return _mm256_movemask_ps(__m256(holds)); }
  static HOTSHOE_INLINE Bits extend(Shorts x) { return Bits(_mm256_cvtepu16_epi32(__m128i(x))); }
  static HOTSHOE_INLINE Bits extend(Bytes x) {
    return Bits(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((long long)(x))));
  }
  static HOTSHOE_INLINE Floats from_float16(Shorts x) { return _mm256_cvtph_ps(__m128i(x)); }
  static HOTSHOE_INLINE Shorts to_float16(Floats x) {
    return Shorts(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
  }

  template <class Vector>
  static HOTSHOE_INLINE Vector load_part(const void* from, int bytes) {
    if constexpr (sizeof(Vector) == 32) {
      const Ints wanted = Ints{0, 4, 8, 12, 16, 20, 24, 28} < bytes;
      if (__builtin_expect(bytes % 4 == 0, true)) {
        return Vector(_mm256_maskload_ps(static_cast<const float*>(from), __m256i(wanted)));
      }
    }
    return Portable::load_part<Vector>(from, bytes);
  }

  static constexpr int kLargestByte = 127;  // with any more, `vpmaddubsw` could saturate

  static HOTSHOE_INLINE Floats dot_bytes(Floats sum, Floats unsigned_bytes, Floats signed_bytes) {
    const __m256i pairs = _mm256_maddubs_epi16(__m256i(unsigned_bytes), __m256i(signed_bytes));
    sum = Floats(Ints(sum) + Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1))));
    asm("" : "+x"(sum));  // or the compiler reorders the sums, and runs out of registers
    return sum;
  }

  static HOTSHOE_INLINE Floats pack_bytes(Floats a, Floats b, Floats c, Floats d) {
    const __m256i low = _mm256_packs_epi32(_mm256_cvtps_epi32(a), _mm256_cvtps_epi32(b));
    const __m256i high = _mm256_packs_epi32(_mm256_cvtps_epi32(c), _mm256_cvtps_epi32(d));
    const __m128i order = _mm_set_epi32(0x0F0B0703, 0x0E0A0602, 0x0D090501, 0x0C080400);
    return Floats(
        _mm256_shuffle_epi8(_mm256_packus_epi16(low, high), _mm256_set_m128i(order, order)));
  }

  static HOTSHOE_INLINE Ints to_integers(Floats x) { return Ints(_mm256_cvtps_epi32(x)); }

  static HOTSHOE_INLINE Bytes to_bytes(Ints x) {
    const __m256i lowest = _mm256_shuffle_epi8(__m256i(x), _mm256_set1_epi32(0x0C080400));
    const __m256i joined = _mm256_permutevar8x32_epi32(lowest, _mm256_set1_epi64x(4ll << 32));
    return Bytes(_mm_cvtsi128_si64(_mm256_castsi256_si128(joined)));
  }

  template <class Power>
  static HOTSHOE_INLINE Floats exp2(Floats x, Power power) {
    x = max(splat(-127), _mm256_min_ps(splat(127), x));
    const Floats whole = _mm256_floor_ps(x);
    return power(x - whole) * Floats((Bits(_mm256_cvtps_epi32(whole)) + 127) << 23);
  }
};

}  // namespace
}  // namespace hotshoe

#include "../kernel/kernels.h"

namespace hotshoe {
extern const Kernels avx2 = kKernels;
}
