// The keys that are in hand, and the caller's mask over them.
#pragma once

#include "operands.h"

namespace hotshoe {
namespace {

constexpr int kStrands = 4;

// The whole steps that hold these keys, for a loop. See Note [Steps].
struct Steps {
  struct Place {
    Range operator*() const { return step; }
    void operator++() { step = step_at(problem, step.end); }
    bool operator!=(Index end) const { return step.begin < end; }

    const Problem& problem;
    Range step;
  };

  Place begin() const { return {problem, step_at(problem, keys.begin)}; }
  Index end() const { return keys.end; }

  const Problem& problem;
  Range keys;
};

// At most kKeyBlock keys, less those that `key_mask` hides. Hidden keys are never read,
// so they cost nothing and may hold NaN. The others are numbered from 0 as "slots".
class KeyBlock {
 public:
  void select(const Problem& problem, const Sequence& sequence, Range keys) {
    start_ = keys.begin;
    count_ = int(size_of(keys));
    for (int n = 0; n < count_; n += kLanes) offsets(n) = lane_numbers() + n;
    drop_hidden(problem.key_mask, sequence);
  }

  // The keys at `places` in an order that takes turns among equal strands of `keys`, and ends with
  // those left over. See Note [Strands]. Such a block serves neither `slot_from` nor `biases`.
  void select_from_strands(const Problem& problem, const Sequence& sequence, Range keys,
                           Range places) {
    start_ = keys.begin;
    count_ = int(size_of(places));
    const std::uint32_t length = std::uint32_t(size_of(keys) / kStrands);
    for (int n = 0; n < count_; n += kLanes) {
      const Bits place = Bits(lane_numbers()) + std::uint32_t(places.begin + n);
      const Bits in_strand = place % kStrands * length + place / kStrands;
      offsets(n) = Ints(place < kStrands * length ? in_strand : place);
    }
    drop_hidden(problem.key_mask, sequence);
  }

  // Which of the vector of slots from `slot` on hold one of these keys.
  HOTSHOE_INLINE Ints holds(int slot, Range keys) const {
    const Ints found = *reinterpret_cast<const Ints*>(offsets_ + slot);
    return (found >= int(clamped(keys.begin - start_, 0, kMaxLength))) &
           (found < int(clamped(keys.end - start_, 0, kMaxLength)));
  }

  // The vector of keys from `slot` on.
  HOTSHOE_INLINE Bits keys(int slot) const {
    return Bits(*reinterpret_cast<const Ints*>(offsets_ + slot)) + std::uint32_t(start_);
  }

  // Whether the keys of these slots are neighbours.
  bool is_unbroken(int slot, int count) const {
    return offsets_[slot + count - 1] - offsets_[slot] == count - 1;
  }

  int count() const { return count_; }
  Index key(int slot) const { return start_ + offsets_[slot]; }

  // The first slot whose key is at least `key`, or the count.
  int slot_from(Index key) const {
    int slot = int(clamped(key - start_, 0, count_));
    while (slot > 0 && start_ + offsets_[slot - 1] >= key) --slot;
    return slot;
  }

  // What the mask adds to each row's scores, for `count` slots from `slot` on. It is -inf where
  // a key is hidden, and in the lanes past `count`.
  template <int Rows>
  HOTSHOE_INLINE void biases(const Mask& mask, const char* const (&rows)[Rows], int slot, int count,
                             Floats (&to)[Rows]) const {
    count = int(lesser(count, kLanes));
    const auto fill = [&](auto read) {
      HOTSHOE_UNROLL
      for (int n = 0; n < Rows; ++n) {
        to[n] = lane_numbers() < count ? read(rows[n]) : splat(-kInfinity);
      }
    };
    const Index offset = key(slot) * mask.key;
    const auto fill_floats = [&](auto element) {
      using Element = decltype(element);
      fill([&](const char* row) {
        return load(reinterpret_cast<const Element*>(row + offset), count);
      });
    };
    const bool is_run = is_unbroken(slot, count);
    const auto is_run_of = [&](Dtype dtype, int bytes) {
      return is_run && mask.dtype == dtype && mask.key == bytes;
    };
    if (is_run_of(Dtype::kBool, 1)) {
      fill([&](const char* row) {
        const Bits visible = Isa::extend(load_bytes<Bytes>(row + offset, count));
        return visible != 0 ? Floats{} : splat(-kInfinity);
      });
    } else if (is_run_of(Dtype::kFloat32, 4)) {
      fill_floats(float{});
    } else if (is_run_of(Dtype::kBFloat16, 2)) {
      fill_floats(BFloat16{});
    } else if (is_run_of(Dtype::kFloat16, 2)) {
      fill_floats(Float16{});
    } else {
      fill([&](const char* row) { return gather_bias(mask, row, slot, count); });
    }
  }

 private:
  Ints& offsets(int slot) { return *reinterpret_cast<Ints*>(offsets_ + slot); }

  void drop_hidden(const Mask& key_mask, const Sequence& sequence) {
    if (!key_mask.data) return;
    const char* visible = key_mask.data + sequence.batch * key_mask.batch;
    int kept = 0;
    for (int slot = 0; slot < count_; ++slot) {
      offsets_[kept] = offsets_[slot];
      kept += visible[key(slot) * key_mask.key] != 0;
    }
    count_ = kept;
  }

  template <class Stored, class Gathered, class Convert>
  Floats gather(const Mask& mask, const char* row, int slot, int count, Convert convert) const {
    Gathered values[kLanes] = {};
    for (int n = 0; n < count; ++n) {
      Stored stored;
      std::memcpy(&stored, row + key(slot + n) * mask.key, sizeof stored);
      values[n] = convert(stored);
    }
    return load(values);
  }

  __attribute__((noinline)) Floats gather_bias(const Mask& mask, const char* row, int slot,
                                               int count) const {
    const auto same = [](auto value) { return value; };
    switch (mask.dtype) {
      case Dtype::kBFloat16:
        return gather<BFloat16, BFloat16>(mask, row, slot, count, same);
      case Dtype::kFloat16:
        return gather<Float16, Float16>(mask, row, slot, count, same);
      case Dtype::kFloat32:
        return gather<float, float>(mask, row, slot, count, same);
      case Dtype::kFloat64:
        return gather<double, float>(mask, row, slot, count, [](double x) { return float(x); });
      default:
        return gather<char, float>(mask, row, slot, count,
                                   [](char visible) { return visible ? 0 : -kInfinity; });
    }
  }

  Index start_;
  int count_;
  alignas(64) std::int32_t offsets_[kKeyBlock];
};

HOTSHOE_INLINE char* mask_row(const Mask& mask, const Sequence& sequence, Row row) {
  return mask.data + sequence.batch * mask.batch + row.head * mask.head + row.query * mask.query;
}

}  // namespace
}  // namespace hotshoe
