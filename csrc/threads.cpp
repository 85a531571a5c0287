#include "threads.h"

#include <atomic>
#include <chrono>
#include <exception>
#include <memory>
#include <system_error>
#include <thread>
#include <vector>

#if defined(__linux__)
#include <sys/mman.h>
#endif
#if defined(__x86_64__)
#include <xmmintrin.h>
#endif
#if defined(_OPENMP) && __has_include(<pthread.h>)
#include <pthread.h>
#define HOTSHOE_OPENMP
#endif

namespace hotshoe {
namespace {

using Clock = std::chrono::steady_clock;
constexpr auto kPollInterval = std::chrono::milliseconds(100);
constexpr Index kHugePage = 2 << 20;
constexpr Index kSpinsBeforeYielding = 1000;

// Rounds to nearest and flushes denormals, which are slow. Each thread has its own mode, so
// leaving it as found would make the bits depend on which thread took a task.
class FloatMode {
 public:
  FloatMode() : saved_(get()) { set(kWanted); }
  ~FloatMode() { set(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr std::uint64_t kWanted = 0x9FC0;
  static std::uint64_t get() { return _mm_getcsr(); }
  static void set(std::uint64_t mode) { _mm_setcsr(unsigned(mode)); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t kWanted = 1 << 24;
  static std::uint64_t get() {
    std::uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
  static constexpr std::uint64_t kWanted = 0;
  static std::uint64_t get() { return 0; }
  static void set(std::uint64_t) {}
#endif
  std::uint64_t saved_;
};

// On huge pages it also spreads evenly over the sets of L2.
void* own_scratch() {
  thread_local std::unique_ptr<char[]> memory;
  if (!memory) {
    memory.reset(new char[kScratchBytes + kHugePage]);
    prefer_huge_pages(memory.get(), kScratchBytes + kHugePage);
  }
  return reinterpret_cast<void*>(round_up(reinterpret_cast<Index>(memory.get()), kHugePage));
}

template <class Work>
void on_own_threads(int threads, const Work& work) {
  std::vector<std::thread> helpers;
  helpers.reserve(threads - 1);
  try {
    while (int(helpers.size()) < threads - 1) helpers.emplace_back(work);
  } catch (const std::system_error&) {
    // Fewer threads give the same bits.
  }
  work();
  for (std::thread& helper : helpers) helper.join();
}

#ifdef HOTSHOE_OPENMP
// GNU OpenMP waits for ever in a forked child, whose pool has lost its threads.
bool is_forked = false;
[[maybe_unused]] const int watching_forks =
    pthread_atfork(nullptr, nullptr, [] { is_forked = true; });
#endif

template <class Work>
void on_threads(int threads, const Work& work) {
  if (threads == 1) return work();
#ifdef HOTSHOE_OPENMP
  if (!is_forked) {
#pragma omp parallel num_threads(threads)
    work();
    return;
  }
#endif
  on_own_threads(threads, work);
}

}  // namespace

void run_tasks(Index count, int threads, Poll poll, const std::function<void(Index, void*)>& run) {
  if (count == 0) return;
  std::atomic<Index> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr failure;
  const std::thread::id caller = std::this_thread::get_id();

  on_threads(count == 1 ? 1 : threads, [&]() noexcept {
    try {
      void* scratch = own_scratch();
      const bool polls = poll && count > 1 && std::this_thread::get_id() == caller;
      auto due = polls ? Clock::now() + kPollInterval : Clock::time_point::max();
      for (Index task; !failed && (task = next++) < count;) {
        {
          const FloatMode mode;
          run(task, scratch);
        }
        if (polls && Clock::now() >= due) {
          poll();
          due = Clock::now() + kPollInterval;
        }
      }
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  });
  if (failure) std::rethrow_exception(failure);
}

void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] Index bytes) {
#if defined(MADV_HUGEPAGE)
  const Index address = reinterpret_cast<Index>(memory);
  const Index begin = round_up(address, kHugePage), end = round_down(address + bytes, kHugePage);
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

void wait_for(const Task& task, Index key) {
  for (Index spins = 0; __atomic_load_n(&task.progress, __ATOMIC_ACQUIRE) < key; ++spins) {
    if (spins > kSpinsBeforeYielding) std::this_thread::yield();
  }
}

}  // namespace hotshoe
