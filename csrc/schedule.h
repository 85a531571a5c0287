// Cuts a problem into tasks. See Note [Same bits] for what may depend on the thread count.
#pragma once

#include <memory>
#include <vector>

#include "problem.h"

namespace hotshoe {

struct Schedule {
  int threads;              // as many as the work repays
  std::vector<Task> tasks;  // in the order in which to claim them
  std::vector<Merge> merges;
  std::vector<Task> roundings;  // of K and V to 8 bits, which come before the tasks
  std::vector<std::unique_ptr<float[]>> memory;
};

// Whether 8-bit products repay their rounding, for a sequence with so many rows and keys.
bool repays_rounding(const Kernels& kernels, Index rows, Index keys, Index value_dim, double scale);

Schedule schedule_forward(const Problem& problem, const std::vector<Sequence>& sequences,
                          const Kernels& kernels, int threads);

Schedule schedule_backward(const Problem& problem, const std::vector<Sequence>& sequences,
                           const Kernels& kernels, int threads);

}  // namespace hotshoe
