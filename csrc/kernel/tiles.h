// A task's rows as tiles, and the scores of one tile against one key block.
//
// Note [Rows in lanes]. A tile's rows lie across the lanes, so its scores are [slot][row] and its
// outputs [element][row]. The maximum, the sum and the rescaling of a softmax are then plain
// lane-wise operations, and K and V are only ever broadcast.
#pragma once

#include "blocks.h"
#include "dropout.h"
#include "product.h"
#include "scoring.h"

namespace hotshoe {
namespace {

struct Tile {
  int first;  // among the task's rows
  int rows;
  int vectors;
  Range keys;  // in reach
  BlockMap::Rows map_rows;
  bool has_sums = false, is_written = false;
  bool has_queries = false, has_tried_bytes = false, has_bytes = false;
};

struct Slots {
  int begin, end;
  int count() const { return end - begin; }
};

// The last tile is padded to whole vectors with copies of the last row.
class Tiles {
 public:
  Tiles(const Problem& problem, const Task& task, Arena& arena)
      : rows(int(size_of(task.rows))),
        padded_rows(int(round_up(rows, kLanes))),
        count(int(divide_up(rows, kTileRows))),
        map(problem, task.sequence),
        first_query_(task.rows.begin / problem.group),
        tiles_(arena.take<Tile>(count)),
        queries_(arena.take<std::int32_t>(padded_rows)),
        heads_(arena.take<std::int32_t>(padded_rows)) {
    const int first_head = int(task.kv_heads.begin * problem.group);
    int query = 0, member = int(task.rows.begin % problem.group);
    for (int n = 0; n < padded_rows; ++n) {
      queries_[n] = query, heads_[n] = first_head + member;
      if (n + 1 < rows && ++member == problem.group) ++query, member = 0;
    }
    for (int n = 0; n < count; ++n) {
      const int first = n * kTileRows, size = int(lesser(kTileRows, rows - first));
      const Range own{task.rows.begin + first, task.rows.begin + first + size};
      const Range keys = keys_in_reach(problem, task.sequence, own);
      tiles_[n] = {first, size, int(divide_up(size, kLanes)), keys,
                   map.rows_of(row(first), row(first + size - 1))};
    }
  }

  Tile* begin() const { return tiles_; }
  Tile* end() const { return tiles_ + count; }
  Row row(int n) const { return {first_query_ + queries_[n], heads_[n]}; }

  // How many tiles the block mask lets see any of these keys.
  int count_seeing(Range keys) const {
    if (!map.is_on) return count;
    const Range columns = map.columns_of(keys);
    int seeing = 0;
    for (const Tile& tile : *this) seeing += map.seen(tile.map_rows, columns) != Seen::kNone;
    return seeing;
  }

  // For the vector of rows from `n` on, how many queries each lies past row `origin`.
  HOTSHOE_INLINE Ints queries_past(int origin, int n) const {
    return *reinterpret_cast<const Ints*>(queries_ + n) - queries_[origin];
  }

  // A table of `value_of(row)`, which can be read in vectors.
  template <class Value, class ValueOf>
  const Value* tabulate(Arena& arena, ValueOf value_of) const {
    Value* const table = arena.take<Value>(padded_rows);
    for (int n = 0; n < padded_rows; ++n) table[n] = value_of(row(n));
    return table;
  }

  // Where row `n` lies in a buffer of [tile][element][row] with `size` elements.
  static Index lane_of(int n, int size) {
    return round_down(n, kTileRows) * round_up(size, kLanes) + n % kTileRows;
  }

  Index buffer_size(int size) const { return count * kTileRows * round_up(size, kLanes); }

  // `to` is such a buffer, of words.
  template <class T, class RowAt>
  void pack(const Tile& tile, float* to, int size, RowAt row_at) const {
    for (int first = tile.first; first < tile.first + tile.rows; first += kLanes) {
      const T* from[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) from[lane] = row_at(first + lane);
      pack_into_lanes(to + lane_of(first, words_in<T>(size)), from, size);
    }
  }

  // Writes the vector of rows from `first` on.
  template <class T, class RowAt, class Finish>
  void unpack(const float* from, int first, int size, RowAt row_at, Finish finish) const {
    T* to[kLanes];
    const int lanes = int(lesser(kLanes, rows - first));
    for (int lane = 0; lane < lanes; ++lane) to[lane] = row_at(first + lane);
    unpack_from_lanes(from + lane_of(first, size), to, lanes, size, finish);
  }

  const int rows, padded_rows, count;
  const BlockMap map;

 private:
  const Index first_query_;
  Tile* const tiles_;
  std::int32_t* const queries_;
  std::int32_t* const heads_;
};

// scores[slot - slots.begin][row], with -inf for every hidden key.
template <class T>
class TileScores {
 public:
  TileScores(const Problem& problem, const Task& task, const Tiles& tiles, Arena& arena)
      : scoring(problem),
        scores(arena.take((kKeyBlock + 1) * kTileRows)),
        problem_(problem),
        task_(task),
        tiles_(tiles),
        words_(words_in<T>(problem.head_dim)),
        stride_(stride_for(words_)),
        q_(arena.take(tiles.buffer_size(words_))),
        k_(arena.take(kKeyBlock * stride_)),
        bias_(problem.mask.data ? arena.take(kKeyBlock * kTileRows) : nullptr) {
    if (!problem.alibi_slopes) return;
    alibi_slopes_ = tiles.tabulate<float>(
        arena, [&](Row row) { return alibi_slope_of(problem, task.sequence, row); });
  }

  template <class RowAt>
  void pack_queries(const Tile& tile, RowAt row_at) {
    tiles_.pack<T>(tile, q_, problem_.head_dim, row_at);
  }

  // The task's keys in the first step from `key` on that any tile may see. Empty if there is none.
  Range next_step(Index key) const {
    for (const Range step : Steps{problem_, {key, task_.keys.end}}) {
      const Range own{step.begin, lesser(step.end, task_.keys.end)};
      if (own.end > key && tiles_.count_seeing(whole(step)) > 0) return own;
    }
    return {task_.keys.end, task_.keys.end};
  }

  void select_block(Range step) {
    block.select(problem_, task_.sequence, step);
    step_ = whole(step_at(problem_, step.begin));
    if (tiles_.map.is_on) columns_ = tiles_.map.columns_of(step_);
  }

  const T* row_of(const View& view, int slot) const {
    return key_row<T>(view, task_.sequence, task_.kv_heads.begin, block.key(slot));
  }

  void pack_keys() {
    pack_along_rows<T>(k_, stride_, block.count(), problem_.head_dim,
                       [&](int slot) { return row_of(problem_.k, slot); });
  }

  // The slots that this tile has to visit: none if all are hidden. They begin on a whole word.
  Slots visible_slots(const Tile& tile) {
    if (tiles_.map.is_on && (seen_ = tiles_.map.seen(tile.map_rows, columns_)) == Seen::kNone) {
      return {};
    }
    const int begin = block.slot_from(tile.keys.begin), end = block.slot_from(tile.keys.end);
    if (begin == end) return {};
    const Slots slots{int(round_down(begin, kPerWord<T>)), end};
    return !bias_ || (!is_masked_out(tile, slots) && load_bias(tile, slots)) ? slots : Slots{};
  }

  // Whether every row of the tile sees every key of the block.
  bool sees_all(const Tile& tile) const {
    const Range shared = reached_by_all(tile);
    return seen_ == Seen::kAll && step_.begin >= shared.begin && step_.end <= shared.end &&
           (!bias_ || has_mild_bias(tile));
  }

  // The exact product with one key, given as words.
  template <int Width>
  void dot_with(const Tile& tile, const float* key, Floats (&to)[Width],
                Prefetcher& fetcher) const {
    multiply<kPerWord<T>, Width>({key, 0, 1}, 1,
                                 {q_ + Tiles::lane_of(tile.first, words_), kTileRows}, words_,
                                 Store{reinterpret_cast<float*>(to)}, fetcher);
  }

  // q . k, as `multiply` hands it over.
  template <int Width, class Finish>
  void dots(const Tile& tile, Slots slots, Finish finish, Prefetcher& prefetcher) const {
    multiply<kPerWord<T>, Width>({k_ + slots.begin * stride_, stride_, 1}, slots.count(),
                                 {q_ + Tiles::lane_of(tile.first, words_), kTileRows}, words_,
                                 finish, prefetcher);
  }

  // Whether the scores are the dots themselves, with none hidden from any row.
  bool are_plain(const Tile& tile, Slots slots) const {
    const Range shared = reached_by_all(tile);
    return !scoring.is_adjusted && seen_ == Seen::kAll && block.key(slots.begin) >= shared.begin &&
           block.key(slots.end - 1) < shared.end;
  }

  // With `slopes`, the cap's derivatives are kept there. One more slot of -inf follows the last.
  template <int Width>
  void compute(const Tile& tile, Slots slots, Prefetcher& prefetcher, float* slopes = nullptr) {
    dots<Width>(tile, slots, Store{scores}, prefetcher);
    finish<Width>(tile, slots, slopes);
  }

  // The rest of `compute`, for dots that are in `scores` already.
  template <int Width>
  void finish(const Tile& tile, Slots slots, float* slopes) {
    if (scoring.is_adjusted) adjust<Width>(tile, slots, slopes);
    hide_beyond_window<Width>(tile, slots);
    if (seen_ == Seen::kSome) hide_blocks(tile, slots);
    for (int v = 0; v < Width; ++v) {
      at(scores + slots.count() * kTileRows + v * kLanes) = splat(-kInfinity);
    }
  }

  const Scoring scoring;
  float* const scores;
  KeyBlock block;

 private:
  // Decisions go by this, since the task's end depends on its other tiles: see Note [Same bits].
  Range whole(Range step) const { return {step.begin, lesser(step.end, task_.sequence.keys)}; }

  // A quick look, which serves only a bool mask whose keys are adjacent.
  bool is_masked_out(const Tile& tile, Slots slots) const {
    const Mask& mask = problem_.mask;
    if (mask.dtype != Dtype::kBool || mask.key != 1) return false;
    const Index first = block.key(slots.begin), keys = block.key(slots.end - 1) + 1 - first;
    for (int n = tile.first + tile.rows - 1; n >= tile.first; --n) {
      const char* const row = mask_row(mask, task_.sequence, tiles_.row(n)) + first;
      Ints seen{};
      for (int key = 0; key < keys; key += sizeof seen) {
        seen |= load_bytes<Ints>(row + key, int(keys - key));
      }
      if (Isa::any(seen != 0)) return false;
    }
    return true;
  }

  // A bias that is very low hides its key as well as -inf does.
  bool has_mild_bias(const Tile& tile) const {
    Ints is_mild = ~Ints{};
    for (int slot = 0; slot < block.count(); ++slot) {
      for (int v = 0; v < tile.vectors; ++v) {
        const Floats bias = at(bias_ + slot * kTileRows + v * kLanes);
        is_mild &= bias * bias < 1e6f;
      }
    }
    return !Isa::any(~is_mild);
  }

  __attribute__((noinline)) void hide_blocks(const Tile& tile, Slots slots) {
    const char* rows[kTileRows];
    const int lanes = tile.vectors * kLanes;
    for (int n = 0; n < lanes; ++n) rows[n] = tiles_.map.row_of(tiles_.row(tile.first + n));
    for (int slot = slots.begin; slot < slots.end;) {
      const Index column = block.key(slot) / problem_.key_block;
      const int end = int(lesser(block.slot_from((column + 1) * problem_.key_block), slots.end));
      alignas(64) float is_visible[kTileRows];
      for (int n = 0; n < lanes; ++n) is_visible[n] = rows[n][column * problem_.blocks.key];
      for (; slot < end; ++slot) {
        for (int n = 0; n < lanes; n += kLanes) {
          Floats& score = at(scores + (slot - slots.begin) * kTileRows + n);
          score = at(is_visible + n) != 0 ? score : splat(-kInfinity);
        }
      }
    }
  }

  // Returns whether the mask leaves any key visible.
  bool load_bias(const Tile& tile, Slots slots) {
    const Mask& mask = problem_.mask;
    Ints any_visible{};
    for (int first = 0; first < tile.rows; first += kLanes) {
      const char* rows[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        rows[lane] = mask_row(mask, task_.sequence, tiles_.row(tile.first + first + lane));
      }
      for (int done = 0; done < slots.count(); done += kLanes) {
        Floats square[kLanes];
        block.biases(mask, rows, slots.begin + done, slots.count() - done, square);
        transpose(square);
        HOTSHOE_UNROLL
        for (int n = 0; n < kLanes; ++n) {
          at(bias_ + (done + n) * kTileRows + first) = square[n];
          any_visible |= square[n] != -kInfinity;
        }
      }
    }
    return Isa::any(any_visible);
  }

  template <int Width>
  void adjust(const Tile& tile, Slots slots, float* slopes) {
    // Locals cannot alias the scores.
    const Scoring rule = scoring;
    float* const all = scores;
    const float* const bias = bias_;
    const bool has_alibi = alibi_slopes_;
    const std::uint32_t first = std::uint32_t(diagonal_of(tile.first));
    Floats alibi_slopes[Width] = {};
    Bits aligned[Width] = {};
    for (int v = 0; has_alibi && v < Width; ++v) {
      alibi_slopes[v] = at(alibi_slopes_ + tile.first + v * kLanes);
      aligned[v] = Bits(tiles_.queries_past(tile.first, tile.first + v * kLanes)) + first;
    }
    for (int slot = 0; slot < slots.count(); ++slot) {
      const std::uint32_t key = std::uint32_t(block.key(slots.begin + slot));
      HOTSHOE_UNROLL
      for (int v = 0; v < Width; ++v) {
        const int place = slot * kTileRows + v * kLanes;
        Floats score = rule.adjusted(at(all + place));
        if (slopes) at(slopes + place) = rule.slope(score);
        if (has_alibi) score = Scoring::penalised(score, alibi_slopes[v], key - aligned[v]);
        at(all + place) = bias ? Scoring::biased(score, at(bias + place)) : score;
      }
    }
  }

  Index diagonal_of(int row) const { return diagonal(task_.sequence, tiles_.row(row).query); }

  Range reached_by_all(const Tile& tile) const {
    return {diagonal_of(tile.first + tile.rows - 1) - problem_.left,
            diagonal_of(tile.first) + problem_.right + 1};
  }

  // Only the slots at either end can be out of some row's reach.
  template <int Width>
  void hide_beyond_window(const Tile& tile, Slots slots) {
    const Index first = diagonal_of(tile.first);
    const Range shared = reached_by_all(tile);
    const auto hide = [&](int slot) {
      const Index ahead = block.key(slot) - first;
      const int earliest = int(clamped(ahead - problem_.right, 0, kTileRows));
      const int latest = int(clamped(ahead + problem_.left, -1, kTileRows));
      for (int v = 0; v < Width; ++v) {
        const Ints query = tiles_.queries_past(tile.first, tile.first + v * kLanes);
        Floats& score = at(scores + (slot - slots.begin) * kTileRows + v * kLanes);
        score = query < earliest ? splat(-kInfinity) : query > latest ? splat(-kInfinity) : score;
      }
    };
    int low = slots.begin, high = slots.end;
    while (low < high && block.key(low) < shared.begin) hide(low++);
    while (low < high && block.key(high - 1) >= shared.end) hide(--high);
  }

  const Problem& problem_;
  const Task& task_;
  const Tiles& tiles_;
  const int words_, stride_;
  float* const q_;
  float* const k_;
  float* const bias_;
  const float* alibi_slopes_ = nullptr;  // [row]
  Range step_{}, columns_{};             // the selected step, and its part of the block map
  Seen seen_ = Seen::kAll;               // of those, by the tile in hand
};

// Dropout for a task's tiles.
class TileDropout : public Dropout {
 public:
  TileDropout(const Problem& problem, const Task& task, const Tiles& tiles, Arena& arena)
      : Dropout(problem, task.sequence) {
    if (!is_on) return;
    low_ = tiles.tabulate<std::int32_t>(arena, [&](Row row) { return bits_of(row); });
    high_ = tiles.tabulate<std::int32_t>(arena, [&](Row row) { return bits_of(row) >> 32; });
  }

  // Calls `take(place, keeps)` for each vector of [word][row], with `PerWord` slots in a word.
  template <int PerWord, int Width, class Take>
  HOTSHOE_INLINE void for_each(const Tile& tile, const KeyBlock& block, Slots slots,
                               Take take) const {
    const Dropout rule = *this;  // locals cannot alias what `take` writes
    Bits low[Width], high[Width];
    for (int v = 0; v < Width; ++v) {
      low[v] = Bits(*reinterpret_cast<const Ints*>(low_ + tile.first + v * kLanes));
      high[v] = Bits(*reinterpret_cast<const Ints*>(high_ + tile.first + v * kLanes));
    }
    for (int slot = slots.begin; slot < slots.end; slot += PerWord) {
      std::uint32_t keys[PerWord];
      HOTSHOE_UNROLL
      for (int n = 0; n < PerWord; ++n) {
        keys[n] = std::uint32_t(block.key(int(lesser(slot + n, slots.end - 1))));
      }
      HOTSHOE_UNROLL
      for (int v = 0; v < Width; ++v) {
        Ints keeps{};
        HOTSHOE_UNROLL
        for (int n = 0; n < PerWord; ++n) {
          const std::uint32_t part = ~0u >> (32 - 32 / PerWord) << (32 / PerWord * n);
          keeps |= rule.keeps(low[v], high[v], keys[n]) & std::int32_t(part);
        }
        take((slot - slots.begin) / PerWord * kTileRows + v * kLanes, keeps);
      }
    }
  }

 private:
  const std::int32_t* low_ = nullptr;  // [row]
  const std::int32_t* high_ = nullptr;
};

}  // namespace
}  // namespace hotshoe
