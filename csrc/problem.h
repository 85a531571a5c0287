// The plain data that the bindings, the schedule and every instruction set share.
//
// Note [Rows]. The query heads that read one KV head are computed together. A sequence's rows
// for one KV head are its (query, head of the group) pairs: row = query * group + head.
//
// Note [Same bits]. A sequence's result must not depend on the thread count or on its
// neighbours. So whatever changes the order of a sum (the path, tiles, key blocks, key splits,
// backward chunks) follows from the sequence's own shape alone. Only the grouping of finished
// tiles and of heads into tasks may look at the threads.
//
// Note [Steps]. Keys are visited in steps of at most kKeyBlock, on a grid that all tasks share.
// Under a block mask no step crosses the edge of a block, so a tile sees all of a step or none of
// it, unless the blocks are tiny or the tile spans several. The query heads of one KV head share
// their map: the caller makes a problem of each otherwise.
//
// Note [Linkage]. Files are compiled with different instruction sets, and the linker keeps any
// one copy of an inline function. So shared structs have no methods, helpers are static, and
// csrc/kernel/ lives in an unnamed namespace and calls no template of the standard library.
#pragma once

#include <cstdint>

namespace hotshoe {

using Index = std::int64_t;

constexpr int kMaxHeadDim = 1024;
constexpr Index kMaxLength = INT32_MAX;
constexpr Index kUnlimited = Index{1} << 40;  // a window's side
constexpr int kKeyBlock = 96;                 // a tile's scores fill half of a 48 KB L1
constexpr int kSmallestStep = 32;             // smaller blocks share a step
constexpr Index kScratchBytes = 8 << 20;      // per thread; only touched pages cost memory

enum class Dtype { kBFloat16, kFloat16, kFloat32, kFloat64, kBool };

// Strides are in bytes. The elements of one head are adjacent. A cache's batch is its pages.
struct View {
  char* data;
  Index batch, token, head;
};

// Strides are in bytes, and zero where the mask broadcasts.
struct Mask {
  char* data;
  Dtype dtype;
  Index batch, head, query, key;
};

// An absent tensor has null data.
struct Problem {
  Dtype dtype;
  int kv_heads, group, head_dim, value_dim;
  View q, k, v, out, lse;
  Mask mask, key_mask;
  Mask blocks;  // bool, with an element for each block of these sizes
  Index query_block, key_block;
  bool may_round;  // to 8 bits, in the forward pass: see kernel/bytes.h
  const float* sinks;
  const float* alibi_slopes;  // [sequence][head]
  Index alibi_step;           // from one sequence's slopes to the next one's, or 0
  float scale, softcap;
  double dropout_p;
  std::uint64_t seed;
  Index left, right;  // the window, with causality folded in

  // For the backward pass. `delta` arrives as -d_lse and gains sum(out * d_out).
  // It, `dk`, `dv` and `d_mask` are float32, and the last three arrive zeroed.
  View d_out, delta, dq, dk, dv;
  Mask d_mask;
  bool has_all_keys;  // if not, `out` and `lse` also cover keys of other calls, as in a ring
};

struct Sequence {
  Index batch, first_query, first_key;  // where it lies in the tensors
  Index queries, keys;
  Index number;  // among the call's sequences

  // In a paged cache, these say where its keys lie.
  const Index* pages = nullptr;
  std::uint32_t page_size = 0;

  float* rounded = nullptr;  // K and V in 8 bits, as [kv head][step], or null to be exact
};

struct Range {
  Index begin, end;
};

struct Task {
  Sequence sequence;
  Range kv_heads, rows, keys;

  // Forward with split keys: this split's [kv head][row][sum of values, max, sum of weights].
  // The max is a stored score: see kernel/scoring.h.
  float* partial;

  // Backward: how far through the keys this task is, and the ones that add to its part of dk and
  // dv, and of d_mask, before it.
  Index progress = 0;
  const Task* predecessor = nullptr;
  const Task* mask_predecessor = nullptr;
};

// The splits of one sequence and KV head, whose partial results lie `stride` floats apart.
struct Merge {
  Sequence sequence;
  Index kv_head, splits, stride;
  const float* partial;
};

// What an instruction set provides.
struct Kernels {
  int tile_rows;
  bool pairs_bfloat16;
  bool (*suits_decode)(const Problem&, const Sequence&);
  void (*forward)(const Problem&, const Task&, void* scratch);
  void (*decode)(const Problem&, const Task&, void* scratch);
  void (*merge)(const Problem&, const Merge&, void* scratch);
  void (*round_steps)(const Problem&, const Task&, void* scratch);  // null without 8-bit products
  void (*backward)(const Problem&, Task&, void* scratch);
  double (*multiply_add)(Dtype, Index rounds);  // returns the operations done
  float (*read)(const char* data, Index bytes);
};

// Returns once `task` has passed `key`.
void wait_for(const Task& task, Index key);

static constexpr Index lesser(Index a, Index b) { return a < b ? a : b; }
static constexpr Index greater(Index a, Index b) { return a > b ? a : b; }
static constexpr Index clamped(Index x, Index low, Index high) {
  return lesser(greater(x, low), high);
}
static constexpr Index divide_up(Index x, Index step) { return (x + step - 1) / step; }
static constexpr Index round_up(Index x, Index step) { return divide_up(x, step) * step; }
static constexpr Index round_down(Index x, Index step) { return x / step * step; }
static constexpr Index size_of(Range range) { return range.end - range.begin; }

// The key that a query is aligned with: the last query meets the last key.
static constexpr Index diagonal(const Sequence& sequence, Index query) {
  return query + sequence.keys - sequence.queries;
}

// The keys that the window leaves to at least one of these rows.
static constexpr Range keys_in_reach(const Problem& problem, const Sequence& sequence, Range rows) {
  const Index first = diagonal(sequence, rows.begin / problem.group) - problem.left;
  const Index last = diagonal(sequence, (rows.end - 1) / problem.group) + problem.right;
  return {clamped(first, 0, sequence.keys), clamped(last + 1, 0, sequence.keys)};
}

// See Note [Steps]. The grid starts anew after each period.
static constexpr Index step_period(const Problem& problem) {
  return problem.blocks.data && problem.key_block >= kSmallestStep ? problem.key_block : kKeyBlock;
}

static constexpr Index longest_step(const Problem& problem) {
  const Index period = step_period(problem);
  return round_up(divide_up(period, divide_up(period, kKeyBlock)), 4);
}

static constexpr Range step_at(const Problem& problem, Index key) {
  if (!problem.blocks.data) return {round_down(key, kKeyBlock), round_up(key + 1, kKeyBlock)};
  const Index origin = round_down(key, step_period(problem)), size = longest_step(problem);
  const Index begin = origin + round_down(key - origin, size);
  return {begin, lesser(begin + size, origin + step_period(problem))};
}

static constexpr Index step_number(const Problem& problem, Index key) {
  const Index period = step_period(problem), size = longest_step(problem);
  return key / period * divide_up(period, size) + key % period / size;
}

// The size of a step in 8 bits, which kernel/bytes.h lays out.
static constexpr Index rounded_key_words(const Problem& problem) {
  return round_up(problem.head_dim, 16) / 4;
}

static constexpr Index rounded_value_words(const Problem& problem) {
  return round_up(problem.value_dim, 16) | 16;
}

static constexpr Index rounded_step_floats(const Problem& problem) {
  const Index slots = round_up(longest_step(problem), 16);
  return 48 + slots * (4 + rounded_key_words(problem)) + round_up(problem.head_dim, 16) +
         (1 + slots / 4) * rounded_value_words(problem);
}

static constexpr Index partial_size(const Problem& problem) { return problem.value_dim + 2; }

}  // namespace hotshoe
