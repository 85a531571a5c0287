// From q . k to a score.
#pragma once

#include "maths.h"
#include "operands.h"

namespace hotshoe {
namespace {

inline float alibi_slope_of(const Problem& problem, const Sequence& sequence, Row row) {
  return problem.alibi_slopes[sequence.number * problem.alibi_step + row.head];
}

// Plain scores stay as q . k, and their scale is folded into the exponential. The others are
// `adjusted` first. Either way a stored score times `unit` is the contract's score.
class Scoring {
 public:
  explicit Scoring(const Problem& problem)
      : is_capped(problem.softcap > 0),
        is_adjusted(is_capped || problem.mask.data || problem.alibi_slopes ||
                    !(problem.scale > 1e-20f && problem.scale < 1e20f)),
        unit(is_adjusted ? 1 : problem.scale),
        to_exp2(unit * kLog2e),
        cap_(problem.softcap < kLargestCap ? problem.softcap : kLargestCap),
        factor_(is_capped ? finite(double(problem.scale) / cap_) : problem.scale) {}

  // Rounded, so that no pass fuses it with the bias while another does not.
  HOTSHOE_INLINE Floats adjusted(Floats dot) const {
    return rounded(is_capped ? tanh(rounded(dot * factor_)) * cap_ : dot * factor_);
  }

  // The derivative of the cap, at a score that it produced.
  HOTSHOE_INLINE Floats slope(Floats capped) const {
    const Floats squashed = capped / cap_;
    return 1.0f - squashed * squashed;
  }

  // ALiBi. `offset` is a key's index less that of the key with which its query is aligned.
  static HOTSHOE_INLINE Floats penalised(Floats score, Floats alibi_slope, Bits offset) {
    const Floats distance =
        Floats(Bits(__builtin_convertvector(Ints(offset), Floats)) & 0x7FFFFFFF);
    return score - rounded(alibi_slope * distance);
  }

  // A hidden key stays hidden even if its score is NaN.
  static HOTSHOE_INLINE Floats biased(Floats score, Floats bias) {
    return bias == -kInfinity ? bias : score + bias;
  }

  const bool is_capped, is_adjusted;
  const float unit, to_exp2;

 private:
  // A larger one bends no score below 1e21 either, and score / cap would be flushed to zero.
  static constexpr float kLargestCap = 1e25f;

  static float finite(double x) { return x > 3e38 ? 3e38f : x < -3e38 ? -3e38f : float(x); }

  const float cap_, factor_;
};

}  // namespace
}  // namespace hotshoe
