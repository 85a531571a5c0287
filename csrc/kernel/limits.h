// The two loops that no attention kernel can outrun, for benchmarks to measure against.
#pragma once

#include "maths.h"
#include "product.h"

namespace hotshoe {
namespace {

// Returns the operations done; a multiply-add counts as two.
template <class T>
double multiply_add_in_registers(Index rounds) {
  Floats sums[Isa::kSums];
  const Floats a = rounded(Floats{}), b = rounded(splat(1));
  HOTSHOE_UNROLL
  for (int n = 0; n < Isa::kSums; ++n) sums[n] = splat(float(n));
  for (Index round = 0; round < rounds; ++round) {
    HOTSHOE_UNROLL
    for (int n = 0; n < Isa::kSums; ++n) {
      // Either way no product is the same from round to round, so none can be hoisted.
      sums[n] = kPaired<T> ? multiply_add<kPerWord<T>>(sums[n], a, b) : sums[n] * b + a;
    }
  }
  Floats total{};
  HOTSHOE_UNROLL
  for (int n = 0; n < Isa::kSums; ++n) total += sums[n];
  [[maybe_unused]] volatile float used = total[0];
  return 2.0 * rounds * Isa::kSums * kLanes * kPerWord<T>;
}

// Several streams at once draw more from memory than one.
inline float read_memory(const char* data, Index bytes) {
  constexpr int kStreams = 4;
  const Index length = round_down(bytes / kStreams, sizeof(Floats));
  Bits seen[kStreams] = {};
  for (Index done = 0; done < length; done += sizeof(Floats)) {
    HOTSHOE_UNROLL
    for (int n = 0; n < kStreams; ++n) seen[n] |= load_bytes<Bits>(data + n * length + done, 64);
  }
  return lane_max(Floats(seen[0] | seen[1] | seen[2] | seen[3]))[0];
}

}  // namespace
}  // namespace hotshoe
