// The threads that run a call, and the counter through which the supervisor sees them work.
//
// They are our own, because OpenMP ends each loop with a barrier for all of its threads. On a busy machine some thread
// is always without a core, so a step of hundreds of loops then takes hundreds of time slices. Here the caller works
// too, and waits only for tasks that another thread has begun. A thread that has no core simply takes none.
#pragma once

#include <linux/futex.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>
#include <mutex>
#include <system_error>
#include <thread>

// A number that threads wait on. Waking from sleep is slow, so a waiter spins first: for about the gap between two
// kernels if others want its core, and for longer if nobody does.
class Signal {
 public:
  uint32_t value() const { return value_.load(); }

  void advance() {
    value_++;
    if (sleepers_.load()) syscall(SYS_futex, &value_, FUTEX_WAKE_PRIVATE, INT_MAX, nullptr, nullptr, 0);
  }

  void wait_past(uint32_t seen) {
    spin(seen, kShortSpin);
    if (value() == seen && has_its_core_to_itself()) spin(seen, kLongSpin);
    while (value() == seen) {
      sleepers_++;
      syscall(SYS_futex, &value_, FUTEX_WAIT_PRIVATE, seen, nullptr, nullptr, 0);
      sleepers_--;
    }
  }

 private:
  using Clock = std::chrono::steady_clock;

  void spin(uint32_t seen, Clock::duration time) const {
    const auto give_up_at = Clock::now() + time;
    while (value() == seen && Clock::now() < give_up_at) relax();
  }

  // Whether the kernel has lately let this thread run without taking its core away.
  static bool has_its_core_to_itself() {
    static thread_local long preemptions = 0;
    static thread_local Clock::time_point preempted_at;
    rusage usage{};
    getrusage(RUSAGE_THREAD, &usage);
    if (usage.ru_nivcsw != preemptions) {
      preemptions = usage.ru_nivcsw;
      preempted_at = Clock::now();
    }
    return Clock::now() - preempted_at > kLately;
  }

  // Leaves more of the core to its other hardware thread.
  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  static constexpr std::chrono::microseconds kShortSpin{60};
  static constexpr std::chrono::milliseconds kLongSpin{2};
  static constexpr std::chrono::milliseconds kLately{20};
  alignas(64) std::atomic<uint32_t> value_{0};
  std::atomic<uint32_t> sleepers_{0};
};

// How many tasks a thread takes at once.
enum class Runs {
  kShrinking,  // long runs first, which keep the prefetching unbroken, and short ones last, for a delayed thread
  kSingle,     // for tasks whose costs differ
};

class Workers {
 public:
  using RunTask = void (*)(const void* context, int64_t task, bool is_caller);

  // They last as long as the process, which may exit while they spin.
  static Workers& instance() {
    static Workers* const workers = new Workers;
    return *workers;
  }

  void run(int64_t threads, int64_t tasks, Runs runs, RunTask run_task, const void* context) {
    const std::lock_guard<std::mutex> one_call_at_a_time(mutex_);
    start_threads(threads - 1);
    callers_cpu_.store(sched_getcpu(), std::memory_order_relaxed);
    tasks_ = tasks;
    run_task_ = run_task;
    context_ = context;
    threads_.store(threads, std::memory_order_relaxed);
    run_divisor_.store(runs == Runs::kShrinking ? threads : INT64_MAX, std::memory_order_relaxed);
    unfinished_.store(tasks, std::memory_order_relaxed);
    const uint32_t finished_before = finished_.value();
    unclaimed_.store(tasks);
    posted_.advance();
    work(true);
    finished_.wait_past(finished_before);
  }

 private:
  void start_threads(int64_t count) {
    for (; started_ < count; started_++) {
      try {
        std::thread(&Workers::serve, this, started_ + 1).detach();
      } catch (const std::system_error&) {
        // The machine has no thread to spare, and the others take its tasks.
      }
    }
  }

  // The caller is thread 0.
  void serve(int64_t index) {
    for (;;) {
      const uint32_t seen = posted_.value();
      if (index < threads_.load(std::memory_order_relaxed)) {
        leave_cpu(callers_cpu_.load(std::memory_order_relaxed));
        work(false);
        yield_now_and_then();
      }
      posted_.wait_past(seen);
    }
  }

  // If another process wants this core, it had better get it now than in the middle of a task that the caller awaits.
  static void yield_now_and_then() {
    static thread_local std::chrono::steady_clock::time_point yielded_at;
    if (std::chrono::steady_clock::now() - yielded_at < std::chrono::milliseconds(1)) return;
    sched_yield();
    yielded_at = std::chrono::steady_clock::now();
  }

  // The kernel tends to wake a thread on the waker's CPU, where the two would only take turns.
  static void leave_cpu(int cpu) {
    cpu_set_t allowed;
    if (cpu < 0 || sched_getcpu() != cpu || sched_getaffinity(0, sizeof allowed, &allowed)) return;
    cpu_set_t others = allowed;
    CPU_CLR(cpu, &others);
    if (sched_setaffinity(0, sizeof others, &others) == 0) sched_setaffinity(0, sizeof allowed, &allowed);
  }

  // A thread reads the call's fields only while it holds tasks, and until those are finished the call cannot change.
  void work(bool is_caller) {
    int64_t left = unclaimed_.load();
    while (left > 0) {
      const int64_t count = std::max<int64_t>(1, left / run_divisor_.load(std::memory_order_relaxed));
      if (!unclaimed_.compare_exchange_weak(left, left - count)) continue;
      const int64_t first = tasks_ - left;
      for (int64_t task = first; task < first + count; task++) run_task_(context_, task, is_caller);
      if (unfinished_.fetch_sub(count) == count) finished_.advance();
      left = unclaimed_.load();
    }
  }

  std::mutex mutex_;
  int64_t started_ = 0;

  // Of the current call:
  int64_t tasks_ = 0;
  RunTask run_task_ = nullptr;
  const void* context_ = nullptr;
  std::atomic<int> callers_cpu_{-1};
  std::atomic<int64_t> threads_{1};
  std::atomic<int64_t> run_divisor_{1};
  alignas(64) std::atomic<int64_t> unclaimed_{0};
  std::atomic<int64_t> unfinished_{0};

  Signal posted_;
  Signal finished_;
};

struct ThreadPool {
  int64_t threads;
  // A counter in the shard's progress page. The supervisor takes a counter that stands still for a stall.
  volatile uint64_t* progress;

  // Calls run_task(task) for each task from 0, on any of the threads, and returns when all are done.
  template <typename Task>
  void parallel_for(int64_t tasks, Runs runs, const Task& run_task) const {
    // Only the calling thread counts: the others would fight over the cache line, and it waits for them anyway.
    const auto run_and_count = [&](int64_t task, bool is_caller) {
      run_task(task);
      if (is_caller) *progress = *progress + 1;
    };
    if (threads <= 1 || tasks <= 1) {
      for (int64_t task = 0; task < tasks; task++) run_and_count(task, true);
      return;
    }
    const auto call = [](const void* context, int64_t task, bool is_caller) {
      (*static_cast<decltype(&run_and_count)>(context))(task, is_caller);
    };
    Workers::instance().run(threads, tasks, runs, call, &run_and_count);
  }
};
