// Working memory that only grows, so that a step seldom allocates.
#pragma once

#include <vector>

#include "simd.h"

class Scratch {
 public:
  // Room for so many elements, which starts at a cache line. What an earlier call gave is no longer valid.
  template <class T>
  T* take(int64_t count) {
    const size_t lines = ceil_div(count * sizeof(T), kCacheLineBytes);
    if (lines > lines_.size()) lines_.resize(lines);
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(kCacheLineBytes) Line {
    char bytes[kCacheLineBytes];
  };
  std::vector<Line> lines_;
};
