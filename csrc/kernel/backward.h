// The backward pass, in five products. With P the weights and delta = sum(out * d_out) - d_lse:
//
//   dS = P * (d_out . v - delta)    dq = scale * dS k    dk = scale * dS' q    dv = P' d_out
//
// Dropout multiplies d_out . v there, and P in dv, by 0 or by its gain. dS is also the gradient of
// a float mask. A task owns its rows' dq. Its other shares are added in turn: see Note [Turns].
//
// Note [Same weights]. P has to be what the forward pass used: exp turns one rounding step of a
// large score into a large factor. So q . k is summed in the forward pass's order, which differs
// between decoding and tiles. And where LSE is too large for float32 to hold its small part,
// the rows' softmax is run again.
#pragma once

#include "decode.h"
#include "softmax.h"
#include "tiles.h"

namespace hotshoe {
namespace {

// Scratch memory, as rows a fixed distance apart.
struct Matrix {
  Matrix(Arena& arena, int rows, int words)
      : stride(stride_for(words)), data(arena.take(Index{rows} * stride)) {}
  float* row(int n) const { return data + n * stride; }

  const int stride;
  float* const data;
};

template <class T>
class Backward {
  // The form in which products read weights: see Note [Words].
  using Weight = std::conditional_t<kPaired<T>, BFloat16, float>;
  static constexpr float kLargestPreciseLse = 128;  // float32 rounds it by 4e-6

 public:
  Backward(const Problem& problem, Task& task, Arena arena)
      : problem_(problem),
        task_(task),
        tiles_(problem, task, arena),
        scorer_(problem, task, tiles_, arena),
        dropout_(problem, task, tiles_, arena),
        value_words_(words_in<T>(problem.value_dim)),
        q_chunks_(int(divide_up(problem.head_dim, kChunk))),
        decoded_q_(suits_decode(problem, task.sequence) ? arena.take<Chunk>(tiles_.rows * q_chunks_)
                                                        : nullptr),
        runs_(arena.take<Range>(tiles_.count)),
        lse_(arena.take(tiles_.padded_rows)),
        shift_(arena.take(tiles_.padded_rows)),
        factor_(arena.take(tiles_.padded_rows)),
        delta_(arena.take(tiles_.padded_rows)),
        d_out_in_lanes_(arena.take(tiles_.buffer_size(value_words_))),
        dq_(arena.take(tiles_.buffer_size(problem.head_dim))),
        d_weights_(arena.take((kKeyBlock + 1) * kTileRows)),
        slopes_(scorer_.scoring.is_capped ? arena.take(kKeyBlock * kTileRows) : nullptr),
        gains_(dropout_.is_on ? arena.take(kKeyBlock * kTileRows) : nullptr),
        q_(arena, words_in<T>(tiles_.padded_rows), problem.head_dim),
        d_out_(arena, words_in<T>(tiles_.padded_rows), problem.value_dim),
        k_(arena, words_in<T>(kKeyBlock), problem.head_dim),
        v_(arena, kKeyBlock, value_words_),
        weights_(arena, kKeyBlock, words_in<T>(tiles_.padded_rows)),
        d_scores_(arena, kKeyBlock, words_in<T>(tiles_.padded_rows)),
        dk_(arena, kKeyBlock, problem.head_dim),
        dv_(arena, kKeyBlock, problem.value_dim) {}

  void run() {
    load_rows();
    problem_.has_all_keys&& has_large_lse() ? repeat_softmax() : weigh_by_lse();
    const Range keys = task_.keys;
    Range next = scorer_.next_step(keys.begin);
    for (const Range step : Steps{problem_, keys}) {
      if (task_.mask_predecessor) {  // where the mask is one number for all keys, for all of them
        wait_for(*task_.mask_predecessor, problem_.d_mask.key ? step.end : keys.end);
      }
      bool has_gradients = false;
      if (step.begin == next.begin) {
        const Range own = next;
        next = scorer_.next_step(own.end);
        has_gradients = visit_step(own, next);
      }
      if (task_.predecessor) wait_for(*task_.predecessor, step.end);
      if (has_gradients) {
        add_to(problem_.dk, dk_, problem_.head_dim, problem_.scale);
        add_to(problem_.dv, dv_, problem_.value_dim, 1);
      }
      __atomic_store_n(&task_.progress, step.end, __ATOMIC_RELEASE);
    }
    const float scale = problem_.scale;
    for (int first = 0; first < tiles_.padded_rows; first += kLanes) {
      const Ints is_blind = at(lse_ + first) == kInfinity;
      tiles_.unpack<T>(
          dq_, first, problem_.head_dim, [&](int n) { return row_of<T>(problem_.dq, n); },
          [=](Floats sum) { return is_blind ? Floats{} : sum * scale; });
    }
  }

 private:
  template <class Element>
  Element* row_of(const View& view, int n) const {
    return query_row<Element>(view, task_.sequence, tiles_.row(n));
  }

  // Padding and rows with no visible key get an LSE of +inf, hence no weight, and read as zeros.
  void load_rows() {
    const int size = problem_.value_dim;
    for (int n = 0; n < tiles_.padded_rows; ++n) {
      lse_[n] = kInfinity, delta_[n] = 0;
      if (n >= tiles_.rows || *row_of<float>(problem_.lse, n) == -kInfinity) continue;
      const T *out = row_of<T>(problem_.out, n), *d_out = row_of<T>(problem_.d_out, n);
      Floats dot{};
      for (int d = 0; d < size; d += kLanes)
        dot += load(out + d, size - d) * load(d_out + d, size - d);
      delta_[n] = *row_of<float>(problem_.delta, n) += lane_sum(dot)[0];
      lse_[n] = *row_of<float>(problem_.lse, n);
    }
    const auto rows_of = [this](const View& view) {
      return [this, &view](int n) {
        return lse_[n] == kInfinity ? zero_row<T>() : row_of<T>(view, n);
      };
    };
    for (const Tile& tile : tiles_) {
      scorer_.pack_queries(tile, rows_of(problem_.q));
      tiles_.pack<T>(tile, d_out_in_lanes_, size, rows_of(problem_.d_out));
    }
    for (int n = 0; decoded_q_ && n < tiles_.rows; ++n) {
      load_query(decoded_q_ + n * q_chunks_, 1, rows_of(problem_.q)(n), problem_.head_dim);
    }
    pack_across_rows<T>(q_.data, q_.stride, tiles_.padded_rows, problem_.head_dim,
                        rows_of(problem_.q));
    pack_across_rows<T>(d_out_.data, d_out_.stride, tiles_.padded_rows, size,
                        rows_of(problem_.d_out));
    std::memset(dq_, 0, sizeof(float) * tiles_.buffer_size(problem_.head_dim));
  }

  bool has_large_lse() const {
    for (int n = 0; n < tiles_.rows; ++n) {
      if (lse_[n] != kInfinity && __builtin_fabsf(lse_[n]) > kLargestPreciseLse) return true;
    }
    return false;
  }

  void weigh_by_lse() {
    unit_ = scorer_.scoring.unit, to_exp2_ = kLog2e;
    for (int n = 0; n < tiles_.padded_rows; ++n) shift_[n] = lse_[n], factor_[n] = 1;
  }

  // See Note [Same weights].
  __attribute__((noinline)) void repeat_softmax() {
    unit_ = 1, to_exp2_ = scorer_.scoring.to_exp2;
    float* const sum = factor_;
    for (int n = 0; n < tiles_.padded_rows; ++n) shift_[n] = -kInfinity, sum[n] = 0;
    for (Range step = scorer_.next_step(task_.keys.begin); size_of(step) > 0;
         step = scorer_.next_step(step.end)) {
      scorer_.select_block(step);
      scorer_.pack_keys();
      for (const Tile& tile : tiles_) {
        const Slots slots = scorer_.visible_slots(tile);
        if (slots.count() == 0) continue;
        with_count<kTileVectors>(tile.vectors, [&](auto width) {
          constexpr int kWidth = decltype(width)::value;
          Floats kept[kWidth];
          score<kWidth>(tile, slots);
          Softmax<T, kWidth>(scorer_.scores, to_exp2_, shift_ + tile.first, sum + tile.first)
              .update(slots.count(), kept);
        });
      }
    }
    for (int n = 0; n < tiles_.padded_rows; n += kLanes) {
      const Floats sinks = sinks_of(problem_, [&](int lane) { return tiles_.row(n + lane); });
      const Normaliser normalise(at(shift_ + n) * scorer_.scoring.unit, at(sum + n), sinks);
      const Ints is_blind = at(lse_ + n) == kInfinity;
      at(shift_ + n) = is_blind ? splat(kInfinity) : shift_for(at(shift_ + n));
      at(factor_ + n) = is_blind ? Floats{} : normalise(splat(1));
    }
  }

  // Leaves the scores that the forward pass saw in `scorer_`.
  template <int Width>
  void score(const Tile& tile, Slots slots) {
    if (!decoded_q_) return scorer_.template compute<Width>(tile, slots, prefetcher_, slopes_);
    dots_as_in_decoding(tile, slots);
    scorer_.template finish<Width>(tile, slots, slopes_);
  }

  __attribute__((noinline)) void dots_as_in_decoding(const Tile& tile, Slots slots) {
    for (int done = 0; done < slots.count(); done += kLanes) {
      const T* keys[kLanes];
      for (int n = 0; n < kLanes; ++n) {
        keys[n] = scorer_.row_of(problem_.k, int(lesser(slots.begin + done + n, slots.end - 1)));
      }
      for (int first = 0; first < tile.rows; first += kLanes) {
        Floats square[kLanes] = {};
        for (int n = 0; n < lesser(kLanes, tile.rows - first); ++n) {
          const Chunk* q = decoded_q_ + (tile.first + first + n) * q_chunks_;
          score_keys<1>(reinterpret_cast<float*>(square + n), q, keys, problem_.head_dim, 0);
        }
        transpose(square);
        for (int n = 0; n < kLanes; ++n) {
          at(scorer_.scores + (done + n) * kTileRows + first) = square[n];
        }
      }
    }
  }

  // Returns whether any row sees the step. If so, dk_ and dv_ hold the task's share.
  bool visit_step(Range step, Range next) {
    scorer_.select_block(step);
    const int count = scorer_.block.count();
    int runs = 0;
    for (const Tile& tile : tiles_) {
      const Slots slots = scorer_.visible_slots(tile);
      if (slots.count() == 0) continue;
      if (runs == 0) pack_block();
      if (runs == 0 && tiles_.map.is_on) prefetch_around(step, next, tiles_.count_seeing(step));
      const int tile_end = tile.first + tile.vectors * kLanes;
      if (runs == 0 || runs_[runs - 1].end != tile.first) runs_[runs++].begin = tile.first;
      runs_[runs - 1].end = tile_end;
      clear_weights({0, slots.begin}, tile.first, tile_end);
      clear_weights({slots.end, count}, tile.first, tile_end);
      with_count<kTileVectors>(tile.vectors,
                               [&](auto width) { visit<decltype(width)::value>(tile, slots); });
    }
    if (runs == 0) return false;
    if (!tiles_.map.is_on) prefetch_around(step, next, 0);
    sum_over_rows<Store>(dv_, weights_, d_out_, problem_.value_dim, runs_[0]);
    sum_over_rows<Store>(dk_, d_scores_, q_, problem_.head_dim, runs_[0]);
    for (int run = 1; run < runs; ++run) {
      sum_over_rows<Add>(dv_, weights_, d_out_, problem_.value_dim, runs_[run]);
      sum_over_rows<Add>(dk_, d_scores_, q_, problem_.head_dim, runs_[run]);
    }
    return true;
  }

  void pack_block() {
    const int count = scorer_.block.count();
    scorer_.pack_keys();
    pack_across_rows<T>(k_.data, k_.stride, count, problem_.head_dim,
                        [&](int slot) { return scorer_.row_of(problem_.k, slot); });
    pack_along_rows<T>(v_.data, v_.stride, count, problem_.value_dim,
                       [&](int slot) { return scorer_.row_of(problem_.v, slot); });
  }

  // The step's dk and dv and the next step's keys arrive during the last two products, and during
  // the visits of so many tiles before them.
  void prefetch_around(Range own, Range next, int tiles) {
    const Index head = task_.kv_heads.begin;
    const int count = scorer_.block.count();
    const int passes =
        int(divide_up(problem_.head_dim, kTileRows) + divide_up(problem_.value_dim, kTileRows));
    const int steps =
        prefetch_steps(passes * count + tiles * (2 * count + problem_.head_dim), kTileVectors);
    auto& [dk, dv] = prefetcher_.others;
    dk.aim(problem_.dk, task_.sequence, head, own, problem_.head_dim * sizeof(float), steps);
    dv.aim(problem_.dv, task_.sequence, head, own, problem_.value_dim * sizeof(float), steps);
    prefetcher_.aim_at_keys<T>(problem_, task_.sequence, head, next, steps);
  }

  void clear_weights(Slots slots, int first_row, int end_row) {
    const Index offset = words_in<T>(first_row), bytes = sizeof(Weight) * (end_row - first_row);
    for (int slot = slots.begin; slot < slots.end; ++slot) {
      std::memset(weights_.row(slot) + offset, 0, bytes);
      std::memset(d_scores_.row(slot) + offset, 0, bytes);
    }
  }

  template <int Width>
  void visit(const Tile& tile, Slots slots) {
    score<Width>(tile, slots);
    const Vectors d_out{d_out_in_lanes_ + Tiles::lane_of(tile.first, value_words_), kTileRows};
    multiply<kPerWord<T>, Width>({v_.row(slots.begin), v_.stride, 1}, slots.count(), d_out,
                                 value_words_, Store{d_weights_, kTileRows}, prefetcher_);
    if (gains_) find_gains<Width>(tile, slots);
    differentiate_softmax<Width>(tile, slots);
    if (problem_.d_mask.data) add_to_mask_gradient(tile, slots);
    multiply<kPerWord<T>, Width>(
        {k_.row(slots.begin / kPerWord<T>), 1, k_.stride}, problem_.head_dim,
        {scorer_.scores, kTileRows}, words_in<T>(slots.count()),
        Add{dq_ + Tiles::lane_of(tile.first, problem_.head_dim)}, prefetcher_);
  }

  template <int Width>
  __attribute__((noinline)) void find_gains(const Tile& tile, Slots slots) {
    float* const gains = gains_;
    const Ints gain = Ints(splat(dropout_.gain));
    dropout_.for_each<1, Width>(tile, scorer_.block, slots, [=](int place, Ints keeps) {
      at(gains + place) = Floats(gain & keeps);
    });
  }

  // Leaves P and dS as [slot][row] for dv and dk, and words of dS in place of the scores for dq.
  // For a mask, dS from before the cap replaces `d_weights_`.
  template <int Width>
  void differentiate_softmax(const Tile& tile, Slots slots) {
    float* const scores = scorer_.scores;
    float* const d_weights = d_weights_;
    const float* const gains = gains_;
    const bool is_for_mask = problem_.d_mask.data;
    const float* const slopes = slopes_;
    const float unit = unit_, to_exp2 = to_exp2_;
    const Index stride = weights_.stride * kPerWord<T>;
    Weight* const weights = reinterpret_cast<Weight*>(weights_.row(slots.begin)) + tile.first;
    Weight* const d_scores = reinterpret_cast<Weight*>(d_scores_.row(slots.begin)) + tile.first;
    Floats shift[Width], factor[Width], delta[Width];
    HOTSHOE_UNROLL
    for (int v = 0; v < Width; ++v) {
      const int first = tile.first + v * kLanes;
      shift[v] = at(shift_ + first), factor[v] = at(factor_ + first), delta[v] = at(delta_ + first);
    }
    const auto d_score = [&](int slot, int v) HOTSHOE_INLINED {
      const int place = slot * kTileRows + v * kLanes;
      // Rounded as the forward pass rounded its maximum, or a huge score would miss its own LSE.
      const Floats score = rounded(at(scores + place) * unit);
      Floats weight = exp2_for<T>((score - shift[v]) * to_exp2) * factor[v];
      Floats d_weight = at(d_weights + place);
      if (gains) d_weight *= at(gains + place);
      Floats found = weight * (d_weight - delta[v]);
      if (gains) weight *= at(gains + place);
      if (is_for_mask) at(d_weights + place) = found;
      if (slopes) found *= at(slopes + place);
      store(weights + slot * stride + v * kLanes, weight);
      store(d_scores + slot * stride + v * kLanes, found);
      return found;
    };
    const int count = slots.count();
    for (int slot = 0; slot < count; slot += kPerWord<T>) {
      HOTSHOE_UNROLL
      for (int v = 0; v < Width; ++v) {
        Floats word = d_score(slot, v);
        if constexpr (kPaired<T>) {
          word = Isa::pack_pairs(word, slot + 1 < count ? d_score(slot + 1, v) : Floats{});
        }
        at(scores + slot / kPerWord<T> * kTileRows + v * kLanes) = word;
      }
    }
  }

  __attribute__((noinline)) void add_to_mask_gradient(const Tile& tile, Slots slots) const {
    const Mask& d_mask = problem_.d_mask;
    const KeyBlock& block = scorer_.block;
    for (int first = 0; first < tile.rows; first += kLanes) {
      for (int done = 0; done < slots.count(); done += kLanes) {
        const int slot = slots.begin + done, count = int(lesser(kLanes, slots.end - slot));
        const bool is_run = d_mask.key == sizeof(float) && block.is_unbroken(slot, count);
        Floats square[kLanes];
        for (int n = 0; n < kLanes; ++n)
          square[n] = at(d_weights_ + (done + n) * kTileRows + first);
        transpose(square);
        for (int lane = 0; lane < lesser(kLanes, tile.rows - first); ++lane) {
          char* const row = mask_row(d_mask, task_.sequence, tiles_.row(tile.first + first + lane));
          const auto total = [&](int n) {
            return reinterpret_cast<float*>(row + block.key(slot + n) * d_mask.key);
          };
          if (is_run) store(total(0), load(total(0), count) + square[lane], count);
          for (int n = 0; !is_run && n < count; ++n) *total(n) += square[lane][n];
        }
      }
    }
  }

  // to[slot][element] = sum over rows of by_slot[slot][row] * by_row[row][element]
  template <class Finish>
  void sum_over_rows(const Matrix& to, const Matrix& by_slot, const Matrix& by_row, int size,
                     Range rows) {
    const int first = words_in<T>(int(rows.begin)), depth = words_in<T>(int(rows.end)) - first;
    for (int n = 0; n < size; n += kTileRows) {
      with_count<kTileVectors>(int(divide_up(size - n, kLanes)), [&](auto width) {
        multiply<kPerWord<T>, decltype(width)::value>({by_slot.data + first, by_slot.stride, 1},
                                                      scorer_.block.count(),
                                                      {by_row.row(first) + n, by_row.stride}, depth,
                                                      Finish{to.data + n, to.stride}, prefetcher_);
      });
    }
  }

  void add_to(const View& gradient, const Matrix& share, int size, float factor) const {
    for (int slot = 0; slot < scorer_.block.count(); ++slot) {
      const Index key = scorer_.block.key(slot);
      float* total = key_row<float>(gradient, task_.sequence, task_.kv_heads.begin, key);
      for (int n = 0; n < size; n += kLanes) {
        store(total + n, load(total + n, size - n) + at(share.row(slot) + n) * factor, size - n);
      }
    }
  }

  const Problem& problem_;
  Task& task_;
  const Tiles tiles_;
  TileScores<T> scorer_;
  const TileDropout dropout_;
  const int value_words_, q_chunks_;
  Chunk* const decoded_q_;  // [row][chunk], or null if the forward pass ran in tiles
  Range* const runs_;       // of rows whose tiles see the step
  float* const lse_;
  // A weight is exp2((stored score * unit_ - shift_[row]) * to_exp2_) * factor_[row].
  float unit_, to_exp2_;
  float* const shift_;
  float* const factor_;
  float* const delta_;
  float* const d_out_in_lanes_;      // [tile][word][row]
  float* const dq_;                  // [tile][element][row]
  float* const d_weights_;           // [slot][row of a tile]
  float* const slopes_;              // likewise
  float* const gains_;               // likewise: what dropout multiplies each weight by
  const Matrix q_, d_out_;           // [word of rows][element]
  const Matrix k_;                   // [word of slots][element]
  const Matrix v_;                   // [slot][word]
  const Matrix weights_, d_scores_;  // [slot][word of rows]
  const Matrix dk_, dv_;             // [slot][element]
  Prefetcher prefetcher_;
};

}  // namespace
}  // namespace hotshoe
