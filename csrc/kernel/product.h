// The one matrix product of tiles: C[row][lane] = sum over n of A[row][n] * B[n][lane].
// Words of A are broadcast and B is read as vectors, so nothing is ever summed across lanes.
#pragma once

#include "prefetch.h"

namespace hotshoe {
namespace {

struct Broadcast {
  const float* words;
  Index row, step;  // strides
};

struct Vectors {
  const float* words;
  Index step;
};

template <int PerWord>
constexpr int kSumsFor = PerWord == 4 ? Isa::kByteSums : Isa::kSums;

// See Note [Words]. Sums of bytes are integers.
template <int PerWord>
HOTSHOE_INLINE Floats multiply_add(Floats sum, Floats a, Floats b) {
  if constexpr (PerWord == 4) return Isa::dot_bytes(sum, a, b);
  if constexpr (PerWord == 2) return Isa::dot_pairs(sum, a, b);
  return sum + a * b;
}

// What becomes of the finished sums, for one that takes them one by one.
template <class Take>
struct EachSum {
  template <int Rows, int Width>
  HOTSHOE_INLINE void operator()(int first, const Floats (&sums)[Rows][Width]) const {
    HOTSHOE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      HOTSHOE_UNROLL
      for (int v = 0; v < Width; ++v)
        take(at(c + (first + r) * stride + v * kLanes), v, sums[r][v]);
    }
  }

  float* c;
  Index stride = kTileRows;
  Take take = {};
};

struct Replace {
  HOTSHOE_INLINE void operator()(Floats& total, int, Floats sum) const { total = sum; }
};

struct Increase {
  HOTSHOE_INLINE void operator()(Floats& total, int, Floats sum) const { total += sum; }
};

struct Rescale {
  HOTSHOE_INLINE void operator()(Floats& total, int v, Floats sum) const {
    total = total * kept[v] + sum;
  }
  const Floats* kept;
};

using Store = EachSum<Replace>;
using Add = EachSum<Increase>;
using RescaleAndAdd = EachSum<Rescale>;

template <int PerWord, int Rows, int Width, class Finish>
HOTSHOE_INLINE void multiply_rows(Broadcast a, int first, Vectors b, int depth, Finish finish) {
  Floats sums[Rows][Width] = {};
  const float* from_a = a.words + first * a.row;
  const float* from_b = b.words;
  const auto add_word = [&]() HOTSHOE_INLINED {
    Floats lanes[Width];
    HOTSHOE_UNROLL
    for (int v = 0; v < Width; ++v) lanes[v] = at(from_b + v * kLanes);
    HOTSHOE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Floats word = Isa::broadcast(from_a + r * a.row);
      HOTSHOE_UNROLL
      for (int v = 0; v < Width; ++v)
        sums[r][v] = multiply_add<PerWord>(sums[r][v], lanes[v], word);
    }
    from_a += a.step;
    from_b += b.step;
  };
  if (depth < 1) __builtin_unreachable();
  // Unrolling the rarer ones only slows the build, and GCC would keep sums of bytes in memory.
  if constexpr (Rows * Width == Isa::kSums && PerWord < 4) {
#pragma GCC unroll 4
    for (int n = 0; n < depth; ++n) add_word();
  } else {
    for (int n = 0; n < depth; ++n) add_word();
  }
  finish(first, sums);
}

// `Width` counts B's vectors, and `depth` (at least 1) the words that are summed.
// `finish` gets runs of rows, and only the last run can have an odd length.
template <int PerWord, int Width, class Finish>
__attribute__((noinline)) void multiply(Broadcast a, int rows, Vectors b, int depth, Finish finish,
                                        Prefetcher& prefetcher) {
  constexpr int kMost = int(lesser(kSumsFor<PerWord> / Width, 12));
  int row = 0;
  // Two rows hold too few sums to hide the latency, so a last 6 + 2 is taken as 4 + 4.
  for (; rows - row >= kMost && !(kMost == 6 && rows - row == 8); row += kMost) {
    prefetcher.step();
    multiply_rows<PerWord, kMost, Width>(a, row, b, depth, finish);
  }
  if constexpr (kMost > 8) {
    if (rows - row >= 8) multiply_rows<PerWord, 8, Width>(a, row, b, depth, finish), row += 8;
  }
  for (; rows - row >= 4; row += 4) multiply_rows<PerWord, 4, Width>(a, row, b, depth, finish);
  if (rows - row >= 2) multiply_rows<PerWord, 2, Width>(a, row, b, depth, finish), row += 2;
  if (rows - row == 1) multiply_rows<PerWord, 1, Width>(a, row, b, depth, finish);
}

// About how many times `multiply` steps the prefetcher.
constexpr int prefetch_steps(int rows, int width) {
  return rows / int(lesser(Isa::kSums / width, 12));
}

}  // namespace
}  // namespace hotshoe
