// Runs tasks on torch's OpenMP pool, or on threads of its own where OpenMP is not to be had.
#pragma once

#include <functional>

#include "problem.h"

namespace hotshoe {

// Called on the calling thread now and then. It throws to abandon the work.
using Poll = void (*)();

// A hint that saves a page fault for every 4 KB of fresh memory.
void prefer_huge_pages(void* memory, Index bytes);

// Calls `run(task, scratch)` for each task below `count`. Tasks start in order, and one that has
// started always finishes. `scratch` is kScratchBytes of the running thread's own.
void run_tasks(Index count, int threads, Poll poll, const std::function<void(Index, void*)>& run);

}  // namespace hotshoe
