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
