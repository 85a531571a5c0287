// The forward pass for many rows. A task's tiles stay in L2 while the key blocks pass by; each
// block is packed once, and serves every tile. See Note [Rows in lanes].
#pragma once

#include "results.h"
#include "tiles.h"

namespace hotshoe {
namespace {

template <class T>
class Forward {
 public:
  Forward(const Problem& problem, const Task& task, Arena arena)
      : problem_(problem),
        task_(task),
        tiles_(problem, task, arena),
        scorer_(problem, task, tiles_, arena),
        v_stride_(stride_for(problem.value_dim)),
        v_(arena.take(words_in<T>(kKeyBlock) * v_stride_)),
        values_(arena.take(tiles_.buffer_size(problem.value_dim))),
        max_(arena.take(tiles_.padded_rows)),
        sum_(arena.take(tiles_.padded_rows)) {}

  void run() {
    scorer_.pack_queries(
        [&](int n) { return query_row<T>(problem_.q, task_.sequence, tiles_.row(n)); });
    for (int n = 0; n < tiles_.padded_rows; n += kLanes) {
      at(max_ + n) = splat(-kInfinity);
      at(sum_ + n) = Floats{};
    }
    const Range keys = task_.keys;
    for (Index start = round_down(keys.begin, kKeyBlock); start < keys.end; start += kKeyBlock) {
      visit_block(start);
    }
    for (int n = 0; n < tiles_.padded_rows; n += kLanes) {
      task_.partial ? write_partial(n) : write_output(n);
    }
  }

 private:
  void visit_block(Index start) {
    scorer_.select_block(start);
    bool is_packed = false;
    for (Tile& tile : tiles_) {
      const Slots slots = scorer_.visible_slots(tile);
      if (slots.count() == 0) continue;
      if (!is_packed) pack_block(start), is_packed = true;
      with_count<kTileVectors>(tile.vectors,
                               [&](auto width) { visit<decltype(width)::value>(tile, slots); });
    }
  }

  void pack_block(Index start) {
    scorer_.pack_keys();
    pack_across_rows<T>(v_, v_stride_, scorer_.block.count(), problem_.value_dim,
                        [&](int slot) { return scorer_.row_of(problem_.v, slot); });
    const Range next{start + kKeyBlock, lesser(start + 2 * kKeyBlock, task_.keys.end)};
    const int steps = prefetch_steps(kKeyBlock + problem_.value_dim, tiles_.begin()->vectors);
    prefetcher_.aim<T>(problem_, task_, next, steps * int(lesser(tiles_.count, 2)));
  }

  template <int Width>
  void visit(Tile& tile, Slots slots) {
    scorer_.template compute<Width>(tile, slots, prefetcher_);
    Floats kept[Width];
    update_softmax<Width>(tile, slots.count(), kept);

    const Broadcast v{v_ + slots.begin / kPerWord<T> * v_stride_, 1, v_stride_};
    const Vectors weights{scorer_.scores, kTileRows};
    const int size = problem_.value_dim, depth = words_in<T>(slots.count());
    float* values = values_ + Tiles::lane_of(tile.first, size);
    if (tile.has_sums) {
      multiply<kPaired<T>, Width>(v, size, weights, depth, RescaleAndAdd{values, kept},
                                  prefetcher_);
    } else {
      multiply<kPaired<T>, Width>(v, size, weights, depth, Store{values, kTileRows}, prefetcher_);
      tile.has_sums = true;
    }
  }

  // Turns the scores into words of weights, in place. `kept` gets the share of the old sums.
  template <int Width>
  void update_softmax(const Tile& tile, int count, Floats (&kept)[Width]) {
    float* const scores = scorer_.scores;
    const float to_exp2 = scorer_.scoring.to_exp2;
    const auto score = [&](int slot, int v) -> Floats& {
      return at(scores + slot * kTileRows + v * kLanes);
    };
    Floats shift[Width], sum[Width] = {};
    HOTSHOE_UNROLL
    for (int v = 0; v < Width; ++v) shift[v] = at(max_ + tile.first + v * kLanes);
    for (int slot = 0; slot < count; slot += 2) {
      HOTSHOE_UNROLL
      for (int v = 0; v < Width; ++v) {
        shift[v] = Isa::max(Isa::max(score(slot, v), score(slot + 1, v)), shift[v]);
      }
    }
    HOTSHOE_UNROLL
    for (int v = 0; v < Width; ++v) {
      Floats& max = at(max_ + tile.first + v * kLanes);
      const Floats previous = max;
      max = shift[v];
      shift[v] = shift_for(max);
      kept[v] = exp2((previous - shift[v]) * to_exp2);
    }
    for (int slot = 0; slot < count; slot += 2) {
      HOTSHOE_UNROLL
      for (int v = 0; v < Width; ++v) {
        const Floats even = exp2_for<T>((score(slot, v) - shift[v]) * to_exp2);
        const Floats odd = exp2_for<T>((score(slot + 1, v) - shift[v]) * to_exp2);
        sum[v] += even + odd;
        if constexpr (kPaired<T>) {
          score(slot / 2, v) = Isa::pack_pairs(even, odd);
        } else {
          score(slot, v) = even, score(slot + 1, v) = odd;
        }
      }
    }
    HOTSHOE_UNROLL
    for (int v = 0; v < Width; ++v) {
      Floats& total = at(sum_ + tile.first + v * kLanes);
      total = total * kept[v] + sum[v];
    }
  }

  void write_output(int first) const {
    Floats sinks = splat(-kInfinity);
    if (problem_.sinks) {
      float each[kLanes];
      for (int lane = 0; lane < kLanes; ++lane)
        each[lane] = sink_of(problem_, tiles_.row(first + lane));
      sinks = load(each);
    }
    const Normaliser normalise(at(max_ + first) * scorer_.scoring.unit, at(sum_ + first), sinks);
    const Sequence& sequence = task_.sequence;
    tiles_.unpack<T>(
        values_, first, problem_.value_dim,
        [&](int n) { return query_row<T>(problem_.out, sequence, tiles_.row(n)); }, normalise);
    if (!problem_.lse.data) return;
    for (int n = first; n < lesser(first + kLanes, tiles_.rows); ++n) {
      *query_row<float>(problem_.lse, sequence, tiles_.row(n)) = normalise.lse(n - first);
    }
  }

  void write_partial(int first) const {
    const int size = problem_.value_dim;
    const auto partial = [&](int n) {
      return partial_row(problem_, task_, task_.kv_heads.begin, task_.rows.begin + n);
    };
    tiles_.unpack<float>(values_, first, size, partial, [](Floats values) { return values; });
    for (int n = first; n < lesser(first + kLanes, tiles_.rows); ++n) {
      partial(n)[size] = max_[n] * scorer_.scoring.unit;
      partial(n)[size + 1] = sum_[n];
    }
  }

  const Problem& problem_;
  const Task& task_;
  const Tiles tiles_;
  TileScores<T> scorer_;
  const int v_stride_;
  float* const v_;       // the block's values: [word of slots][element]
  float* const values_;  // their weighted sums: [tile][element][row]
  float* const max_;
  float* const sum_;
  Prefetcher prefetcher_;
};

}  // namespace
}  // namespace hotshoe
