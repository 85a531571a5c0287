// Rounds q, k and v to 8 bits.
//
// Note [Bytes]. K and V are rounded once, a step of keys at a time, and from that step's visible
// keys alone. A tile uses a step's bytes only if each of its rows sees each of those keys. Any
// other step is computed exactly, as is one with a NaN or an extreme value, and any visit whose
// rounding would be coarse. So no key changes
// the rounding of a row that it is hidden from.
//
//   k = centre + scale[key] * bytes        The product with the centre is exact.
//   q = scale[row] * (bytes - kZeroOfQ)    Both are rotated first, which spreads their outliers.
//   v = scale[element] * size[key] * bytes
//
// A key's size joins its weight, which is rounded against the row's largest in the step. So an
// attention sink, with its large weight and small value, leaves the other keys their precision.
#pragma once

#include "keys.h"
#include "maths.h"
#include "prefetch.h"

namespace hotshoe {
namespace {

constexpr int kZeroOfQ = (Isa::kLargestByte + 1) / 2;
constexpr int kRotated = 2 * kLanes;  // elements that are mixed with each other
constexpr float kLargestRounded = 1e12f, kSmallestRounded = 1e-25f;

// One step of one KV head. Its size is `rounded_step_floats`.
struct RoundedStep {
  RoundedStep(const Problem& problem, const Sequence& sequence, Index kv_head, Index start)
      : k_words(int(divide_up(problem.head_dim, 4))),
        k_stride(int(rounded_key_words(problem))),
        v_stride(int(rounded_value_words(problem))) {
    const Index slots = round_up(longest_step(problem), 16);
    const Index steps = step_number(problem, sequence.keys - 1) + 1;
    float* next = sequence.rounded +
                  (kv_head * steps + step_number(problem, start)) * rounded_step_floats(problem);
    const auto take = [&](Index floats) { return (next += floats) - floats; };
    flags = take(16);
    k_scales = take(slots), k_offsets = take(slots);
    log_sizes = take(slots), inverse_sizes = take(slots), quarters = take(32);
    centre = take(round_up(problem.head_dim, 16));
    v_scales = take(v_stride);
    k = take(slots * k_stride), v = take(slots / 4 * v_stride);
  }

  float& is_usable() const { return flags[0]; }
  float& has_centre() const { return flags[1]; }
  float& coarsest() const { return flags[2]; }  // the largest of `k_scales`

  const int k_words, k_stride, v_stride;
  float* flags;
  float *k_scales, *k_offsets;       // [slot]: a dot of bytes times one, plus the other
  float *log_sizes, *inverse_sizes;  // [slot]
  float* quarters;                   // [word of slots]: four times each inverse size, as bytes
  float* centre;                     // [word], as the exact product reads a key
  float* v_scales;                   // [element]
  float* k;                          // [slot][word]
  float* v;                          // [word of slots][element]
};

HOTSHOE_INLINE Floats magnitude(Floats x) { return Floats(Bits(x) & 0x7FFFFFFF); }

// Magnitudes are in the order of their bits, in which a NaN is the largest.
HOTSHOE_INLINE Floats larger(Floats a, Floats b) {
  return Floats(Ints(a) > Ints(b) ? Ints(a) : Ints(b));
}

// A Hadamard transform, which multiplies every dot product by kRotated.
template <int Run = 0>
HOTSHOE_INLINE void rotate(Floats& x, Floats& y) {
  Floats a = x, b = y;
  if constexpr (Run > 0) {
    a = runs<Run, false>(x, y, EveryLane{}), b = runs<Run, true>(x, y, EveryLane{});
  }
  x = a + b, y = a - b;
  if constexpr (2 * Run < kLanes) rotate<Run ? 2 * Run : 1>(x, y);
}

// Leaves the rotated row in `to`, and returns the largest magnitudes of its lanes.
template <class Load>
HOTSHOE_INLINE Floats rotate_row(float* to, int size, Load load_from) {
  Floats largest{};
  int n = 0;
  for (; n + kRotated <= size; n += kRotated) {
    Floats x = load_from(n, kLanes), y = load_from(n + kLanes, kLanes);
    rotate(x, y);
    at(to + n) = x, at(to + n + kLanes) = y;
    largest = larger(largest, larger(magnitude(x), magnitude(y)));
  }
  for (; n < size; n += kLanes) {
    at(to + n) = load_from(n, size - n) * __builtin_sqrtf(kRotated);
    largest = larger(largest, magnitude(at(to + n)));
  }
  return largest;
}

// Rounds up to kLanes rows, each to +-`levels` by a scale of its own.
struct RoundedRows {
  // `load_from(row, element, count)` gives the values. `spare` holds kLanes rows of floats.
  template <class Load>
  HOTSHOE_INLINE RoundedRows(float* to, int stride, int rows, int size, int levels, int zero,
                             float* spare, Load load_from) {
    const Index padded = round_up(size, kLanes);
    Floats square[kLanes] = {};
    for (int row = 0; row < rows; ++row) {
      square[row] = rotate_row(spare + row * padded, size, [&](int n, int count) HOTSHOE_INLINED {
        return load_from(row, n, count);
      });
    }
    const Floats largest = combine_each(square, [](Floats a, Floats b) { return larger(a, b); });
    is_usable = !Isa::any(~(largest < kLargestRounded));
    const Floats inverses = largest > kSmallestRounded ? float(levels) / largest : Floats{};
    scales = largest / float(levels);
    for (int row = 0; row < rows; ++row) {
      std::uint8_t* bytes = reinterpret_cast<std::uint8_t*>(to + row * stride);
      Ints sum{};
      for (int n = 0; n < size; n += kLanes) {
        const Ints whole = Isa::to_integers(at(spare + row * padded + n) * inverses[row]);
        store_bytes(bytes + n, Isa::to_bytes(whole + zero), kLanes);
        sum = Ints(Bits(sum) + Bits(whole));
      }
      square[row] = __builtin_convertvector(sum, Floats);
    }
    sums = sum_each(square);
  }

  Floats scales, sums;  // with a row in each lane
  bool is_usable;
};

template <class T>
class StepRounder {
  static constexpr float kLargestOutlier = 8;    // times the mean of the keys' largest values
  static constexpr float kShareToCentre = 0.1f;  // of the keys' energy

 public:
  StepRounder(const Problem& problem, const Task& task, Arena arena)
      : problem_(problem),
        task_(task),
        stride_(stride_for(
            int(divide_up(greater(problem.head_dim, problem.value_dim) * sizeof(T), 4)))),
        copies_(arena.take(kKeyBlock * stride_)),
        mean_(arena.take(round_up(greater(problem.head_dim, problem.value_dim), kLanes))),
        spare_(arena.take(kLanes * round_up(problem.head_dim, kLanes))) {}

  void run() {
    for (const Range keys : Steps{problem_, task_.keys}) {
      const RoundedStep step(problem_, task_.sequence, task_.kv_heads.begin, keys.begin);
      block_.select(problem_, task_.sequence, {keys.begin, lesser(keys.end, task_.sequence.keys)});
      step.is_usable() = block_.count() > 0 && round_keys(step) && round_values(step);
    }
  }

 private:
  // The step's rows are read several times, and where they lie they would share a few cache sets.
  // Meanwhile the rows of `later`, from `first_later` on, are fetched.
  void copy_rows(const View& view, int size, const View& later, Index first_later, int later_size) {
    const Index head = task_.kv_heads.begin, count = block_.count();
    RowFetcher fetcher;
    fetcher.aim(later, task_.sequence, head,
                {first_later, lesser(first_later + count, task_.keys.end)}, later_size * sizeof(T),
                int(count));
    for (int slot = 0; slot < count; ++slot) {
      fetcher.step();
      const char* from = key_row<char>(view, task_.sequence, head, block_.key(slot));
      const int bytes = size * int(sizeof(T));
      for (int n = 0; n < bytes; n += sizeof(Floats)) {
        at(copies_ + slot * stride_ + n / 4) = load_bytes<Floats>(from + n, bytes - n);
      }
    }
  }

  // Copies end with zeros, up to a whole vector.
  HOTSHOE_INLINE Floats copied(int slot, int element) const {
    return load(reinterpret_cast<const T*>(copies_ + slot * stride_) + element);
  }

  bool round_keys(const RoundedStep& step) {
    const int size = problem_.head_dim;
    copy_rows(problem_.k, size, problem_.v, block_.key(0), problem_.value_dim);
    step.has_centre() = find_centre(step.centre);
    const float* const mean = mean_;
    Floats coarsest{};
    for (int first = 0; first < block_.count(); first += kLanes) {
      const RoundedRows rounded(step.k + first * step.k_stride, step.k_stride,
                                int(lesser(kLanes, block_.count() - first)), size, 127, 0, spare_,
                                [&](int row, int n, int) HOTSHOE_INLINED {
                                  return copied(first + row, n) - at(mean + n);
                                });
      if (!rounded.is_usable) return false;
      at(step.k_scales + first) = rounded.scales;
      at(step.k_offsets + first) = rounded.scales * rounded.sums * float(-kZeroOfQ);
      coarsest = larger(coarsest, rounded.scales);
    }
    step.coarsest() = lane_max(coarsest)[0];
    return true;
  }

  // Leaves the keys' mean in `mean_` and as words, or zeros if it is too small to matter.
  bool find_centre(float* words) {
    const int size = problem_.head_dim, count = block_.count();
    Floats energy{}, of_mean{};
    for (int n = 0; n < size; n += kLanes) {
      Floats sum{}, squares{};
      for (int slot = 0; slot < count; ++slot) {
        const Floats x = copied(slot, n);
        sum += x, squares += x * x;
      }
      Floats mean = sum / float(count);
      if constexpr (kPaired<T>) {
        store(reinterpret_cast<T*>(words) + n, mean);
        mean = load(reinterpret_cast<T*>(words) + n);
      } else {
        at(words + n) = mean;
      }
      at(mean_ + n) = mean, energy += squares, of_mean += mean * mean;
    }
    const float total = lane_sum(energy)[0];
    if (total < kLargestRounded * kLargestRounded &&
        lane_sum(of_mean)[0] * count > kShareToCentre * total) {
      return true;
    }
    std::memset(mean_, 0, sizeof(float) * round_up(size, kLanes));
    return false;
  }

  bool round_values(const RoundedStep& step) {
    const int size = problem_.value_dim, count = block_.count();
    copy_rows(problem_.v, size, problem_.k, block_.key(count - 1) + 1, problem_.head_dim);
    float* const inverses = mean_;
    for (int n = 0; n < size; n += kLanes) {
      Floats largest{};
      for (int slot = 0; slot < count; ++slot) {
        largest = larger(largest, magnitude(copied(slot, n)));
      }
      const Ints is_tiny = (largest > 0) & (largest <= kSmallestRounded);
      if (Isa::any(~(largest < kLargestRounded) | is_tiny)) return false;
      at(inverses + n) = largest > kSmallestRounded ? 1.0f / largest : Floats{};
      at(step.v_scales + n) = largest / 127.0f;
    }
    if (!find_sizes(step, inverses)) return false;
    for (int slot = 0; slot < count; slot += 4) {
      Floats factors[4];
      for (int n = 0; n < 4; ++n) {
        factors[n] = splat(slot + n < count ? 127 * step.inverse_sizes[slot + n] : 0);
      }
      for (int n = 0; n < size; n += kLanes) {
        const auto raised = [&](int row) HOTSHOE_INLINED {
          return copied(int(lesser(slot + row, count - 1)), n) * at(inverses + n) * factors[row] +
                 128.0f;
        };
        const Floats words = Isa::pack_bytes(raised(0), raised(1), raised(2), raised(3));
        at(step.v + slot / 4 * step.v_stride + n) = Floats(Bits(words) ^ 0x80808080);
      }
    }
    return true;
  }

  // Each is the least 4 / n that covers the key's values, for an n that fits a byte.
  // Returns false if one key's values are so large that the others would be lost.
  bool find_sizes(const RoundedStep& step, const float* inverses) const {
    const int size = problem_.value_dim, count = block_.count();
    const auto larger_of = [](Floats a, Floats b) HOTSHOE_INLINED { return larger(a, b); };
    Floats highest{}, total{};
    for (int first = 0; first < count; first += kLanes) {
      Floats shares[kLanes] = {}, peaks[kLanes] = {};
      for (int row = 0; row < lesser(kLanes, count - first); ++row) {
        Floats share{}, peak{};
        for (int n = 0; n < size; n += kLanes) {
          const Floats value = magnitude(copied(first + row, n));
          share = larger(share, value * at(inverses + n)), peak = larger(peak, value);
        }
        shares[row] = share, peaks[row] = peak;
      }
      const Floats peak = combine_each(peaks, larger_of);
      highest = larger(highest, peak), total += peak;
      const Floats share = larger(combine_each(shares, larger_of), splat(4 / 127.0f));
      const Ints quarters = __builtin_convertvector(4.001f / share, Ints);
      store_bytes(reinterpret_cast<char*>(step.quarters) + first, Isa::to_bytes(quarters), kLanes);
      at(step.inverse_sizes + first) = __builtin_convertvector(quarters, Floats) * 0.25f;
      for (int n = 0; n < kLanes; ++n) step.log_sizes[first + n] = log_size(quarters[n]);
    }
    return lane_max(highest)[0] * count <= kLargestOutlier * lane_sum(total)[0];
  }

  static float log_size(int quarters) {
    static const struct Table {
      Table() {
        for (int n = 1; n < 128; ++n) logs[n] = 2 - __builtin_log2f(float(n));
      }
      float logs[128] = {};
    } table;
    return table.logs[quarters];
  }

  const Problem& problem_;
  const Task& task_;
  const int stride_;
  float* const copies_;  // [slot][element of T]
  float* const mean_;
  float* const spare_;
  KeyBlock block_;
};

}  // namespace
}  // namespace hotshoe
