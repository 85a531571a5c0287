// Where the caller's rows lie, and how they are copied into the forms that products read.
//
// Note [Words]. A product reads 32-bit words. A word is one float32 or, where the instruction set
// multiplies pairs of bfloat16, two neighbours along the axis that is summed; in an 8-bit product
// it is four bytes. Padding is always zero in both operands, since zero times a stale NaN is NaN.
#pragma once

#include "lanes.h"

namespace hotshoe {
namespace {

template <class T>
constexpr bool kPaired = Isa::kPairsBFloat16 && std::is_same_v<T, BFloat16>;

template <class T>
constexpr int kPerWord = kPaired<T> ? 2 : 1;

template <class T>
constexpr int words_in(int elements) {
  return int(divide_up(elements, kPerWord<T>));
}

// An odd number of cache lines, so that successive rows fall in different cache sets.
constexpr int stride_for(int words) { return int(round_up(words, 16)) | 16; }

alignas(64) constexpr float kZeros[kMaxHeadDim] = {};

template <class T>
const T* zero_row() {
  return reinterpret_cast<const T*>(kZeros);
}

// See Note [Rows].
struct Row {
  Index query;
  int head;
};

HOTSHOE_INLINE Row row_at(const Problem& problem, Index kv_head, Index row) {
  return {row / problem.group, int(kv_head * problem.group + row % problem.group)};
}

template <class T>
HOTSHOE_INLINE T* query_row(const View& view, const Sequence& sequence, Row row) {
  const Index token = sequence.first_query + row.query;
  return reinterpret_cast<T*>(view.data + sequence.batch * view.batch + token * view.token +
                              row.head * view.head);
}

template <class T>
HOTSHOE_INLINE T* key_row(const View& view, const Sequence& sequence, Index kv_head, Index key) {
  Index batch = sequence.batch, token = sequence.first_key + key;
  if (sequence.pages) {
    batch = sequence.pages[std::uint32_t(key) / sequence.page_size];
    token = std::uint32_t(key) % sequence.page_size;
  }
  return reinterpret_cast<T*>(view.data + batch * view.batch + token * view.token +
                              kv_head * view.head);
}

// A vector of a row's words, from `word` on. The row has `size` elements.
template <class T>
HOTSHOE_INLINE Floats load_words(const T* row, int word, int size) {
  if constexpr (kPaired<T>) return load_bytes<Floats>(row + 2 * word, 2 * size - 4 * word);
  return load(row + word, size - word);
}

// to[row][word], for a product that sums along each row.
template <class T, class RowAt>
void pack_along_rows(float* to, int stride, int rows, int size, RowAt row_at) {
  const Index whole = round_down(size / kPerWord<T>, kLanes);
  for (int row = 0; row < rows; ++row, to += stride) {
    const T* from = row_at(row);
#pragma GCC unroll 4
    for (Index word = 0; word < whole; word += kLanes) {
      at(to + word) = load_words(from + word * kPerWord<T>, 0, kLanes * kPerWord<T>);
    }
    if (whole < words_in<T>(size)) at(to + whole) = load_words(from, int(whole), size);
  }
}

// to[word of rows][element], for a product that sums across the rows.
template <class T, class RowAt>
void pack_across_rows(float* to, int stride, int rows, int size, RowAt row_at) {
  if constexpr (!kPaired<T>) return pack_along_rows<T>(to, stride, rows, size, row_at);
  for (int row = 0; row < rows; row += 2, to += stride) {
    const T* even = row_at(row);
    const T* odd = row + 1 < rows ? row_at(row + 1) : zero_row<T>();
    for (int n = 0; n < size; n += kLanes) {
      at(to + n) = Floats(Bits(load(even + n, size - n)) >> 16 | Bits(load(odd + n, size - n)));
    }
  }
}

// to[word][lane of a tile], from the kLanes rows of one of the tile's vectors.
template <class T>
void pack_into_lanes(float* to, const T* const* rows, int size) {
  for (int word = 0; word < words_in<T>(size); word += kLanes) {
    Floats square[kLanes];
    HOTSHOE_UNROLL
    for (int n = 0; n < kLanes; ++n) square[n] = load_words(rows[n], word, size);
    transpose(square);
    HOTSHOE_UNROLL
    for (int n = 0; n < kLanes; ++n) at(to + (word + n) * kTileRows) = square[n];
  }
}

// The way back: `finish(from[element][lane])` goes to the first `count` of the rows.
template <class T, class Finish>
void unpack_from_lanes(const float* from, T* const* rows, int count, int size, Finish finish) {
  for (int element = 0; element < size; element += kLanes) {
    Floats square[kLanes];
    HOTSHOE_UNROLL
    for (int n = 0; n < kLanes; ++n) square[n] = finish(at(from + (element + n) * kTileRows));
    transpose(square);
    HOTSHOE_UNROLL
    for (int n = 0; n < kLanes; ++n) {
      if (n < count) store(rows[n] + element, square[n], size - element);
    }
  }
}

}  // namespace
}  // namespace hotshoe
