// Moving values between memory and vectors, and between the lanes of vectors.
#pragma once

#include <type_traits>
#include <utility>

#include "portable.h"

namespace hotshoe {
namespace {

constexpr int kTileVectors = Isa::kTileVectors;
constexpr int kTileRows = kTileVectors * kLanes;

enum class BFloat16 : std::uint16_t {};
enum class Float16 : std::uint16_t {};

template <int N>
struct Count {
  static constexpr int value = N;
};

// Calls `run(Count<n>)`, for n from 1 to Most.
template <int Most, class Run>
HOTSHOE_INLINE void with_count(int n, Run run) {
  if constexpr (Most > 1) {
    if (n < Most) return with_count<Most - 1>(n, run);
  }
  run(Count<Most>{});
}

// For aligned scratch memory.
HOTSHOE_INLINE Floats& at(float* address) { return *reinterpret_cast<Floats*>(address); }
HOTSHOE_INLINE Floats at(const float* address) { return *reinterpret_cast<const Floats*>(address); }

// `bytes` is how many exist from here on. None beyond them is touched.
template <class Vector>
HOTSHOE_INLINE Vector load_bytes(const void* from, int bytes) {
  if (bytes < int(sizeof(Vector))) return Isa::load_part<Vector>(from, bytes);
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
HOTSHOE_INLINE void store_bytes(void* to, Vector vector, int bytes) {
  if (bytes < int(sizeof vector)) return Isa::store_part(to, vector, bytes);
  std::memcpy(to, &vector, sizeof vector);
}

// The first of `count` elements, as floats. Missing lanes are zero.
template <class T>
HOTSHOE_INLINE Floats load(const T* from, int count = kLanes) {
  if constexpr (std::is_same_v<T, float>) {
    return load_bytes<Floats>(from, 4 * count);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return Floats(Isa::extend(load_bytes<Shorts>(from, 2 * count)) << 16);
  } else {
    return Isa::from_float16(load_bytes<Shorts>(from, 2 * count));
  }
}

template <class T>
HOTSHOE_INLINE void store(T* to, Floats values, int count = kLanes) {
  if constexpr (std::is_same_v<T, float>) {
    store_bytes(to, values, 4 * count);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    store_bytes(to, Isa::to_bfloat16(values), 2 * count);
  } else {
    store_bytes(to, Isa::to_float16(values), 2 * count);
  }
}

using EveryLane = std::make_integer_sequence<int, kLanes>;

template <int... Lane>
HOTSHOE_INLINE Ints lane_numbers(std::integer_sequence<int, Lane...>) {
  return Ints{Lane...};
}

HOTSHOE_INLINE Ints lane_numbers() { return lane_numbers(EveryLane{}); }

template <int Run, bool Odd, int Lane>
constexpr int kSource = Run < 4 ? (Lane & 2 ? kLanes : 0) + (Lane & ~3) + (Lane & 1) * 2 + Odd
                                : (Lane & Run ? kLanes + Lane - Run : Lane) + (Odd ? Run : 0);

// One step of a transposition: the even (or odd) runs of `Run` lanes from both vectors. Runs of 1
// and 2 both take single lanes within each four, which is one instruction everywhere.
template <int Run, bool Odd, int... Lane>
HOTSHOE_INLINE Floats runs(Floats a, Floats b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, kSource<Run, Odd, Lane>...);
#else
  return __builtin_shuffle(a, b, Ints{kSource<Run, Odd, Lane>...});
#endif
}

template <int Run = 1>
HOTSHOE_INLINE void transpose(Floats (&square)[kLanes]) {
  HOTSHOE_UNROLL
  for (int row = 0; row < kLanes; ++row) {
    if (row & Run) continue;
    const Floats a = square[row], b = square[row + Run];
    square[row] = runs<Run, false>(a, b, EveryLane{});
    square[row + Run] = runs<Run, true>(a, b, EveryLane{});
  }
  if constexpr (2 * Run < kLanes) transpose<2 * Run>(square);
}

// Lane n of the result combines the lanes of `vectors[n]`.
template <int N = kLanes, class Combine>
HOTSHOE_INLINE Floats combine_each(const Floats* vectors, Combine combine) {
  if constexpr (N == 1) {
    return vectors[0];
  } else {
    const Floats a = combine_each<N / 2>(vectors, combine);
    const Floats b = combine_each<N / 2>(vectors + N / 2, combine);
    return combine(runs<N / 2, false>(a, b, EveryLane{}), runs<N / 2, true>(a, b, EveryLane{}));
  }
}

HOTSHOE_INLINE Floats sum_each(const Floats* vectors) {
  return combine_each(vectors, [](Floats a, Floats b) HOTSHOE_INLINED { return a + b; });
}

// Combines all lanes, and leaves the result in each.
template <int Run = 1, class Combine>
HOTSHOE_INLINE Floats across_lanes(Floats x, Combine combine) {
  x = combine(runs<Run, false>(x, x, EveryLane{}), runs<Run, true>(x, x, EveryLane{}));
  if constexpr (2 * Run < kLanes) return across_lanes<2 * Run>(x, combine);
  return x;
}

HOTSHOE_INLINE Floats lane_sum(Floats x) {
  return across_lanes(x, [](Floats a, Floats b) { return a + b; });
}

HOTSHOE_INLINE Floats lane_max(Floats x) {
  return across_lanes(x, [](Floats a, Floats b) { return Isa::max(a, b); });
}

// Hands out a thread's scratch memory, in whole cache lines.
class Arena {
 public:
  explicit Arena(void* scratch) : next_(static_cast<char*>(scratch)), left_(kScratchBytes) {}

  template <class T = float>
  T* take(Index count) {
    const Index bytes = round_up(count * sizeof(T), 64);
    if ((left_ -= bytes) < 0) __builtin_trap();  // the schedule sizes every task to fit
    next_ += bytes;
    return reinterpret_cast<T*>(next_ - bytes);
  }

 private:
  char* next_;
  Index left_;
};

}  // namespace
}  // namespace hotshoe
