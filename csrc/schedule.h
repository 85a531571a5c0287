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
  std::vector<std::unique_ptr<float[]>> partials;
};

Schedule schedule_forward(const Problem& problem, const std::vector<Sequence>& sequences,
                          const Kernels& kernels, int threads);

Schedule schedule_backward(const Problem& problem, const std::vector<Sequence>& sequences,
                           const Kernels& kernels, int threads);

}  // namespace hotshoe
