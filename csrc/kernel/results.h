// Writing finished rows one at a time, and joining the results of split keys.
#pragma once

#include "dropout.h"
#include "scoring.h"

namespace hotshoe {
namespace {

HOTSHOE_INLINE float sink_of(const Problem& problem, Row row) {
  return problem.sinks ? problem.sinks[row.head] : -kInfinity;
}

// Those of the vector of rows that `row_at(lane)` gives.
template <class RowAt>
HOTSHOE_INLINE Floats sinks_of(const Problem& problem, RowAt row_at) {
  if (!problem.sinks) return splat(-kInfinity);
  float each[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) each[lane] = sink_of(problem, row_at(lane));
  return load(each);
}

// Where a split leaves a row's sum of values, followed by its max and its sum of weights.
inline float* partial_row(const Problem& problem, const Task& task, Index kv_head, Index row) {
  const Index rows = task.sequence.queries * problem.group;
  return task.partial + (kv_head * rows + row) * partial_size(problem);
}

template <class T>
void write_row(const Problem& problem, const Sequence& sequence, Row row, const float* values,
               float max, float sum) {
  const Normaliser normalise(splat(max), splat(sum), splat(sink_of(problem, row)),
                             Dropout::gain_of(problem));
  T* out = query_row<T>(problem.out, sequence, row);
  for (int n = 0; n < problem.value_dim; n += kLanes) {
    store(out + n, normalise(at(values + n)), problem.value_dim - n);
  }
  if (problem.lse.data) *query_row<float>(problem.lse, sequence, row) = normalise.lse(0);
}

template <class T>
void merge_splits(const Problem& problem, const Merge& merge, void* scratch) {
  const int size = problem.value_dim;
  const Scoring scoring(problem);
  float* values = Arena(scratch).take(size);
  for (Index row = 0; row < merge.sequence.queries * problem.group; ++row) {
    const float* first = merge.partial + row * partial_size(problem);
    Floats max = splat(-kInfinity);
    for (Index split = 0; split < merge.splits; ++split) {
      max = Isa::max(max, splat(first[split * merge.stride + size]));
    }
    float sum = 0;
    for (int n = 0; n < size; n += kLanes) at(values + n) = Floats{};
    for (Index split = 0; split < merge.splits; ++split) {
      const float* part = first + split * merge.stride;
      if (part[size + 1] == 0) continue;  // it saw no key, and its values are undefined
      const Floats weight = exp2((part[size] - shift_for(max)) * scoring.to_exp2);
      sum += weight[0] * part[size + 1];
      for (int n = 0; n < size; n += kLanes) at(values + n) += weight * load(part + n, size - n);
    }
    write_row<T>(problem, merge.sequence, row_at(problem, merge.kv_head, row), values,
                 max[0] * scoring.unit, sum);
  }
}

}  // namespace
}  // namespace hotshoe
