// Fetches the rows that come next, a few at a time, while products run. Hardware prefetchers
// cannot: a head's rows lie far apart, and are read in bursts.
#pragma once

#include "operands.h"

namespace hotshoe {
namespace {

HOTSHOE_INLINE void prefetch(const void* row, Index bytes_ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<Index>(row) + bytes_ahead));
}

class RowFetcher {
 public:
  // The rows of `tokens` tokens and `heads` heads are to arrive within `steps` calls of `step`.
  void aim(const View& view, const char* first, Index tokens, Index heads, Index bytes, int steps) {
    row_ = first, offset_ = 0, bytes_ = bytes, head_step_ = view.head, heads_ = heads, head_ = 0;
    token_step_ = view.token - heads * view.head;
    left_ = greater(tokens, 0) * heads;
    rate_ = divide_up(left_, greater(steps, 1));
  }

  void aim(const View& view, const Sequence& sequence, Index kv_head, Range keys, Index bytes,
           int steps) {
    if (size_of(keys) <= 0) return;
    if (sequence.pages) keys.end = lesser(keys.end, round_up(keys.begin + 1, sequence.page_size));
    aim(view, key_row<char>(view, sequence, kv_head, keys.begin), size_of(keys), 1, bytes, steps);
  }

  void aim(const void* memory, Index bytes, int steps) {
    constexpr Index kPiece = 256;
    aim({nullptr, 0, kPiece, 0}, static_cast<const char*>(memory), divide_up(bytes, kPiece), 1,
        kPiece, steps);
  }

  HOTSHOE_INLINE void step() {
    if (left_ > 0) fetch();
  }

 private:
  HOTSHOE_INLINE void fetch() {
    for (Index n = lesser(rate_, left_); n > 0; --n, --left_) {
      for (Index line = 0; line < bytes_; line += 64) prefetch(row_, offset_ + line);
      offset_ += head_step_;
      if (++head_ == heads_) offset_ += token_step_, head_ = 0;
    }
  }

  const char* row_;
  Index offset_, bytes_, head_step_, token_step_, heads_, head_, rate_, left_ = 0;
};

struct Prefetcher {
  template <class T>
  void aim_at_keys(const Problem& problem, const Sequence& sequence, Index kv_head, Range keys,
                   int steps) {
    k.aim(problem.k, sequence, kv_head, keys, problem.head_dim * sizeof(T), steps);
    v.aim(problem.v, sequence, kv_head, keys, problem.value_dim * sizeof(T), steps);
  }

  HOTSHOE_INLINE void step() { k.step(), v.step(), others[0].step(), others[1].step(); }

  RowFetcher k, v;
  RowFetcher others[2];  // q and the output in the forward pass; dk and dv in the backward
};

}  // namespace
}  // namespace hotshoe
