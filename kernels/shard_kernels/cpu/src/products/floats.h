// The product with a float matrix, reading W where it lies, in its stored type, with sums in float32.
//
// Order of summation: the inputs are cut into blocks of kBlockVecs vectors. Within a block, each lane sums its own
// products in order, from zero. Those sums are added to the result one by one: lane after lane, block after block.
//
// Two ways keep that order. This file has the one for a few rows, which memory limits. floats_transposed.h has the one
// for many, which arithmetic limits.
#pragma once

#include "../dot.h"
#include "../scratch.h"
#include "matrix.h"

constexpr int kBlockVecs = 64;

// The two kinds of arithmetic. In this one, a lane is one input, and weights of type W are widened exactly.
// A load takes up to `count` inputs, and pads them with zeros.
template <class W>
struct Widening {
  using Weight = W;
  static constexpr int kVecInputs = kLanes;
  static INLINE Vec load_weights(const W* from, int64_t count) { return load_padded(from, count); }
  static INLINE Vec load_inputs(const float* from, int64_t count) { return load_padded(from, count); }
  static INLINE Vec add_products(Vec sums, Vec x, Vec weights) { return mul_add(x, weights, sums); }
};

#if defined(HAS_BF16_DOT)
// A lane is two inputs in bfloat16.
struct Bf16Pairs {
  using Weight = Bf16;
  static constexpr int kVecInputs = 2 * kLanes;
  static INLINE Vec load_weights(const Bf16* from, int64_t count) {
    if (count >= kVecInputs) return load_as<Vec>(from);
    Vec pairs{};
    std::memcpy(&pairs, from, count * sizeof(Bf16));
    return pairs;
  }
  static INLINE Vec load_inputs(const float* from, int64_t count) { return load_as_pairs(from, count); }
  static INLINE Vec add_products(Vec sums, Vec x, Vec weights) { return dot_pairs(sums, x, weights); }
};
#endif

// x as [rows][vectors], in the form that the arithmetic A takes.
template <class A>
const void* inputs_by_row(const Linear& op, const Matrix&, const float* x, int64_t rows, Scratch& scratch) {
  Vec* const vectors = scratch.take<Vec>(rows * ceil_div(op.inputs, A::kVecInputs));
  Vec* next = vectors;
  for (int64_t row = 0; row < rows; row++, x += op.inputs) {
    for (int64_t k = 0; k < op.inputs; k += A::kVecInputs) *next++ = A::load_inputs(x + k, op.inputs - k);
  }
  return vectors;
}

// Prefetches the weights that lie a fixed distance beyond those that are being read.
INLINE void prefetch_ahead(const void* reading, bool non_temporal) {
  constexpr int kNonTemporalLeadBytes = 768;
  constexpr int kL2LeadBytes = 2048;
  const char* bytes = static_cast<const char*>(reading);
  if (non_temporal) {
    prefetch_non_temporal(bytes + kNonTemporalLeadBytes);
  } else {
    prefetch_to_l2(bytes + kL2LeadBytes);
  }
}

// Adds the lanes of each vector in order to its own one of sums[kStreams].
INLINE void add_lanes_in_order(Vec (&vectors)[kStreams], float* sums) {
  transpose_squares(vectors);
  Vec4 total = load_as<Vec4>(sums);
  UNROLL for (int lane = 0; lane < kLanes; lane++) {
    total += load_as<Vec4>(reinterpret_cast<const Vec4*>(vectors + lane % kStreams) + lane / kStreams);
  }
  store(sums, total);
}

// Adds the products of M rows of x with kStreams rows of W to the first kStreams columns of sums[M][kTaskColumns].
template <class A, int M>
NO_INLINE void multiply_streams(const typename A::Weight* const (&first_weights)[kStreams], int64_t inputs,
                                const Vec* x, float* sums) {
  constexpr int kLineInputs = std::max<int>(A::kVecInputs, kCacheLineBytes / sizeof(typename A::Weight));
  constexpr int kBlockInputs = kBlockVecs * A::kVecInputs;
  const typename A::Weight* weights[kStreams];  // the compiler keeps copies in registers
  std::copy_n(first_weights, kStreams, weights);
  const bool non_temporal = kNonTemporalPrefetch;
  const int64_t x_stride = ceil_div(inputs, A::kVecInputs);

  for (int64_t k = 0; k < inputs;) {
    Vec lane_sums[M][kStreams] = {};
    auto multiply_vector = [&](int64_t count) __attribute__((always_inline)) {
      Vec vectors[kStreams];
      UNROLL for (int n = 0; n < kStreams; n++) vectors[n] = in_register(A::load_weights(weights[n] + k, count));
      UNROLL for (int m = 0; m < M; m++) {
        const Vec row = in_register(x[m * x_stride]);
        UNROLL for (int n = 0; n < kStreams; n++) lane_sums[m][n] = A::add_products(lane_sums[m][n], row, vectors[n]);
      }
      k += A::kVecInputs;
      x++;
    };

    const int64_t block_end = std::min(inputs, k + kBlockInputs);
    NO_UNROLL while (k + kLineInputs <= block_end) {
      UNROLL for (int n = 0; n < kStreams; n++) prefetch_ahead(weights[n] + k, non_temporal);
      UNROLL for (int i = 0; i < kLineInputs; i += A::kVecInputs) multiply_vector(A::kVecInputs);
    }
    NO_UNROLL while (k < block_end) multiply_vector(block_end - k);
    UNROLL for (int m = 0; m < M; m++) {
      Vec row_sums[kStreams] = {lane_sums[m][0], lane_sums[m][1], lane_sums[m][2], lane_sums[m][3]};
      add_lanes_in_order(row_sums, sums + m * kTaskColumns);
    }
  }
}

// Adds x W^T, for one task's columns and up to kTileRows rows from inputs_by_row(), to sums[rows][kTaskColumns].
template <class A>
void multiply_streaming(const Task& task, float* sums) {
  const Matrix& matrix = *task.matrix;
  for (int first = 0; first < kTaskColumns; first += kStreams) {
    const typename A::Weight* weights[kStreams];
    for (int n = 0; n < kStreams; n++) {
      weights[n] = static_cast<const typename A::Weight*>(matrix.data) + task.row_of_weights(first + n) * matrix.stride;
    }
    with_constant<kTileRows>(task.rows, [&](auto height) {
      multiply_streams<A, height()>(weights, task.inputs, static_cast<const Vec*>(task.x), sums + first);
    });
  }
}
