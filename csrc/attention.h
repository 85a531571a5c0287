// The kernel's C++ interface.
#pragma once

#include <vector>

#include "problem.h"
#include "threads.h"

namespace hotshoe {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
};

// Those that this processor runs, best first.
std::vector<InstructionSet> instruction_sets();

void forward(const Kernels& kernels, const Problem& problem, const std::vector<Sequence>& sequences,
             int threads, Poll poll);

void backward(const Kernels& kernels, const Problem& problem,
              const std::vector<Sequence>& sequences, int threads, Poll poll);

// For benchmarks: a loop of multiply-adds on registers alone. Returns the operations done.
double multiply_add(const Kernels& kernels, Dtype dtype, Index rounds, int threads);

// For benchmarks: reads this memory once.
void read(const Kernels& kernels, const char* data, Index bytes, int threads);

}  // namespace hotshoe
