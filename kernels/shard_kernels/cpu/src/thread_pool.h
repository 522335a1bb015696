// How many of OpenMP's threads run a call, and the counter through which the supervisor sees them work.
#pragma once

#include <omp.h>

#include <cstdint>

struct ThreadPool {
  int64_t threads;
  // A counter in the shard's progress page. The supervisor takes a counter that stands still for a stall.
  volatile uint64_t* progress;

  // Only the calling thread counts: the others would fight over the cache line, and it waits for them anyway.
  void report_progress() const {
    if (omp_get_thread_num() == 0) *progress = *progress + 1;
  }
};
