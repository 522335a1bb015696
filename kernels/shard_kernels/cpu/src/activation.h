// Element-wise functions on vectors.
#pragma once

#include "simd.h"

enum Activation : int64_t { kNone, kSilu, kGeluTanh, kGelu, kRelu };

// e^x to about one unit in the last place. Exactly 0 below -87, which masking relies on; NaN stays NaN.
INLINE Vec exponential(Vec x) {
  const Vec rounder = splat(0x1.8p23f);  // adding it leaves the nearest integer in the low bits
  Vec bounded = x > 88.0f ? splat(88.0f) : x;
  Vec shifted = mul_add(bounded, splat(1.44269504f), rounder);
  Vec n = shifted - rounder;
  Vec r = mul_add(n, splat(2.12194440e-4f), mul_add(n, splat(-0.693359375f), bounded));  // x - n ln 2
  Vec series = splat(1.0f / 5040);
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = mul_add(series, r, splat(term));
  Vec power = (Vec)(((BitVec)shifted + 127) << 23);
  return x < -87.0f ? Vec{} : series * power;
}

INLINE Vec sigmoid(Vec x) { return 1.0f / (1.0f + exponential(-x)); }
INLINE Vec hyperbolic_tangent(Vec x) { return 2.0f * sigmoid(2.0f * x) - 1.0f; }

INLINE Vec activate(Vec x, int64_t kind) {
  switch (kind) {
    case kSilu:
      return x * sigmoid(x);
    case kGeluTanh:
      return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
    case kGelu:
      for (int lane = 0; lane < kLanes; lane++) x[lane] *= 0.5f * (1.0f + std::erf(x[lane] * 0.70710678f));
      return x;
    case kRelu:
      return x < 0.0f ? Vec{} : x;
    default:
      return x;
  }
}
