// The entry points, for the `Isa` that the including file has defined.
#pragma once

#include "backward.h"
#include "decode.h"
#include "forward.h"
#include "limits.h"

namespace hotshoe {
namespace {

template <class Run>
auto with_element(Dtype dtype, Run run) {
  if (dtype == Dtype::kBFloat16) return run(BFloat16{});
  if (dtype == Dtype::kFloat16) return run(Float16{});
  return run(float{});
}

template <template <class> class Pass, class AnyTask>
void run_pass(const Problem& problem, AnyTask& task, void* scratch) {
  with_element(problem.dtype,
               [&](auto element) { Pass<decltype(element)>(problem, task, Arena(scratch)).run(); });
}

void run_forward(const Problem& problem, const Task& task, void* scratch) {
  for (Task rest = task; size_of(rest.kv_heads) > 0; ++rest.kv_heads.begin) {
    run_pass<Forward>(problem, rest, scratch);
  }
}

template <int LargestByte>
constexpr auto round_steps_for() -> void (*)(const Problem&, const Task&, void*) {
  if constexpr (LargestByte > 0) return run_pass<StepRounder, const Task>;
  return nullptr;
}

constexpr auto kRoundSteps = round_steps_for<Isa::kLargestByte>();

void run_merge(const Problem& problem, const Merge& merge, void* scratch) {
  with_element(problem.dtype,
               [&](auto element) { merge_splits<decltype(element)>(problem, merge, scratch); });
}

double run_multiply_add(Dtype dtype, Index rounds) {
  return with_element(
      dtype, [&](auto element) { return multiply_add_in_registers<decltype(element)>(rounds); });
}

[[maybe_unused]] constexpr Kernels kKernels = {
    kTileRows,   Isa::kPairsBFloat16,          suits_decode,
    run_forward, run_pass<Decode, const Task>, run_merge,
    kRoundSteps, run_pass<Backward, Task>,     run_multiply_add,
    read_memory,
};

}  // namespace
}  // namespace hotshoe
