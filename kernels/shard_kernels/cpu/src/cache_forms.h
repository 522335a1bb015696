// The forms in which attention keeps and multiplies keys, values, queries and the softmax's weights.
//
// A word of 32 bits holds kPerWord numbers, whose products one instruction sums. Each form has
//   add_products(sums, a, b)   which starts from zero bits
//   round(from, count, to)     which turns floats into words, also in place, and returns their scale.
//                              It may write up to a vector past them.
#pragma once

#include "dot.h"
#include "norm.h"

struct FloatForm {
  using Number = float;
  static constexpr int kPerWord = 1;
  static constexpr bool kIsScaled = false;
  static INLINE Vec add_products(Vec sums, Vec a, Vec b) { return mul_add(a, b, sums); }
  static INLINE float round(const float* from, int64_t count, void* to) {
    if (to != from) std::memcpy(to, from, count * sizeof(float));
    return 1;
  }
};

#if defined(HAS_BF16_DOT)

struct RoundedForm {
  using Number = Bf16;
  static constexpr int kPerWord = 2;
  static constexpr bool kIsScaled = false;
  static INLINE Vec add_products(Vec sums, Vec a, Vec b) { return dot_pairs(sums, a, b); }
  static INLINE float round(const float* from, int64_t count, void* to) {
    round_to_bf16(from, count, to);
    return 1;
  }
};

#elif defined(HAS_SHORT_DOT)

// 16-bit integers with a scale for each vector, and sums in 32-bit integers, which a Vec only carries.
// No sum overflows, since every vector is scaled to a norm below 2^15.
struct RoundedForm {
  using Number = int16_t;
  static constexpr int kPerWord = 2;
  static constexpr bool kIsScaled = true;
  static INLINE Vec add_products(Vec sums, Vec a, Vec b) { return (Vec)dot_shorts((IntVec)sums, (IntVec)a, (IntVec)b); }
  static INLINE float round(const float* from, int64_t count, void* to) {
    return round_by_norm(from, count, std::sqrt(mean_square_of(from, count) * count), to);
  }

  // The norm must be at least the Euclidean one. If it is NaN, so is the scale.
  static INLINE float round_by_norm(const float* from, int64_t count, float norm, void* to) {
    constexpr float kScaledNorm = 32000;
    constexpr float kLeastNorm = 1e-30f;  // below this, the factor may overflow
    const float factor = norm > kLeastNorm ? kScaledNorm / norm : 0.0f;
    for (int64_t i = 0; i < count; i += kLanes) {
      store_as_shorts(static_cast<int16_t*>(to) + i, load_padded(from + i, count - i) * factor);
    }
    return norm * (1 / kScaledNorm);
  }
};

#else

using RoundedForm = FloatForm;

#endif
