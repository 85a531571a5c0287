// The forward pass for a few rows, too few to fill a vector or to repay packing. Memory sets its
// speed, so K and V are read once, where they lie, a few tokens at a time for all the task's heads:
// one head's rows often lie a page apart, and then more of them would not fit in a set of L1.
// Scores are [row][slot], with slots across the lanes.
#pragma once

#include "keys.h"
#include "product.h"
#include "results.h"
#include "scoring.h"

namespace hotshoe {
namespace {

constexpr int kFewRows = int(greater(kLanes / 2, 4));

template <class T>
class Decode {
  static constexpr int kValuesAtOnce = 8;

  // How many keys, or vectors of a value, are taken at once beside so many rows.
  static constexpr int width_for(int rows) { return rows * kTileVectors <= 16 ? kTileVectors : 2; }

 public:
  Decode(const Problem& problem, const Task& task, Arena arena)
      : problem_(problem),
        task_(task),
        scoring_(problem),
        rows_(int(task.rows.end)),
        states_(int(size_of(task.kv_heads)) * rows_),
        q_stride_(int(round_up(words_in<T>(problem.head_dim), kLanes))),
        v_stride_(int(round_up(problem.value_dim, kLanes))),
        q_(arena.take(states_ * q_stride_)),
        values_(arena.take(states_ * v_stride_)),
        sums_(arena.take(states_ * kLanes)),
        max_(arena.take(states_)),
        scores_(arena.take(states_ * kKeyBlock)) {}

  void run() {
    pack_along_rows<T>(q_, q_stride_, states_, problem_.head_dim, [&](int state) {
      return query_row<T>(problem_.q, task_.sequence, row_of(state));
    });
    std::memset(values_, 0, sizeof(float) * states_ * v_stride_);
    for (int state = 0; state < states_; ++state)
      max_[state] = -kInfinity, at(sums_ + state * kLanes) = Floats{};

    const Range keys = task_.keys;
    for (Index start = keys.begin; start < keys.end; start += kKeyBlock) {
      block_.select(problem_, task_.sequence, {start, lesser(start + kKeyBlock, keys.end)});
      if (block_.count() == 0 || (problem_.mask.data && is_masked_out())) continue;
      with_count<kFewRows>(rows_, [&](auto rows) { visit<decltype(rows)::value>(); });
    }
    for (int state = 0; state < states_; ++state) write(state);
  }

 private:
  // A state is one row of one of the task's heads.
  Row row_of(int state) const {
    return row_at(problem_, task_.kv_heads.begin + state / rows_, state % rows_);
  }

  // One head's rows of K or V in the block. Each load also fetches its counterpart in the next
  // visit, `ahead` bytes on: requests must flow evenly to get all that memory can give.
  struct Source {
    const char* first;
    Index token, ahead;
  };

  Source source(const View& view, Index head, int tokens_at_once) const {
    const Range heads = task_.kv_heads;
    const Index to_first_head = tokens_at_once * view.token - (head - heads.begin) * view.head;
    return {key_row<char>(view, task_.sequence, head, 0), view.token,
            head + 1 < heads.end ? view.head : to_first_head};
  }

  HOTSHOE_INLINE const T* slot_row(Source from, int slot) const {
    return reinterpret_cast<const T*>(from.first + block_.key(slot) * from.token);
  }

  template <int Rows>
  void visit() {
    constexpr int kWidth = width_for(Rows);
    const int count = block_.count();
    const Index first_head = task_.kv_heads.begin;
    for (int slot = 0; slot < count; slot += kLanes) {
      for (int state = 0; state < states_; state += Rows) {
        score<Rows>(source(problem_.k, first_head + state / Rows, kLanes), state, slot);
      }
    }
    for (int state = 0; state < states_; ++state) update_softmax(state);
    for (int slot = 0; slot < count; slot += kValuesAtOnce) {
      const Range slots{slot, lesser(slot + kValuesAtOnce, count)};
      for (int state = 0; state < states_; state += Rows) {
        const Source v = source(problem_.v, first_head + state / Rows, kValuesAtOnce);
        for (int n = 0; n < v_stride_; n += kWidth * kLanes) {
          with_count<kWidth>((v_stride_ - n) / kLanes, [&](auto width) {
            add_values<Rows, decltype(width)::value>(v, state, n, slots);
          });
        }
      }
    }
  }

  // q . k for a vector of slots. Slots past the last repeat it.
  template <int Rows>
  HOTSHOE_INLINE void score(Source k, int state, int first) const {
    constexpr int kWidth = width_for(Rows);
    const int size = problem_.head_dim, whole = int(round_down(size / kPerWord<T>, kLanes));
    const Index stride = q_stride_;
    const float* q = q_ + state * stride;
    Floats dots[Rows][kLanes];
    for (int lane = 0; lane < kLanes; lane += kWidth) {
      const T* keys[kWidth];
      HOTSHOE_UNROLL
      for (int n = 0; n < kWidth; ++n) {
        keys[n] = slot_row(k, int(lesser(first + lane + n, block_.count() - 1)));
      }
      Floats sums[Rows][kWidth] = {};
      const auto add_words = [&](Index word, int elements) __attribute__((always_inline)) {
        Floats words[kWidth];
        HOTSHOE_UNROLL
        for (int n = 0; n < kWidth; ++n) {
          prefetch(keys[n] + word * kPerWord<T>, k.ahead);
          words[n] = load_words(keys[n] + word * kPerWord<T>, 0, elements);
        }
        HOTSHOE_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const Floats query = at(q + r * stride + word);
          HOTSHOE_UNROLL
          for (int n = 0; n < kWidth; ++n)
            sums[r][n] = multiply_add<kPaired<T>>(sums[r][n], words[n], query);
        }
      };
      for (Index word = 0; word < whole; word += kLanes) add_words(word, kLanes * kPerWord<T>);
      if (whole < stride) add_words(whole, size - whole * kPerWord<T>);
      HOTSHOE_UNROLL
      for (int r = 0; r < Rows; ++r) {
        HOTSHOE_UNROLL
        for (int n = 0; n < kWidth; ++n) dots[r][lane + n] = sums[r][n];
      }
    }
    for (int r = 0; r < Rows; ++r)
      at(scores_ + (state + r) * kKeyBlock + first) = sum_each(dots[r]);
  }

  // Turns a row's dots into weights, in place.
  HOTSHOE_INLINE void update_softmax(int state) {
    float* const scores = scores_ + state * kKeyBlock;
    const int count = block_.count();
    int begin = 0, end = count;
    if (task_.sequence.queries > 1) {  // a single query reaches all of the task's keys
      const Index own = diagonal(task_.sequence, row_of(state).query);
      begin = block_.slot_from(own - problem_.left);
      end = block_.slot_from(own + problem_.right + 1);
    }
    const Floats previous = splat(max_[state]);
    Floats max = previous;
    for (int slot = 0; slot < count; slot += kLanes) {
      Floats score = at(scores + slot);
      if (scoring_.is_adjusted) score = adjusted(score, state, slot);
      const Ints slots = lane_numbers() + slot;
      score = slots < begin ? splat(-kInfinity) : slots < end ? score : splat(-kInfinity);
      at(scores + slot) = score;
      max = Isa::max(score, max);
    }
    Floats shift = shift_for(previous), kept = splat(1), sum{};
    if (Isa::any(max != previous)) {
      max = lane_max(max);
      max_[state] = max[0];
      shift = shift_for(max);
      kept = exp2((previous - shift) * scoring_.to_exp2);
      for (int n = 0; n < v_stride_; n += kLanes) at(values_ + state * v_stride_ + n) *= kept;
    }
    for (int slot = 0; slot < count; slot += kLanes) {
      sum += at(scores + slot) = exp2_for<T>((at(scores + slot) - shift) * scoring_.to_exp2);
    }
    at(sums_ + state * kLanes) = at(sums_ + state * kLanes) * kept + sum;
  }

  __attribute__((noinline)) Floats adjusted(Floats dots, int state, int slot) const {
    const Floats score = scoring_.adjusted(dots);
    return problem_.mask.data ? Scoring::biased(score, bias(state, slot)) : score;
  }

  Floats bias(int state, int slot) const {
    const char* const row[] = {mask_row(problem_.mask, task_.sequence, row_of(state))};
    Floats found[1];
    block_.biases(problem_.mask, row, slot, block_.count() - slot, found);
    return found[0];
  }

  bool is_masked_out() const {
    for (int state = 0; state < states_; ++state) {
      for (int slot = 0; slot < block_.count(); slot += kLanes) {
        if (Isa::any(bias(state, slot) != -kInfinity)) return false;
      }
    }
    return true;
  }

  // Adds the weighted values' elements from `first` on.
  template <int Rows, int Width>
  HOTSHOE_INLINE void add_values(Source v, int state, int first, Range slots) const {
    const float* weights = scores_ + state * kKeyBlock;
    const int in_last_vector = problem_.value_dim - first - (Width - 1) * kLanes;
    Floats sums[Rows][Width] = {};
    for (Index slot = slots.begin; slot < slots.end; ++slot) {
      const T* row = slot_row(v, int(slot)) + first;
      HOTSHOE_UNROLL
      for (int line = 0; line < int(sizeof(T)) * Width * kLanes; line += 64)
        prefetch(row, v.ahead + line);
      Floats values[Width];
      HOTSHOE_UNROLL
      for (int n = 0; n < Width; ++n) {
        values[n] = load(row + n * kLanes, n + 1 < Width ? kLanes : in_last_vector);
      }
      HOTSHOE_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Floats weight = Isa::broadcast(weights + r * kKeyBlock + slot);
        HOTSHOE_UNROLL
        for (int n = 0; n < Width; ++n) sums[r][n] += weight * values[n];
      }
    }
    HOTSHOE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      HOTSHOE_UNROLL
      for (int n = 0; n < Width; ++n) {
        at(values_ + (state + r) * v_stride_ + first + n * kLanes) += sums[r][n];
      }
    }
  }

  void write(int state) const {
    const float* values = values_ + state * v_stride_;
    const float max = max_[state] * scoring_.unit, sum = lane_sum(at(sums_ + state * kLanes))[0];
    if (!task_.partial)
      return write_row<T>(problem_, task_.sequence, row_of(state), values, max, sum);
    float* partial = partial_row(problem_, task_, task_.kv_heads.begin, state);
    std::memcpy(partial, values, sizeof(float) * problem_.value_dim);
    partial[problem_.value_dim] = max;
    partial[problem_.value_dim + 1] = sum;
  }

  const Problem& problem_;
  const Task& task_;
  const Scoring scoring_;
  const int rows_, states_, q_stride_, v_stride_;
  float* const q_;       // [state][word]
  float* const values_;  // weighted sums: [state][element]
  float* const sums_;    // of weights, still spread over the lanes
  float* const max_;
  float* const scores_;  // [state][slot]
  KeyBlock block_;
};

}  // namespace
}  // namespace hotshoe
