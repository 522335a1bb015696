// RMS and layer normalisation, fused with the residual addition before it.
//
// Order of summation: one thread sums a whole row, lane by lane along it and then across the lanes.
#pragma once

#include "simd.h"
#include "thread_pool.h"

struct Norm {
  const ThreadPool* thread_pool;
  const float* weight;  // [width]
  const float* bias;    // [width], or null
  int64_t width;
  int64_t centered;  // whether the mean is subtracted first: 1 for layer norm, 0 for RMS norm
  double eps;
};

// Fewer rows than this are normalised by the calling thread alone.
constexpr int kMinParallelNormRows = 8;

INLINE float mean_of(const float* x, int64_t width) {
  Vec total{};
  for (int64_t i = 0; i < width; i += kLanes) total += load_padded(x + i, width - i);
  return sum_lanes(total) / width;
}

INLINE float mean_square_of(const float* x, int64_t width) {
  Vec total{};
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vec values = load_padded(x + i, width - i);
    total = mul_add(values, values, total);
  }
  return sum_lanes(total) / width;
}

// `out` may be the same row as `x`.
inline void normalize_row(const Norm& norm, const float* x, float* out) {
  const int64_t width = norm.width;
  const float mean = norm.centered ? mean_of(x, width) : 0.0f;
  for (int64_t i = 0; i < width; i++) out[i] = x[i] - mean;

  const float scale = 1.0f / std::sqrt(mean_square_of(out, width) + float(norm.eps));
  for (int64_t i = 0; i < width; i++) out[i] = out[i] * scale * norm.weight[i];

  if (norm.bias) {
    for (int64_t i = 0; i < width; i++) out[i] += norm.bias[i];
  }
}

// x += delta (unless that is null), then out = norm(x). All three are [rows][width].
inline void add_and_normalize(const Norm& norm, float* x, const float* delta, float* out, int64_t rows) {
  auto process_row = [&](int64_t row) {
    const int64_t start = row * norm.width;
    if (delta) {
      for (int64_t i = start; i < start + norm.width; i++) x[i] += delta[i];
    }
    normalize_row(norm, x + start, out + start);
  };
  if (rows < kMinParallelNormRows) {
    for (int64_t row = 0; row < rows; row++) process_row(row);
    return;
  }
  norm.thread_pool->parallel_for(rows, Runs::kShrinking, process_row);
}
