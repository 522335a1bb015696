// Element-wise functions on vectors. A lane's result depends on no other lane.
#pragma once

#include "simd.h"

// In the order of ACTIVATIONS in native.py.
enum Activation : int64_t { kNone, kSilu, kGeluTanh, kGelu, kRelu, kSigmoid, kClampedSwiglu };

// e^x to about one unit in the last place, as 2^n * e^r, where n is the integer nearest to x / ln 2.
// It is exactly 0 below -87, which attention's masking relies on. NaN stays NaN.
INLINE Vec exponential(Vec x) {
  // Between these, 2^n is a normal float32.
  constexpr float kLowest = -87.0f;
  constexpr float kHighest = 88.0f;
  constexpr float kInverseLn2 = 1.44269504f;
  // ln 2 is the sum of these two. The first has so few bits that its product with n is exact.
  constexpr float kLn2High = 0.693359375f;
  constexpr float kLn2Low = -2.12194440e-4f;
  constexpr int kExponentBias = 127;
  constexpr int kMantissaBits = 23;

  // Adding 1.5 * 2^23 rounds a number to an integer, and leaves that integer in the low bits of the sum.
  const Vec rounder = splat(0x1.8p23f);
  const Vec bounded = x > kHighest ? splat(kHighest) : x;
  const Vec n_in_low_bits = mul_add(bounded, splat(kInverseLn2), rounder);
  const Vec n = n_in_low_bits - rounder;

  // r = x - n ln 2
  Vec r = mul_add(n, splat(-kLn2High), bounded);
  r = mul_add(n, splat(-kLn2Low), r);

  // The Taylor series of e^r up to r^7 / 7!, by Horner's rule.
  Vec series = splat(1.0f / 5040);
  for (float coefficient : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = mul_add(series, r, splat(coefficient));
  }

  const Vec two_to_the_n = (Vec)(((BitVec)n_in_low_bits + kExponentBias) << kMantissaBits);
  return x < kLowest ? Vec{} : series * two_to_the_n;
}

INLINE Vec sigmoid(Vec x) { return 1.0f / (1.0f + exponential(-x)); }

INLINE Vec hyperbolic_tangent(Vec x) { return 2.0f * sigmoid(2.0f * x) - 1.0f; }

// x / 2 * (1 + tanh(u)) with u = sqrt(2 / pi) * (x + 0.044715 x^3), which equals x * sigmoid(2u).
INLINE Vec gelu_tanh(Vec x) {
  constexpr float kTwiceSqrt2OverPi = 1.59576912f;
  constexpr float kCubicCoefficient = 0.044715f;
  return x * sigmoid(kTwiceSqrt2OverPi * (x + kCubicCoefficient * x * x * x));
}

INLINE Vec gelu_erf(Vec x) {
  constexpr float kInverseSqrt2 = 0.70710678f;
  for (int lane = 0; lane < kLanes; lane++) {
    x[lane] *= 0.5f * (1.0f + std::erf(x[lane] * kInverseSqrt2));
  }
  return x;
}

INLINE Vec activate(Vec x, int64_t activation) {
  switch (activation) {
    case kSilu:
      return x * sigmoid(x);
    case kGeluTanh:
      return gelu_tanh(x);
    case kGelu:
      return gelu_erf(x);
    case kRelu:
      return x < 0.0f ? Vec{} : x;
    case kSigmoid:
      return sigmoid(x);
    default:
      return x;
  }
}

// The constants are those of torch_ops.py. The comparisons leave a NaN as it is.
INLINE Vec clamped_swiglu(Vec first, Vec second) {
  constexpr float kLimit = 7.0f;
  constexpr float kSlope = 1.702f;
  first = first > kLimit ? splat(kLimit) : first;
  second = second > kLimit ? splat(kLimit) : second;
  second = second < -kLimit ? splat(-kLimit) : second;
  return first * sigmoid(kSlope * first) * (second + 1.0f);
}

INLINE Vec gate(Vec first, Vec second, int64_t activation) {
  return activation == kClampedSwiglu ? clamped_swiglu(first, second) : activate(first, activation) * second;
}
