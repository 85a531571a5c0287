#include "schedule.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "threads.h"

namespace hotshoe {
namespace {

constexpr double kWorkPerThread = 1 << 20;   // multiply-adds that repay waking a thread
constexpr int kTasksPerThread = 4;           // enough to even out their ends
constexpr Index kResidentBytes = 400 << 10;  // a task's rows stay in L2 while the keys pass by
constexpr Index kNarrowResidentBytes = 1600 << 10;  // narrow tiles are slow enough for L3 to feed
constexpr Index kSparseResidentBytes = 3 << 20;  // few tiles see a step, and more should share it
constexpr double kWorkOfShortHeads = 1 << 26;    // about a millisecond
constexpr double kMostWorkPerTask = 1e10;        // Ctrl-C is answered between tasks

constexpr Index kMostSparseRows = 2048;
constexpr Index kMostRowsToSplit = 128;  // more rows than this make enough tasks by themselves
constexpr Index kShortestSplit = 8 * kKeyBlock;
constexpr Index kMostSplits = 64;

constexpr Index kFewestRowsToRound = 128, kFewestKeysToRound = 64;
constexpr Index kFewestValuesToRound = 8;  // with fewer, keys differ too much in their size
constexpr Index kKeysPerRounding = 1024;

Range all_rows(const Problem& problem, const Sequence& sequence) {
  return {0, sequence.queries * problem.group};
}

// In multiply-adds. Reading a key costs about as much as four rows, and a row as much as 16 keys.
double work(const Problem& problem, Index heads, Index rows, Index keys) {
  const Index keys_per_row = lesser(keys, problem.left + problem.right + 1);
  return double(heads) * (problem.head_dim + problem.value_dim) *
         (double(rows) * (keys_per_row + 16) + 4.0 * keys);
}

// The share of the task's blocks that are visible.
double density(const Problem& problem, const Task& task) {
  const Mask& map = problem.blocks;
  if (!map.data || size_of(task.keys) <= 0) return 1;
  const Index rows_in_block = problem.query_block * problem.group;
  const Range rows{task.rows.begin / rows_in_block, divide_up(task.rows.end, rows_in_block)};
  const Range columns{task.keys.begin / problem.key_block,
                      divide_up(task.keys.end, problem.key_block)};
  const Index heads = map.head ? size_of(task.kv_heads) : 1;
  Index visible = 0;
  for (Index head = task.kv_heads.begin; head < task.kv_heads.begin + heads; ++head) {
    const char* own = map.data + task.sequence.batch * map.batch + head * map.head;
    for (Index row = rows.begin; row < rows.end; ++row) {
      for (Index column = columns.begin; column < columns.end; ++column) {
        visible += own[row * map.query + column * map.key] != 0;
      }
    }
  }
  return double(visible) / heads / size_of(rows) / size_of(columns);
}

double work(const Problem& problem, const Task& task) {
  const Index keys = Index(size_of(task.keys) * density(problem, task));
  return work(problem, size_of(task.kv_heads), size_of(task.rows), keys);
}

double total_work(const Problem& problem, const std::vector<Sequence>& sequences) {
  double total = 0;
  for (const Sequence& sequence : sequences) {
    const Range rows = all_rows(problem, sequence);
    if (rows.end == 0) continue;
    const Range keys = keys_in_reach(problem, sequence, rows);
    total += work(problem, {sequence, {0, problem.kv_heads}, rows, keys, nullptr});
  }
  return total;
}

int threads_for(double total, int available) {
  return int(std::clamp<double>(total / kWorkPerThread, 1, available));
}

Index operand_bytes(const Problem& problem, const Kernels& kernels) {
  return problem.dtype == Dtype::kBFloat16 && kernels.pairs_bfloat16 ? 2 : 4;
}

Index resident_bytes(const Problem& problem, const Kernels& kernels) {
  if (problem.blocks.data) return kSparseResidentBytes;
  return kernels.tile_rows <= 16 ? kNarrowResidentBytes : kResidentBytes;
}

// The step that cuts `count` into equal parts of at most `limit`.
Index even_step(Index count, Index limit) {
  return divide_up(count, divide_up(count, greater(limit, 1)));
}

Index keys_per_split(const Problem& problem, Range rows, Range keys) {
  if (rows.end > kMostRowsToSplit || problem.blocks.data) return kUnlimited;
  const Index splits = clamped(size_of(keys) / kShortestSplit, 1, kMostSplits);
  return round_up(greater(divide_up(size_of(keys), splits), 1), kKeyBlock);
}

class ForwardPlanner {
 public:
  ForwardPlanner(const Problem& problem, const Kernels& kernels, double work_per_task,
                 Schedule& schedule)
      : problem_(problem), kernels_(kernels), work_per_task_(work_per_task), schedule_(schedule) {}

  void add(Sequence sequence) {
    const Range rows = all_rows(problem_, sequence);
    if (rows.end == 0) return;
    const Range keys = keys_in_reach(problem_, sequence, rows);
    if (problem_.may_round &&
        repays_rounding(kernels_, rows.end, sequence.keys, problem_.value_dim, problem_.scale)) {
      add_roundings(sequence, keys);
    }
    const Index origin = round_down(keys.begin, kKeyBlock);
    const Index span = keys_per_split(problem_, rows, {origin, keys.end});
    const Index splits = divide_up(keys.end - origin, span);
    if (splits <= 1) return add_tasks(sequence, keys, nullptr);

    const Index per_head = rows.end * partial_size(problem_);
    const Index stride = problem_.kv_heads * per_head;
    float* partial = allocate(splits * stride);
    for (Index split = 0; split < splits; ++split) {
      const Index begin = origin + split * span;
      const Range part{greater(begin, keys.begin), lesser(begin + span, keys.end)};
      add_tasks(sequence, part, partial + split * stride);
    }
    for (Index head = 0; head < problem_.kv_heads; ++head) {
      schedule_.merges.push_back({sequence, head, splits, stride, partial + head * per_head});
    }
  }

 private:
  // It starts on a cache line.
  float* allocate(Index floats) {
    std::unique_ptr<float[]> owner(new float[floats + 16]);
    float* start = schedule_.memory.emplace_back(std::move(owner)).get();
    return start + -reinterpret_cast<std::uintptr_t>(start) % 64 / sizeof(float);
  }

  void add_roundings(Sequence& sequence, Range keys) {
    const Index steps = step_number(problem_, sequence.keys - 1) + 1;
    const Index floats = problem_.kv_heads * steps * rounded_step_floats(problem_);
    sequence.rounded = allocate(floats);
    prefer_huge_pages(reinterpret_cast<char*>(sequence.rounded), floats * sizeof(float));
    for (Index begin = keys.begin, end; begin < keys.end; begin = end) {
      end = lesser(step_at(problem_, begin + kKeysPerRounding).begin, keys.end);
      for (Index head = 0; head < problem_.kv_heads; ++head) {
        schedule_.roundings.push_back({sequence, {head, head + 1}, {}, {begin, end}, nullptr});
      }
    }
  }

  void add_tasks(const Sequence& sequence, Range keys, float* partial) {
    const Index rows = all_rows(problem_, sequence).end;
    Index head_step = 1, row_step = rows;
    if (kernels_.suits_decode(problem_, sequence)) {
      // One task reads several heads together where they share pages, or are too short to stream.
      if (problem_.k.head < problem_.k.token || size_of(keys) <= kKeyBlock) {
        head_step = even_step(problem_.kv_heads, how_many(rows, size_of(keys), kResidentBytes));
      }
    } else {
      const Index tile = kernels_.tile_rows, bytes = resident_bytes(problem_, kernels_);
      const Index most = problem_.blocks.data ? kMostSparseRows / tile : rows;
      const Index tiles = lesser(how_many(tile, size_of(keys), bytes), most);
      row_step = tile * even_step(divide_up(rows, tile), tiles);
      if (row_step >= rows) {
        // A short head is mostly a cold start, unless the one before it has fetched that.
        const double budget = std::min(work_per_task_, kWorkOfShortHeads);
        head_step =
            even_step(problem_.kv_heads, Index(budget / work(problem_, 1, rows, size_of(keys))));
      }
    }
    for (Index head = 0; head < problem_.kv_heads; head += head_step) {
      for (Index row = 0; row < rows; row += row_step) {
        const Range own_heads{head, lesser(head + head_step, problem_.kv_heads)};
        const Range own_rows{row, lesser(row + row_step, rows)};
        const Range reach = keys_in_reach(problem_, sequence, own_rows);
        const Range own_keys{clamped(reach.begin, keys.begin, keys.end),
                             clamped(reach.end, keys.begin, keys.end)};
        schedule_.tasks.push_back({sequence, own_heads, own_rows, own_keys, partial});
      }
    }
  }

  // How many units of this size one task takes.
  Index how_many(Index rows, Index keys, Index bytes) const {
    const Index row_bytes = round_up(problem_.head_dim, 32) * operand_bytes(problem_, kernels_) +
                            round_up(problem_.value_dim, 16) * 4;
    const Index resident = greater(bytes / (rows * row_bytes), 2);
    return Index(std::min<double>(resident, work_per_task_ / work(problem_, 1, rows, keys)));
  }

  const Problem& problem_;
  const Kernels& kernels_;
  const double work_per_task_;
  Schedule& schedule_;
};

Index backward_chunk(const Problem& problem, const Kernels& kernels, Index rows) {
  // q and d_out are held both ways round, beside the running dq.
  const Index row_bytes =
      2 * (problem.head_dim + problem.value_dim) * operand_bytes(problem, kernels) +
      4 * problem.head_dim;
  // Each chunk makes a pass over dk and dv, so larger ones are faster, but leave fewer tasks.
  const Index most = clamped(rows / 4, 256, problem.blocks.data ? kMostSparseRows : 512);
  const Index limit = clamped(resident_bytes(problem, kernels) / row_bytes, 128, most);
  const Index tile = kernels.tile_rows;
  return tile * even_step(divide_up(rows, tile), limit / tile);
}

// Tasks share a part of d_mask along every axis on which the mask broadcasts. See Note [Turns].
void order_mask_gradient(const Problem& problem, std::vector<Task>& tasks) {
  const Mask& mask = problem.d_mask;
  // Two chunks can each hold some of one query's heads.
  const bool chunks_share = mask.query == 0 || (mask.head == 0 && problem.group > 1);
  std::map<std::array<Index, 3>, const Task*> latest;
  for (Task& task : tasks) {
    const Task*& before =
        latest[{mask.batch == 0 ? 0 : task.sequence.batch, mask.head == 0 ? 0 : task.kv_heads.begin,
                chunks_share ? 0 : task.rows.begin}];
    task.mask_predecessor = before, before = &task;
    // Each walks all the keys, so none passes a block before all of the earlier ones have.
    task.keys = {0, task.sequence.keys}, task.progress = 0;
  }
}

void put_longest_first(const Problem& problem, std::vector<Task>& tasks) {
  std::vector<std::pair<double, size_t>> order;
  for (const Task& task : tasks) order.emplace_back(-work(problem, task), order.size());
  std::sort(order.begin(), order.end());
  std::vector<Task> sorted;
  sorted.reserve(tasks.size());
  for (const auto& entry : order) sorted.push_back(tasks[entry.second]);
  tasks.swap(sorted);
}

}  // namespace

bool repays_rounding(const Kernels& kernels, Index rows, Index keys, Index value_dim,
                     double scale) {
  const bool could_overflow = !(std::abs(scale) < 1e6);
  return kernels.round_steps && rows >= kFewestRowsToRound && keys >= kFewestKeysToRound &&
         value_dim >= kFewestValuesToRound && !could_overflow;
}

Schedule schedule_forward(const Problem& problem, const std::vector<Sequence>& sequences,
                          const Kernels& kernels, int threads) {
  const double total = total_work(problem, sequences);
  Schedule schedule{threads_for(total, threads), {}, {}, {}, {}};
  const int wanted_tasks = schedule.threads == 1 ? 1 : schedule.threads * kTasksPerThread;
  ForwardPlanner planner(problem, kernels, std::min(total / wanted_tasks, kMostWorkPerTask),
                         schedule);
  for (const Sequence& sequence : sequences) planner.add(sequence);
  if (schedule.threads > 1) put_longest_first(problem, schedule.tasks);
  return schedule;
}

// Note [Turns]. The chunks of rows that share a KV head all add to its dk and dv, block by block
// and in a fixed order: each waits for its predecessor to pass the block. Tasks are claimed in
// that order, so the wait always ends. Later rows go first, because under a causal mask they
// have the most keys, and under a window their first keys are their successor's last.
Schedule schedule_backward(const Problem& problem, const std::vector<Sequence>& sequences,
                           const Kernels& kernels, int threads) {
  Schedule schedule{threads_for(total_work(problem, sequences), threads), {}, {}, {}, {}};
  std::vector<Task>& tasks = schedule.tasks;
  for (const Sequence& sequence : sequences) {
    const Index rows = all_rows(problem, sequence).end;
    if (rows == 0) continue;
    const Index chunk = backward_chunk(problem, kernels, rows);
    for (Index row = round_down(rows - 1, chunk); row >= 0; row -= chunk) {
      const Range own_rows{row, lesser(row + chunk, rows)};
      const Range keys = keys_in_reach(problem, sequence, own_rows);
      const Index start = step_at(problem, keys.begin).begin;
      for (Index head = 0; head < problem.kv_heads; ++head) {
        tasks.push_back({sequence, {head, head + 1}, own_rows, keys, nullptr, start});
      }
    }
  }
  for (Task& task : tasks) {
    const bool is_first = task.rows.end == all_rows(problem, task.sequence).end;
    task.predecessor = is_first ? nullptr : &task - problem.kv_heads;
  }
  if (problem.d_mask.data) order_mask_gradient(problem, tasks);
  return schedule;
}

}  // namespace hotshoe
