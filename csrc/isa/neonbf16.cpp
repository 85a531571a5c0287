// Advanced SIMD with FEAT_BF16, whose `bfdot` multiplies and adds two pairs in each lane.
#include "neon.h"

namespace hotshoe {
namespace {

struct Isa : Neon {
  static constexpr bool kPairsBFloat16 = true;

  static HOTSHOE_INLINE Floats dot_pairs(Floats sum, Floats a, Floats b) {
    return vbfdotq_f32(sum, vreinterpretq_bf16_f32(a), vreinterpretq_bf16_f32(b));
  }

  static HOTSHOE_INLINE Floats pack_pairs(Floats low, Floats high) {
    const uint16x4x2_t pairs = vzip_u16(to_bfloat16(low), to_bfloat16(high));
    return vreinterpretq_f32_u16(vcombine_u16(pairs.val[0], pairs.val[1]));
  }

  static HOTSHOE_INLINE Shorts to_bfloat16(Floats x) {
    return vreinterpret_u16_bf16(vcvt_bf16_f32(x));
  }
};

}  // namespace
}  // namespace hotshoe

#include "../kernel/kernels.h"

namespace hotshoe {
extern const Kernels neonbf16 = kKernels;
}
