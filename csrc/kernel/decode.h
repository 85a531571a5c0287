// The forward pass for a few rows, too few to fill a vector or to repay packing. Memory sets its
// speed, so K and V are read once, where they lie, a few tokens at a time for all the task's heads:
// one head's rows often lie a page apart, and then more of them would not fit in a set of L1.
// Scores are [row][slot], with slots across the lanes.
//
// Note [Strands]. Memory serves one stream of addresses far more slowly than several, and a head
// whose tokens are adjacent is one stream. So keys are taken in turn from distant strands of the
// task's range. Only a call with a `mask` goes in order, to read that in runs.
#pragma once

#include "chunks.h"
#include "keys.h"
#include "results.h"
#include "scoring.h"

namespace hotshoe {
namespace {

constexpr int kFewRows = int(lesser(kLanes, 8));  // in one batch

// More rows also gain from it, if they would leave lanes empty. Only 8 lanes have been timed so.
inline bool suits_decode(const Problem& problem, const Sequence& sequence) {
  if (problem.blocks.data) return false;
  const Index rows = sequence.queries * problem.group, keys = sequence.keys;
  const bool is_ragged = round_up(rows, kLanes) - rows > 1;
  return rows <= kFewRows || (kLanes == 8 && rows < 24 && is_ragged && keys > kKeyBlock);
}

template <class T>
class Decode {
  static constexpr int kValuesAtOnce = 8;

 public:
  Decode(const Problem& problem, const Task& task, Arena arena)
      : problem_(problem),
        task_(task),
        scoring_(problem),
        dropout_(problem, task.sequence),
        batches_(int(divide_up(task.rows.end, kFewRows))),
        rows_(int(divide_up(task.rows.end, batches_))),
        states_(int(size_of(task.kv_heads)) * batches_ * rows_),
        q_chunks_(int(divide_up(problem.head_dim, kChunk))),
        v_chunks_(int(divide_up(problem.value_dim, kChunk))),
        q_(arena.take<Chunk>(states_ * q_chunks_)),
        values_(arena.take<Chunk>(states_ * v_chunks_)),
        sums_(arena.take<Floats>(states_)),
        max_(arena.take(states_)),
        scores_(arena.take(states_ * kKeyBlock)),
        finished_(arena.take(v_chunks_ * kChunk)) {}

  void run() {
    for (int state = 0; state < states_; ++state) start(state);
    const Index keys = size_of(task_.keys);
    for (Index done = 0; done < keys; done += kKeyBlock) {
      if (!select_block({done, lesser(done + kKeyBlock, keys)})) continue;
      with_count<kFewRows>(rows_, [&](auto rows) { score_block<decltype(rows)::value>(); });
      for (int state = 0; state < states_; ++state) update_softmax(state);
      for (int state = 0; dropout_.is_on && state < states_; ++state) drop_weights(state);
      with_count<kFewRows>(rows_, [&](auto rows) { add_block<decltype(rows)::value>(); });
    }
    for (int state = 0; state < states_; ++state) write(state);
  }

 private:
  // A state is one row of one of the task's heads. A head's rows come in equal batches, and copies
  // of its last row fill them up.
  Index head_of(int state) const { return task_.kv_heads.begin + state / (batches_ * rows_); }
  Index number_of(int state) const {
    return lesser(state % (batches_ * rows_), task_.rows.end - 1);
  }
  Row row_of(int state) const { return row_at(problem_, head_of(state), number_of(state)); }

  Chunk& chunk_of(Chunk* buffer, int chunks, int state, int chunk) const {
    return buffer[(state / rows_ * chunks + chunk) * rows_ + state % rows_];
  }

  void start(int state) {
    const T* query = query_row<T>(problem_.q, task_.sequence, row_of(state));
    load_query(&chunk_of(q_, q_chunks_, state, 0), rows_, query, problem_.head_dim);
    for (int n = 0; n < v_chunks_; ++n) chunk_of(values_, v_chunks_, state, n) = {};
    max_[state] = -kInfinity, sums_[state] = Floats{};
  }

  // Returns whether any of its keys is visible.
  bool select_block(Range places) {
    const Range keys = task_.keys;
    if (!problem_.mask.data) {
      block_.select_from_strands(problem_, task_.sequence, keys, places);
      return block_.count() > 0;
    }
    block_.select(problem_, task_.sequence, {keys.begin + places.begin, keys.begin + places.end});
    return !is_masked_out();
  }

  // Calls `visit(first slot, first state, rows, ahead)` for each head's runs of `AtOnce` slots.
  // Slots past the last repeat it. The rows of the next visit lie `ahead` bytes on.
  template <int Rows, int AtOnce, class Visit>
  HOTSHOE_INLINE void visit_rows(const View view, Visit visit) const {
    const Sequence sequence = task_.sequence;
    const Index first_head = task_.kv_heads.begin;
    const Index tokens_on = problem_.mask.data ? AtOnce : AtOnce / kStrands;
    const int count = block_.count(), heads = int(size_of(task_.kv_heads));
    for (int slot = 0; slot < count; slot += AtOnce) {
      const char* rows[AtOnce];
      HOTSHOE_UNROLL
      for (int n = 0; n < AtOnce; ++n) {
        rows[n] =
            key_row<char>(view, sequence, first_head, block_.key(int(lesser(slot + n, count - 1))));
      }
      for (int head = 0; head < heads; ++head) {
        const T* own[AtOnce];
        HOTSHOE_UNROLL
        for (int n = 0; n < AtOnce; ++n) {
          own[n] = reinterpret_cast<const T*>(rows[n] + head * view.head);
        }
        const Index ahead =
            head + 1 < heads ? view.head : tokens_on * view.token - head * view.head;
        for (int batch = 0; batch < batches_; ++batch) {
          visit(slot, (head * batches_ + batch) * Rows, own, ahead);
        }
      }
    }
  }

  template <int Rows>
  __attribute__((noinline)) void score_block() const {
    visit_rows<Rows, kLanes>(
        problem_.k, [&](int slot, int state, const T* const* keys, Index ahead) HOTSHOE_INLINED {
          score_keys<Rows>(scores_ + state * kKeyBlock + slot, q_ + state * q_chunks_, keys,
                           problem_.head_dim, ahead);
        });
  }

  template <int Rows>
  __attribute__((noinline)) void add_block() const {
    visit_rows<Rows, kValuesAtOnce>(
        problem_.v, [&](int slot, int state, const T* const* values, Index ahead) HOTSHOE_INLINED {
          const int count = int(lesser(kValuesAtOnce, block_.count() - slot));
          add_values<Rows>(values_ + state * v_chunks_, scores_ + state * kKeyBlock + slot, values,
                           count, problem_.value_dim, ahead);
        });
  }

  // Turns a row's dots into weights, in place.
  HOTSHOE_INLINE void update_softmax(int state) {
    float* const scores = scores_ + state * kKeyBlock;
    const int count = block_.count();
    const Row row = row_of(state);
    const Index own = diagonal(task_.sequence, row.query);
    if (scoring_.is_adjusted) adjust(scores, row);
    const Range reach{own - problem_.left, own + problem_.right + 1};
    const Floats previous = splat(max_[state]);
    Floats max = previous;
    for (int slot = 0; slot < count; slot += kLanes) {
      Floats score = at(scores + slot);
      const Ints is_visible = (lane_numbers() < count - slot) & block_.holds(slot, reach);
      score = is_visible ? score : splat(-kInfinity);
      at(scores + slot) = score;
      max = Isa::max(score, max);
    }
    Floats shift = shift_for(previous), kept = splat(1), sum{};
    if (Isa::any(max != previous)) {
      max = lane_max(max);
      max_[state] = max[0];
      shift = shift_for(max);
      kept = exp2((previous - shift) * scoring_.to_exp2);
      for (int n = 0; n < v_chunks_; ++n) {
        for (Floats& part : chunk_of(values_, v_chunks_, state, n).parts) part *= kept;
      }
    }
    for (int slot = 0; slot < count; slot += kLanes) {
      sum += at(scores + slot) = exp2_for<T>((at(scores + slot) - shift) * scoring_.to_exp2);
    }
    sums_[state] = sums_[state] * kept + sum;
  }

  __attribute__((noinline)) void adjust(float* scores, Row row) const {
    const Scoring rule = scoring_;  // a local cannot alias the scores
    const bool has_alibi = problem_.alibi_slopes;
    const Floats slope = splat(has_alibi ? alibi_slope_of(problem_, task_.sequence, row) : 0);
    const std::uint32_t aligned = std::uint32_t(diagonal(task_.sequence, row.query));
    for (int slot = 0; slot < block_.count(); slot += kLanes) {
      Floats score = rule.adjusted(at(scores + slot));
      if (has_alibi) score = Scoring::penalised(score, slope, block_.keys(slot) - aligned);
      at(scores + slot) = problem_.mask.data ? Scoring::biased(score, bias(row, slot)) : score;
    }
  }

  __attribute__((noinline)) void drop_weights(int state) {
    const std::uint64_t bits = dropout_.bits_of(row_of(state));
    const std::uint32_t low = std::uint32_t(bits), high = std::uint32_t(bits >> 32);
    for (int slot = 0; slot < block_.count(); slot += kLanes) {
      Floats& weights = at(scores_ + state * kKeyBlock + slot);
      weights = Floats(Ints(weights) & dropout_.keeps(low, high, block_.keys(slot)));
    }
  }

  Floats bias(Row row, int slot) const {
    const char* const rows[] = {mask_row(problem_.mask, task_.sequence, row)};
    Floats found[1];
    block_.biases(problem_.mask, rows, slot, block_.count() - slot, found);
    return found[0];
  }

  bool is_masked_out() const {
    for (int state = 0; state < states_; ++state) {
      for (int slot = 0; slot < block_.count(); slot += kLanes) {
        if (Isa::any(bias(row_of(state), slot) != -kInfinity)) return false;
      }
    }
    return true;
  }

  void write(int state) const {
    for (int n = 0; n < v_chunks_; ++n) {
      store_chunk<T>(finished_ + n * kChunk, chunk_of(values_, v_chunks_, state, n));
    }
    const float max = max_[state] * scoring_.unit, sum = lane_sum(sums_[state])[0];
    if (!task_.partial) {
      return write_row<T>(problem_, task_.sequence, row_of(state), finished_, max, sum);
    }
    float* partial = partial_row(problem_, task_, head_of(state), number_of(state));
    std::memcpy(partial, finished_, sizeof(float) * problem_.value_dim);
    partial[problem_.value_dim] = max_[state];
    partial[problem_.value_dim + 1] = sum;
  }

  const Problem& problem_;
  const Task& task_;
  const Scoring scoring_;
  const Dropout dropout_;
  const int batches_, rows_, states_, q_chunks_, v_chunks_;
  Chunk* const q_;       // [batch][chunk][row]
  Chunk* const values_;  // weighted sums, likewise
  Floats* const sums_;   // of weights, still spread over the lanes
  float* const max_;
  float* const scores_;  // [state][slot]
  float* const finished_;
  KeyBlock block_;
};

}  // namespace
}  // namespace hotshoe
