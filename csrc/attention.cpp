#include "attention.h"

#include <numeric>

#include "schedule.h"

namespace hotshoe {

void forward(const Kernels& kernels, const Problem& problem, const std::vector<Sequence>& sequences,
             int threads, Poll poll) {
  const Schedule schedule = schedule_forward(problem, sequences, kernels, threads);
  run_tasks(schedule.roundings.size(), schedule.threads, poll, [&](Index number, void* scratch) {
    kernels.round_steps(problem, schedule.roundings[number], scratch);
  });
  run_tasks(schedule.tasks.size(), schedule.threads, poll, [&](Index number, void* scratch) {
    const Task& task = schedule.tasks[number];
    const bool is_decode = kernels.suits_decode(problem, task.sequence);
    (is_decode ? kernels.decode : kernels.forward)(problem, task, scratch);
  });
  run_tasks(schedule.merges.size(), schedule.threads, poll, [&](Index number, void* scratch) {
    kernels.merge(problem, schedule.merges[number], scratch);
  });
}

void backward(const Kernels& kernels, const Problem& problem,
              const std::vector<Sequence>& sequences, int threads, Poll poll) {
  Schedule schedule = schedule_backward(problem, sequences, kernels, threads);
  run_tasks(schedule.tasks.size(), schedule.threads, poll, [&](Index number, void* scratch) {
    kernels.backward(problem, schedule.tasks[number], scratch);
  });
}

double multiply_add(const Kernels& kernels, Dtype dtype, Index rounds, int threads) {
  std::vector<double> done(threads * 16);
  run_tasks(done.size(), threads, nullptr,
            [&](Index number, void*) { done[number] = kernels.multiply_add(dtype, rounds); });
  return std::accumulate(done.begin(), done.end(), 0.0);
}

void read(const Kernels& kernels, const char* data, Index bytes, int threads) {
  constexpr Index kPiece = 4 << 20;
  run_tasks(divide_up(bytes, kPiece), threads, nullptr, [&](Index piece, void*) {
    kernels.read(data + piece * kPiece, lesser(kPiece, bytes - piece * kPiece));
  });
}

}  // namespace hotshoe
