// The running softmax of one tile, with a row in each lane.
//
// Note [Shift]. Weights are exp(score - shift). The shift need not be the maximum: any score that
// the row has seen will do, unless a weight then grows too large. So a plain block is first
// weighed with the shift as it stands, straight from the registers of the product, and nothing is
// rescaled. Only if that fails are its scores stored, searched for their maximum, and weighed.
#pragma once

#include "maths.h"
#include "operands.h"

namespace hotshoe {
namespace {

// Writes the weights of two neighbouring slots as words: see Note [Words].
template <class T>
HOTSHOE_INLINE void store_weights(float* weights, int slot, int v, Floats even, Floats odd) {
  float* to = weights + (slot >> (kPerWord<T> - 1)) * kTileRows + v * kLanes;
  if constexpr (kPaired<T>) {
    at(to) = Isa::pack_pairs(even, odd);
  } else {
    at(to) = even, at(to + kTileRows) = odd;
  }
}

// Finishes a product of q and k.
template <class T>
struct Weigh {
  template <int Rows, int Width>
  HOTSHOE_INLINE void operator()(int first, const Floats (&dots)[Rows][Width]) const {
    HOTSHOE_UNROLL
    for (int v = 0; v < Width; ++v) {
      const Floats offset = offsets[v];
      Floats sum = sums[v];
      HOTSHOE_UNROLL
      for (int r = 0; r < Rows; r += 2) {
        const Floats even = exp2_for<T>(dots[r][v] * to_exp2 + offset);
        Floats odd{};
        if constexpr (Rows > 1) odd = exp2_for<T>(dots[r + 1][v] * to_exp2 + offset);
        sum += even + odd;
        store_weights<T>(weights, first + r, v, even, odd);
      }
      sums[v] = sum;
    }
  }

  float* weights;
  float to_exp2;
  const Floats* offsets;
  Floats* sums;
};

template <class T, int Width>
class Softmax {
  static constexpr float kLargestSum = 0x1p30f;
  static constexpr float kLargestOffset = 256;  // beyond this, rounding it would skew the weights

 public:
  // `scores` becomes the weights, in place.
  Softmax(float* scores, float to_exp2, float* shift, float* sum)
      : scores_(scores), to_exp2_(to_exp2), shift_(&at(shift)), sum_(&at(sum)) {}

  // `multiply(weigh)` runs the product. On failure the state is as it was.
  template <class Multiply>
  bool try_with_present_shift(Multiply multiply) const {
    Floats offsets[Width], sums[Width] = {};
    Ints is_safe = ~Ints{};
    HOTSHOE_UNROLL
    for (int v = 0; v < Width; ++v) {
      offsets[v] = shift_[v] * -to_exp2_;
      is_safe &= offsets[v] * offsets[v] < kLargestOffset * kLargestOffset;
    }
    if (Isa::any(~is_safe)) return false;
    multiply(Weigh<T>{scores_, to_exp2_, offsets, sums});
    HOTSHOE_UNROLL
    for (int v = 0; v < Width; ++v) is_safe &= sums[v] < kLargestSum;
    if (Isa::any(~is_safe)) return false;
    HOTSHOE_UNROLL
    for (int v = 0; v < Width; ++v) sum_[v] += sums[v];
    return true;
  }

  // To the largest of `count` scores. An odd count is followed by -inf.
  HOTSHOE_INLINE void raise_shift(int count) const {
    Floats max[Width];
    HOTSHOE_UNROLL
    for (int v = 0; v < Width; ++v) max[v] = shift_[v];
    for (const float* pair = scores_; pair < scores_ + count * kTileRows; pair += 2 * kTileRows) {
      HOTSHOE_UNROLL
      for (int v = 0; v < Width; ++v) {
        max[v] =
            Isa::max(Isa::max(at(pair + v * kLanes), at(pair + kTileRows + v * kLanes)), max[v]);
      }
    }
    HOTSHOE_UNROLL
    for (int v = 0; v < Width; ++v) shift_[v] = max[v];
  }

  // Weighs `count` stored scores. `kept` gets the share of the old sums that stays.
  void update(int count, Floats (&kept)[Width]) const {
    float* const scores = scores_;
    const float to_exp2 = to_exp2_;
    Floats shift[Width], sum[Width] = {};
    HOTSHOE_UNROLL
    for (int v = 0; v < Width; ++v) kept[v] = shift_[v];
    raise_shift(count);
    HOTSHOE_UNROLL
    for (int v = 0; v < Width; ++v) {
      shift[v] = shift_for(shift_[v]);
      kept[v] = exp2((kept[v] - shift[v]) * to_exp2);
    }
    for (int slot = 0; slot < count; slot += 2) {
      HOTSHOE_UNROLL
      for (int v = 0; v < Width; ++v) {
        const float* pair = scores + slot * kTileRows + v * kLanes;
        const Floats even = exp2_for<T>((at(pair) - shift[v]) * to_exp2);
        const Floats odd = exp2_for<T>((at(pair + kTileRows) - shift[v]) * to_exp2);
        sum[v] += even + odd;
        store_weights<T>(scores, slot, v, even, odd);
      }
    }
    HOTSHOE_UNROLL
    for (int v = 0; v < Width; ++v) sum_[v] = sum_[v] * kept[v] + sum[v];
  }

 private:
  float* const scores_;
  const float to_exp2_;
  Floats* const shift_;
  Floats* const sum_;
};

}  // namespace
}  // namespace hotshoe
