// exp and tanh on vectors, and the last step of a softmax.
#pragma once

#include "lanes.h"

namespace hotshoe {
namespace {

constexpr float kLog2e = 1.4426950408889634f;

// Both polynomials are minimax fits of 2**f on [0, 1], constrained to be exact at 0.
// This one's relative error is 8e-8.
HOTSHOE_INLINE Floats exp2(Floats x) {
  return Isa::exp2(x, [](Floats f) {
    const Floats tail = 0.0557999128f + f * (0.00901703079f + f * 0.00186712984f);
    return 1.0f + f * (0.693151312f + f * (0.24016445f + f * tail));
  });
}

// For the weights of values of type T. bfloat16 rounds at 4e-3, so 9e-5 is enough for it.
template <class T>
HOTSHOE_INLINE Floats exp2_for(Floats x) {
  if constexpr (!std::is_same_v<T, BFloat16>) return exp2(x);
  return Isa::exp2(x, [](Floats f) {
    return 1.0f + f * (0.695116632f + f * (0.227645677f + f * 0.0770664143f));
  });
}

HOTSHOE_INLINE Floats tanh(Floats x) {
  const Bits sign = Bits(x) & 0x80000000;
  const Floats size = Floats(Bits(x) ^ sign);
  const Floats decay = exp2(size * (-2 * kLog2e));
  const Floats far = Floats(Bits((1.0f - decay) / (1.0f + decay)) | sign);
  // Near zero that difference cancels, so the Taylor series takes over.
  const Floats s = x * x;
  const Floats tail = -17.0f / 315 + s * (62.0f / 2835 + s * (-1382.0f / 155925));
  const Floats near = x + x * s * (-1.0f / 3 + s * (2.0f / 15 + s * tail));
  return size < 0.4f ? near : far;
}

// Keeps the compiler from fusing the product that gave `x` into a later sum.
HOTSHOE_INLINE Floats rounded(Floats x) {
#if defined(__x86_64__) && (HOTSHOE_LANES < 16 || defined(__AVX512F__))
  asm("" : "+v"(x));
#elif defined(__aarch64__)
  asm("" : "+w"(x));
#else
  asm("" : "+m"(x));
#endif
  return x;
}

// What to subtract from scores with this maximum. A row with no visible key has -inf.
HOTSHOE_INLINE Floats shift_for(Floats max) { return max == -kInfinity ? Floats{} : max; }

// A finished softmax, with one row in each lane.
class Normaliser {
 public:
  // `sum` is that of exp(score - max). An absent sink is -inf. `gain` is dropout's.
  HOTSHOE_INLINE Normaliser(Floats max, Floats sum, Floats sink, float gain = 1) {
    max = rounded(max);
    max_ = Isa::max(max, sink);
    const Floats shift = shift_for(max_);
    const Floats kept = exp2((max - shift) * kLog2e);
    const Floats sunk = sink == kInfinity ? splat(1) : exp2((sink - shift) * kLog2e);
    total_ = sum * kept + sunk;
    factor_ = kept / total_ * gain;
    is_blind_ = sum == 0;
  }

  // From the weighted sum of values to the output.
  HOTSHOE_INLINE Floats operator()(Floats values) const {
    return is_blind_ ? Floats{} : values * factor_;
  }

  float lse(int lane) const { return max_[lane] + __builtin_logf(total_[lane]); }

 private:
  Floats max_, total_, factor_;
  Ints is_blind_;
};

}  // namespace
}  // namespace hotshoe
