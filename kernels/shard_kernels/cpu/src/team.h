// The threads that run a call, and the counter through which the supervisor sees them work.
#pragma once

#include <omp.h>

#include <cstdint>

struct Team {
  int64_t threads;
  volatile uint64_t* progress;

  // Only the calling thread counts: the others would fight over the cache line, and it waits for them anyway.
  void advance() const {
    if (omp_get_thread_num() == 0) *progress = *progress + 1;
  }
};
