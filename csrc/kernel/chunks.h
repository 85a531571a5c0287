// The two products of decoding, which read K and V where they lie, a chunk of a row at a time.
// Each load also fetches its counterpart `ahead` bytes on: requests must flow evenly to get all
// that memory can give.
#pragma once

#include "maths.h"
#include "product.h"

namespace hotshoe {
namespace {

constexpr int kChunk = 2 * kLanes;
constexpr int kChunkSums = Isa::kSums * 2 / 3;  // the other registers hold widened elements

// As float32: the even and the odd elements of bfloat16, which takes no shuffle, or the two halves.
struct Chunk {
  Floats parts[2];
};

// `count` elements exist from here on. Missing ones are zero.
template <class T>
HOTSHOE_INLINE Chunk load_chunk(const T* from, int count) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const Bits pairs = load_bytes<Bits>(from, 2 * count);
    return {Floats(pairs << 16), Floats(pairs & 0xFFFF0000)};
  } else {
    return {load(from, count), count > kLanes ? load(from + kLanes, count - kLanes) : Floats{}};
  }
}

// The way back, to float32 in the order of the elements.
template <class T>
HOTSHOE_INLINE void store_chunk(float* to, const Chunk& chunk) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    HOTSHOE_UNROLL
    for (int n = 0; n < kChunk; ++n) to[n] = chunk.parts[n % 2][n / 2];
  } else {
    std::memcpy(to, &chunk, sizeof chunk);
  }
}

// A chunk of q or k. Pairs of bfloat16 are multiplied as they lie, and fill only the first part.
template <class T>
HOTSHOE_INLINE Chunk load_factors(const T* from, int count) {
  if constexpr (kPaired<T>) return {load_words(from, 0, count), Floats{}};
  return load_chunk(from, count);
}

// One row of q, as chunks that lie `step` apart.
template <class T>
void load_query(Chunk* to, int step, const T* query, int size) {
  for (int n = 0; n < size; n += kChunk, to += step) *to = load_factors(query + n, size - n);
}

template <int Chunks, class T>
HOTSHOE_INLINE void prefetch_chunks(const T* chunks, Index ahead) {
  HOTSHOE_UNROLL
  for (int line = 0; line < int(sizeof(T)) * Chunks * kChunk; line += 64) {
    prefetch(chunks, ahead + line);
  }
}

// Calls `run(Count<first row>, Count<rows>)` for groups of rows whose sums fit in registers.
template <int Rows, class Run>
HOTSHOE_INLINE void in_groups(Run run) {
  constexpr int kFirst = 2 * Rows <= kChunkSums ? Rows : (Rows + 1) / 2;
  run(Count<0>{}, Count<kFirst>{});
  if constexpr (kFirst < Rows) run(Count<kFirst>{}, Count<Rows - kFirst>{});
}

// How many keys, or vectors of a value, are taken at once beside so many rows.
constexpr int width_beside(int rows) { return 4 * rows <= kChunkSums ? 4 : 2; }

// sums[row][n] += the products of q[row] and one chunk of keys[n], still spread over the lanes.
template <int Rows, int Width, class T>
HOTSHOE_INLINE void multiply_chunk(Floats (&sums)[Rows][Width], const Chunk* q,
                                   const T* const* keys, Index element, int count) {
  Chunk chunks[Width];
  HOTSHOE_UNROLL
  for (int n = 0; n < Width; ++n) chunks[n] = load_factors(keys[n] + element, count);
  HOTSHOE_UNROLL
  for (int part = 0; part < 2 / kPerWord<T>; ++part) {
    HOTSHOE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Floats query = rounded(q[r].parts[part]);  // loaded once, not by every multiply-add
      HOTSHOE_UNROLL
      for (int n = 0; n < Width; ++n) {
        sums[r][n] = multiply_add<kPerWord<T>>(sums[r][n], chunks[n].parts[part], query);
      }
    }
  }
}

// scores[row][lane] = q[row] . keys[lane], with q as [chunk][row].
template <int Rows, class T>
HOTSHOE_INLINE void score_keys(float* scores, const Chunk* q, const T* const* keys, Index size,
                               Index ahead) {
  constexpr int kWidth = width_beside(Rows);
  Floats dots[Rows][kLanes];
  const auto multiply_chunks = [&](Range chunks, int count, auto take) HOTSHOE_INLINED {
    for (int lane = 0; lane < kLanes; lane += kWidth) {
      in_groups<Rows>([&](auto first, auto rows) HOTSHOE_INLINED {
        constexpr int kFirst = decltype(first)::value, kRows = decltype(rows)::value;
        Floats sums[kRows][kWidth] = {};
        for (Index chunk = chunks.begin; chunk < chunks.end; ++chunk) {
          HOTSHOE_UNROLL
          for (int n = 0; n < (kFirst == 0 ? kWidth : 0); ++n) {
            prefetch_chunks<1>(keys[lane + n] + chunk * kChunk, ahead);
          }
          multiply_chunk(sums, q + chunk * Rows + kFirst, keys + lane, chunk * kChunk, count);
        }
        HOTSHOE_UNROLL
        for (int r = 0; r < kRows; ++r) {
          HOTSHOE_UNROLL
          for (int n = 0; n < kWidth; ++n) take(dots[kFirst + r][lane + n], n, sums[r][n]);
        }
      });
    }
  };
  const Index whole = size / kChunk;
  multiply_chunks({0, whole}, kChunk, Replace{});
  if (size % kChunk) multiply_chunks({whole, whole + 1}, int(size % kChunk), Increase{});
  for (int r = 0; r < Rows; ++r) at(scores + r * kKeyBlock) = sum_each(dots[r]);
}

// totals[chunk][row] += sum over n of weights[row][n] * values[n][chunk]
template <int Rows, class T>
HOTSHOE_INLINE void add_values(Chunk* totals, const float* weights, const T* const* values,
                               int count, Index size, Index ahead) {
  Index element = 0;
  const auto add_chunks = [&](auto width, int elements) HOTSHOE_INLINED {
    constexpr int kChunks = decltype(width)::value;
    in_groups<Rows>([&](auto first, auto rows) HOTSHOE_INLINED {
      constexpr int kFirst = decltype(first)::value, kRows = decltype(rows)::value;
      Floats sums[kRows][2 * kChunks] = {};
#pragma GCC unroll 8
      for (Index slot = 0; slot < count; ++slot) {
        const T* from = values[slot] + element;
        if (kFirst == 0) prefetch_chunks<kChunks>(from, ahead);
        Chunk chunks[kChunks];
        HOTSHOE_UNROLL
        for (int n = 0; n < kChunks; ++n) chunks[n] = load_chunk(from + n * kChunk, elements);
        HOTSHOE_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Floats weight = Isa::broadcast(weights + (kFirst + r) * kKeyBlock + slot);
          HOTSHOE_UNROLL
          for (int n = 0; n < 2 * kChunks; ++n) sums[r][n] += weight * chunks[n / 2].parts[n % 2];
        }
      }
      HOTSHOE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        HOTSHOE_UNROLL
        for (int n = 0; n < 2 * kChunks; ++n) {
          totals[n / 2 * Rows + kFirst + r].parts[n % 2] += sums[r][n];
        }
      }
    });
    totals += kChunks * Rows, element += kChunks * kChunk;
  };
  constexpr int kMost = width_beside(Rows) / 2;
  while (element + kMost * kChunk <= size) add_chunks(Count<kMost>{}, kChunk);
  while (element < size) add_chunks(Count<1>{}, int(size - element));
}

}  // namespace
}  // namespace hotshoe
