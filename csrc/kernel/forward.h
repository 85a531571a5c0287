// The forward pass for many rows of one KV head. The rows' tiles stay in cache while the key blocks
// pass by; each block is packed once, and serves every tile. See Note [Rows in lanes].
#pragma once

#include "byte_products.h"
#include "results.h"
#include "softmax.h"

namespace hotshoe {
namespace {

template <class T>
constexpr bool kHasBytes = Isa::kLargestByte > 0;

template <class T>
class Forward {
  static constexpr int kFewestToSample = 24;
  static constexpr int kFetchingTiles = 6;  // the last ones: any earlier, the block would leave L2

 public:
  // Computes the first of the task's heads, and fetches the start of the second.
  Forward(const Problem& problem, const Task& task, Arena arena)
      : problem_(problem),
        task_(task),
        tiles_(problem, task, arena),
        scorer_(problem, task, tiles_, arena),
        dropout_(problem, task, tiles_, arena),
        bytes_(problem, task, tiles_, scorer_, arena),
        v_stride_(stride_for(problem.value_dim)),
        v_(arena.take(words_in<T>(kKeyBlock) * v_stride_)),
        values_(arena.take(tiles_.buffer_size(problem.value_dim))),
        shift_(arena.take(tiles_.padded_rows)),
        sum_(arena.take(tiles_.padded_rows)) {}

  void run() {
    for (int n = 0; n < tiles_.padded_rows; n += kLanes) {
      at(shift_ + n) = splat(-kInfinity);
      at(sum_ + n) = Floats{};
    }
    if (tiles_.map.is_on) prepare_all_queries();
    for (Range step = scorer_.next_step(task_.keys.begin); size_of(step) > 0;) {
      const Range next = scorer_.next_step(step.end);
      visit_step(step, next);
      step = next;
    }
    for (Tile& tile : tiles_) {
      if (!tile.is_written) write(tile);
    }
  }

 private:
  void visit_step(Range step, Range next) {
    scorer_.select_block(step);
    Tile* end = tiles_.end();
    while (end > tiles_.begin() && end[-1].keys.begin >= step.end) --end;
    bool is_packed = false, is_fetching = false;
    for (Tile& tile : tiles_) {
      const Slots slots = scorer_.visible_slots(tile);
      if (slots.count() == 0) continue;
      if (!is_fetching && (tiles_.map.is_on || end - &tile <= kFetchingTiles)) {
        const int tiles = tiles_.map.is_on ? tiles_.count_seeing(step) : int(end - &tile);
        prefetch_step(next, int(lesser(tiles, kFetchingTiles))), is_fetching = true;
      }
      const bool is_last_visit = step.end >= lesser(tile.keys.end, task_.keys.end);
      prefetch_rows(tile, slots, is_last_visit);
      if (!visit_in_bytes(tile, step.begin)) {
        if (!is_packed) pack_block(), is_packed = true;
        pack_queries(tile);
        with_count<kTileVectors>(tile.vectors,
                                 [&](auto width) { visit<decltype(width)::value>(tile, slots); });
      }
      if (is_last_visit) write(tile);
    }
  }

  // Under a block mask, first visits come in no order in which their queries could be fetched.
  void prepare_all_queries() {
    for (Tile& tile : tiles_) {
      if (&tile + 1 < tiles_.end()) {
        aim_at_rows(prefetcher_.others[0], problem_.q, (&tile)[1], 0, problem_.head_dim, 1);
        prefetcher_.step();
      }
      if (!round_queries(tile)) pack_queries(tile);
    }
  }

  // Returns whether the tile has its queries in 8 bits.
  bool round_queries(Tile& tile) {
    if constexpr (kHasBytes<T>) {
      if (task_.sequence.rounded && !tile.has_tried_bytes) {
        tile.has_bytes = bytes_.round_queries(tile, [&](int n) { return row_of(problem_.q, n); });
        tile.has_tried_bytes = true;
      }
    }
    return tile.has_bytes;
  }

  void pack_queries(Tile& tile) {
    if (!tile.has_queries) scorer_.pack_queries(tile, [&](int n) { return row_of(problem_.q, n); });
    tile.has_queries = true;
  }

  // Returns whether it could. See Note [Bytes].
  bool visit_in_bytes([[maybe_unused]] Tile& tile, [[maybe_unused]] Index start) {
    if constexpr (kHasBytes<T>) {
      const Sequence& sequence = task_.sequence;
      if (!sequence.rounded || !scorer_.sees_all(tile)) return false;
      const RoundedStep step(problem_, sequence, task_.kv_heads.begin, start);
      if (!step.is_usable() || !round_queries(tile)) return false;
      if (!bytes_.is_fine_enough(tile, step)) return false;
      if (step.has_centre()) pack_queries(tile);
      bool is_done;
      with_count<kTileVectors>(tile.vectors, [&](auto width) {
        is_done = visit_rounded<decltype(width)::value>(tile, step);
      });
      return is_done;
    }
    return false;
  }

  template <int Width>
  bool visit_rounded(Tile& tile, const RoundedStep& step) {
    Floats kept[Width], units[Width];
    if (!bytes_.weigh(tile, step, &at(shift_ + tile.first), &at(sum_ + tile.first), kept, units,
                      prefetcher_))
      return false;
    if (dropout_.is_on) drop_weights<Width, 4>(tile, {0, scorer_.block.count()});
    float* values = values_ + Tiles::lane_of(tile.first, problem_.value_dim);
    const auto add = [&](auto finish) {
      bytes_.template add_values<Width>(step, finish, prefetcher_);
    };
    tile.has_sums ? add(ScaleValues<true>{values, step.v_scales, kept, units})
                  : add(ScaleValues<false>{values, step.v_scales, kept, units});
    return tile.has_sums = true;
  }

  T* row_of(const View& view, int n) const {
    return query_row<T>(view, task_.sequence, tiles_.row(n));
  }

  bool has_next_head() const { return size_of(task_.kv_heads) > 1; }

  void pack_block() {
    const int count = scorer_.block.count();
    scorer_.pack_keys();
    pack_across_rows<T>(v_, v_stride_, count, problem_.value_dim,
                        [&](int slot) { return scorer_.row_of(problem_.v, slot); });
  }

  void prefetch_step(Range next, int tiles) {
    Index head = task_.kv_heads.begin;
    if (size_of(next) == 0 && has_next_head()) {
      ++head, next = step_at(problem_, task_.keys.begin);
      next.end = lesser(next.end, task_.keys.end);
    }
    int steps =
        prefetch_steps(scorer_.block.count() + problem_.value_dim, tiles_.begin()->vectors) * tiles;
    if (tiles_.map.is_on) steps = steps * 3 / 4;  // often one tile's, and the last rows need time
    if (!task_.sequence.rounded) {
      prefetcher_.aim_at_keys<T>(problem_, task_.sequence, head, next, steps);
    } else if (size_of(next) > 0) {
      const RoundedStep step(problem_, task_.sequence, head, next.begin);
      prefetcher_.k.aim(step.flags, rounded_step_floats(problem_) * sizeof(float), steps);
    }
  }

  void aim_at_rows(RowFetcher& fetcher, const View& view, const Tile& tile, int heads_on, int size,
                   int steps) const {
    const Row first = tiles_.row(tile.first), last = tiles_.row(tile.first + tile.rows - 1);
    const Index queries = last.query - first.query + 1;
    const int head = queries > 1 ? int(task_.kv_heads.begin * problem_.group) : first.head;
    const char* row = query_row<char>(view, task_.sequence, {first.query, head + heads_on});
    fetcher.aim(view, row, queries, lesser(problem_.group, tile.rows), size * sizeof(T), steps);
  }

  // A tile's first visit fetches the next tile's queries, and its last the place of its output.
  void prefetch_rows(const Tile& tile, Slots slots, bool is_last_visit) {
    const int steps = prefetch_steps(slots.count() + problem_.value_dim, tile.vectors);
    auto& [q, out] = prefetcher_.others;
    if (&tile + 1 < tiles_.end() && !tile.has_sums && !tiles_.map.is_on) {
      aim_at_rows(q, problem_.q, (&tile)[1], 0, problem_.head_dim, steps);
    } else if (&tile == tiles_.begin() && is_last_visit && has_next_head()) {
      aim_at_rows(q, problem_.q, tile, problem_.group, problem_.head_dim, steps);
    }
    if (is_last_visit && !task_.partial) {
      aim_at_rows(out, problem_.out, tile, 0, problem_.value_dim, steps);
    }
  }

  template <int Width>
  void visit(Tile& tile, Slots slots) {
    const Softmax<T, Width> softmax(scorer_.scores, scorer_.scoring.to_exp2, shift_ + tile.first,
                                    sum_ + tile.first);
    float* values = values_ + Tiles::lane_of(tile.first, problem_.value_dim);
    const bool had_sums = tile.has_sums;
    tile.has_sums = true;
    if (weigh_in_one_pass(tile, slots, softmax, had_sums)) {
      if (dropout_.is_on) drop_weights<Width>(tile, slots);
      had_sums ? add_values<Width>(slots, Add{values}) : add_values<Width>(slots, Store{values});
      return;
    }
    scorer_.template compute<Width>(tile, slots, prefetcher_);
    Floats kept[Width];
    softmax.update(slots.count(), kept);
    if (dropout_.is_on) drop_weights<Width>(tile, slots);
    had_sums ? add_values<Width>(slots, RescaleAndAdd{values, kTileRows, {kept}})
             : add_values<Width>(slots, Store{values});
  }

  // See Note [Shift]. Returns whether it succeeded.
  template <int Width>
  bool weigh_in_one_pass(const Tile& tile, Slots slots, const Softmax<T, Width>& softmax,
                         bool has_shift) {
    if (slots.count() < (has_shift ? 1 : kFewestToSample) || !scorer_.are_plain(tile, slots)) {
      return false;
    }
    if (!has_shift) {
      const Slots sample{slots.begin, slots.begin + 2};
      scorer_.template dots<Width>(tile, sample, Store{scorer_.scores}, prefetcher_);
      softmax.raise_shift(sample.count());
    }
    return softmax.try_with_present_shift(
        [&](auto weigh) { scorer_.template dots<Width>(tile, slots, weigh, prefetcher_); });
  }

  // The kept ones get their gain with the output.
  template <int Width, int PerWord = kPerWord<T>>
  __attribute__((noinline)) void drop_weights(const Tile& tile, Slots slots) {
    float* const weights = scorer_.scores;
    dropout_.for_each<PerWord, Width>(tile, scorer_.block, slots, [=](int place, Ints keeps) {
      at(weights + place) = Floats(Ints(at(weights + place)) & keeps);
    });
  }

  template <int Width, class Finish>
  void add_values(Slots slots, Finish finish) {
    multiply<kPerWord<T>, Width>({v_ + slots.begin / kPerWord<T> * v_stride_, 1, v_stride_},
                                 problem_.value_dim, {scorer_.scores, kTileRows},
                                 words_in<T>(slots.count()), finish, prefetcher_);
  }

  void write(Tile& tile) const {
    for (int first = tile.first; first < tile.first + tile.rows; first += kLanes) {
      task_.partial ? write_partial(first) : write_output(first);
    }
    tile.is_written = true;
  }

  void write_output(int first) const {
    const Floats sinks = sinks_of(problem_, [&](int lane) { return tiles_.row(first + lane); });
    const Normaliser normalise(at(shift_ + first) * scorer_.scoring.unit, at(sum_ + first), sinks,
                               dropout_.gain);
    const Sequence& sequence = task_.sequence;
    tiles_.unpack<T>(
        values_, first, problem_.value_dim, [&](int n) { return row_of(problem_.out, n); },
        normalise);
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
      partial(n)[size] = shift_[n];
      partial(n)[size + 1] = sum_[n];
    }
  }

  const Problem& problem_;
  const Task& task_;
  const Tiles tiles_;
  TileScores<T> scorer_;
  const TileDropout dropout_;
  ByteProducts<T> bytes_;
  const int v_stride_;
  float* const v_;       // the block's values: [word of slots][element]
  float* const values_;  // their weighted sums: [tile][element][row]
  float* const shift_;
  float* const sum_;
  Prefetcher prefetcher_;
};

}  // namespace
}  // namespace hotshoe
