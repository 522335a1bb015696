// RMS and layer normalisation, fused with the residual addition before it.
#pragma once

#include "simd.h"
#include "team.h"

struct Norm {
  const Team* team;
  const float* weight;
  const float* bias;  // may be null
  int64_t width;
  int64_t centered;
  double eps;
};

inline void normalize_row(const Norm& norm, const float* x, float* out) {
  const int64_t width = norm.width;
  float mean = 0;
  if (norm.centered) {
    Vec total{};
    for (int64_t i = 0; i < width; i += kLanes) total += load_some(x + i, width - i);
    mean = sum(total) / width;
  }
  for (int64_t i = 0; i < width; i++) out[i] = x[i] - mean;
  Vec squares{};
  for (int64_t i = 0; i < width; i += kLanes) {
    Vec v = load_some(out + i, width - i);
    squares = mul_add(v, v, squares);
  }
  const float scale = 1.0f / std::sqrt(sum(squares) / width + float(norm.eps));
  for (int64_t i = 0; i < width; i++) out[i] = out[i] * scale * norm.weight[i];
  if (norm.bias)
    for (int64_t i = 0; i < width; i++) out[i] += norm.bias[i];
}

// x += delta (unless that is null), then out = norm(x).
inline void add_and_normalize(const Norm& norm, float* x, const float* delta, float* out, int64_t rows) {
  auto one = [&](int64_t row) {
    const int64_t at = row * norm.width;
    if (delta)
      for (int64_t i = at; i < at + norm.width; i++) x[i] += delta[i];
    normalize_row(norm, x + at, out + at);
  };
  if (rows < 8) {
    for (int64_t row = 0; row < rows; row++) one(row);
    return;
  }
#pragma omp parallel for num_threads(norm.team->threads)
  for (int64_t row = 0; row < rows; row++) one(row);
}
