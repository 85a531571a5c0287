// Arm's Advanced SIMD: 32 registers of 4 lanes.
#pragma once

#include <arm_neon.h>

#define HOTSHOE_LANES 4
#include "../kernel/portable.h"

namespace hotshoe {
namespace {

struct Neon : Portable {
  static constexpr int kTileVectors = 4;
  static constexpr int kSums = 24;

  static HOTSHOE_INLINE Floats max(Floats a, Floats b) { return vmaxq_f32(a, b); }

  using Portable::extend;
  static HOTSHOE_INLINE Bits extend(Shorts x) { return vmovl_u16(x); }
  static HOTSHOE_INLINE Floats from_float16(Shorts x) {
    return vcvt_f32_f16(vreinterpret_f16_u16(x));
  }
  static HOTSHOE_INLINE Shorts to_float16(Floats x) {
    return vreinterpret_u16_f16(vcvt_f16_f32(x));
  }

  template <class Power>
  static HOTSHOE_INLINE Floats exp2(Floats x, Power power) {
    x = max(splat(-127), vminq_f32(splat(127), x));
    const Floats whole = vrndmq_f32(x);
    return power(x - whole) * Floats((Bits(vcvtq_s32_f32(whole)) + 127) << 23);
  }
};

}  // namespace
}  // namespace hotshoe
