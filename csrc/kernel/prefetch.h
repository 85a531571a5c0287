// Fetches the next keys and values into L2, a few rows at a time, while the present ones are used.
#pragma once

#include "operands.h"

namespace hotshoe {
namespace {

class Prefetcher {
 public:
  // The rows of `keys`, for the task's heads, are to arrive within `steps` calls of `step`.
  template <class T>
  void aim(const Problem& problem, const Task& task, Range keys, int steps) {
    left_ = greater(size_of(keys), 0) * size_of(task.kv_heads);
    if (left_ == 0) return;
    rate_ = divide_up(left_, steps);
    k_ = walk(problem.k, task, keys, problem.head_dim * sizeof(T));
    v_ = walk(problem.v, task, keys, problem.value_dim * sizeof(T));
  }

  HOTSHOE_INLINE void step() {
    for (Index n = lesser(rate_, left_); n > 0; --n, --left_) {
      k_.fetch_row();
      v_.fetch_row();
    }
  }

 private:
  // Visits rows in the order of their addresses, whichever of head and token varies faster.
  struct Walk {
    const char* row;
    Index bytes, inner_step, outer_step, inner_count, inner;

    HOTSHOE_INLINE void fetch_row() {
      for (Index line = 0; line < bytes; line += 64) __builtin_prefetch(row + line, 0, 2);
      row += inner_step;
      if (++inner < inner_count) return;
      row += outer_step - inner_count * inner_step;
      inner = 0;
    }
  };

  static Walk walk(const View& view, const Task& task, Range keys, Index bytes) {
    const char* first = key_row<char>(view, task.sequence, task.kv_heads.begin, keys.begin);
    if (view.head > view.token) return {first, bytes, view.token, view.head, size_of(keys), 0};
    return {first, bytes, view.head, view.token, size_of(task.kv_heads), 0};
  }

  Walk k_{}, v_{};
  Index left_ = 0, rate_ = 0;
};

}  // namespace
}  // namespace hotshoe
