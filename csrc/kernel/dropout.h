// Which weights dropout keeps.
//
// Note [Dropout]. The choice is a hash of the seed, the sequence's number, the head, the query and
// the key. So no mask is stored, every pass finds the same one, and no schedule can change it.
// A row gets 64 well mixed bits once. A key then costs two rounds of multiplying and shifting.
#pragma once

#include "operands.h"

namespace hotshoe {
namespace {

// SplitMix64's step and finaliser.
constexpr std::uint64_t mixed(std::uint64_t state, std::uint64_t count) {
  std::uint64_t x = state + (count + 1) * 0x9E3779B97F4A7C15;
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

class Dropout {
 public:
  Dropout(const Problem& problem, const Sequence& sequence)
      : is_on(problem.dropout_p > 0),
        gain(gain_of(problem)),
        state_(mixed(problem.seed, sequence.number)),
        lowest_kept_(std::int32_t(Index(problem.dropout_p * 0x1p32) + INT32_MIN)) {}

  // What the kept weights are multiplied by.
  static float gain_of(const Problem& problem) { return float(1 / (1 - problem.dropout_p)); }

  std::uint64_t bits_of(Row row) const {
    return mixed(state_, std::uint64_t(row.head) << 32 | row.query);
  }

  // All ones where a weight stays. `low` and `high` are the halves of its row's bits.
  template <class Half, class Key>
  HOTSHOE_INLINE Ints keeps(Half low, Half high, Key key) const {
    Bits x = low + key * 0x9E3779B9;
    x = (x ^ x >> 16) * 0x21F0AAAD;
    x = ((x ^ x >> 15) + high) * 0x735A2D97;
    return Ints(x) >= lowest_kept_;
  }

  const bool is_on;
  const float gain;

 private:
  const std::uint64_t state_;
  const std::int32_t lowest_kept_;
};

}  // namespace
}  // namespace hotshoe
