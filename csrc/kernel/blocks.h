// The block mask over a task's tiles. See Note [Steps].
#pragma once

#include "keys.h"

namespace hotshoe {
namespace {

enum class Seen { kNone, kSome, kAll };

class BlockMap {
 public:
  BlockMap(const Problem& problem, const Sequence& sequence)
      : is_on(problem.blocks.data), problem_(problem), sequence_(sequence) {}

  // The rows of the map that a tile reads, given its first and last row.
  struct Rows {
    const char* first;
    Index count;
  };

  Rows rows_of(Row first, Row last) const {
    if (!is_on) return {};
    return {row_of(first),
            last.query / problem_.query_block - first.query / problem_.query_block + 1};
  }

  Range columns_of(Range keys) const {
    return {keys.begin / problem_.key_block, divide_up(keys.end, problem_.key_block)};
  }

  HOTSHOE_INLINE Seen seen(Rows rows, Range columns) const {
    const Mask& map = problem_.blocks;
    if (rows.count == 1 && size_of(columns) == 1) {
      return rows.first[columns.begin * map.key] ? Seen::kAll : Seen::kNone;
    }
    bool any = false, all = true;
    for (Index row = 0; row < rows.count; ++row) {
      for (Index column = columns.begin; column < columns.end; ++column) {
        const bool is_visible = rows.first[row * map.query + column * map.key];
        any |= is_visible, all &= is_visible;
      }
      if (any && !all) return Seen::kSome;
    }
    return any ? Seen::kAll : Seen::kNone;
  }

  const char* row_of(Row row) const {
    return mask_row(problem_.blocks, sequence_, {row.query / problem_.query_block, row.head});
  }

  const bool is_on;

 private:
  const Problem& problem_;
  const Sequence& sequence_;
};

}  // namespace
}  // namespace hotshoe
