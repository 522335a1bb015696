// The product with a float matrix, reading W where it lies, in its stored type, with sums in float32.
//
// Order of summation: the inputs are cut into blocks of kBlockLoads loads. Within a block, each lane sums its own
// products in order, from zero. Those sums are added to the result one by one: lane after lane, block after block.
//
// Two ways keep that order. This file has the one for a few rows, which memory limits. floats_transposed.h has the one
// for many, which arithmetic limits.
#pragma once

#include "../dot.h"
#include "../scratch.h"
#include "matrix.h"

constexpr int kBlockLoads = 64;

// The kinds of arithmetic. A load takes up to kLoadInputs weights, padded with zeros, and gives kParts vectors to
// multiply with. load_inputs() gives the inputs that belong to a part.

// A lane is one input, and weights of type W are widened exactly.
template <class W>
struct Widening {
  using Weight = W;
  static constexpr int kParts = 1;
  static constexpr int kLoadInputs = kLanes;
  static INLINE Vec load_weights(const W* from, int64_t count) { return load_padded(from, count); }
  static INLINE Vec part_of(Vec loaded, int) { return loaded; }
  static INLINE Vec load_inputs(const float* from, int64_t count, int) { return load_padded(from, count); }
  static INLINE Vec add_products(Vec sums, Vec x, Vec weights) { return mul_add(x, weights, sums); }
};

struct TwoToALane {
  using Weight = Bf16;
  static constexpr int kLoadInputs = 2 * kLanes;
  static INLINE Vec load_weights(const Bf16* from, int64_t count) {
    if (count >= kLoadInputs) return load_as<Vec>(from);
    Vec pairs{};
    std::memcpy(&pairs, from, count * sizeof(Bf16));
    return pairs;
  }
};

template <int kFirst>
struct EveryOther {
  static constexpr int of(int lane) { return 2 * lane + kFirst; }
};

// A bfloat16 is the upper half of a float32, so a shift widens the even weights, and a mask the odd ones.
struct Bf16Halves : TwoToALane {
  static constexpr int kParts = 2;
  static INLINE Vec part_of(Vec loaded, int part) {
    return (Vec)(part ? (BitVec)loaded & 0xffff0000 : (BitVec)loaded << 16);
  }
  static INLINE Vec load_inputs(const float* from, int64_t count, int part) {
    const Vec first = load_padded(from, count);
    const Vec second = count > kLanes ? load_padded(from + kLanes, count - kLanes) : Vec{};
    return part ? pick_lanes<EveryOther<1>>(first, second) : pick_lanes<EveryOther<0>>(first, second);
  }
  static INLINE Vec add_products(Vec sums, Vec x, Vec weights) { return mul_add(x, weights, sums); }
};

#if defined(HAS_BF16_DOT)
// The inputs are rounded to bfloat16, and one instruction multiplies both weights of a lane.
struct Bf16Pairs : TwoToALane {
  static constexpr int kParts = 1;
  static INLINE Vec part_of(Vec loaded, int) { return loaded; }
  static INLINE Vec load_inputs(const float* from, int64_t count, int) { return load_as_pairs(from, count); }
  static INLINE Vec add_products(Vec sums, Vec x, Vec weights) { return dot_pairs(sums, x, weights); }
};
#endif

template <class A>
constexpr int kBlockInputs = kBlockLoads * A::kLoadInputs;
template <class A>
constexpr int kBlockVecs = kBlockLoads * A::kParts;

// How many vectors the inputs make.
template <class A>
INLINE int64_t count_vectors(int64_t inputs) {
  return ceil_div(inputs, A::kLoadInputs) * A::kParts;
}

// One of those, or zeros past the last.
template <class A>
INLINE Vec input_vector(const float* row, int64_t inputs, int64_t index) {
  const int64_t k = index / A::kParts * A::kLoadInputs;
  return k < inputs ? A::load_inputs(row + k, inputs - k, index % A::kParts) : Vec{};
}

// From one row of inputs_by_row() to the next. A line more keeps the rows from meeting in one set of the cache.
template <class A>
INLINE int64_t vectors_by_row(int64_t inputs) {
  return count_vectors<A>(inputs) + kLineWords / kLanes;
}

// x as [rows][vectors], in the form that the arithmetic A takes.
template <class A>
const void* inputs_by_row(const ThreadPool& thread_pool, const Matrix&, const Inputs& x, Scratch& scratch) {
  const int64_t stride = vectors_by_row<A>(x.width);
  Vec* const vectors = scratch.take<Vec>(x.rows * stride);
  for_each_row(thread_pool, x.rows, [&](int64_t row) {
    const float* inputs = x[row];
    const int64_t width = x.width;
    for (int64_t i = 0; i < count_vectors<A>(width); i++) vectors[row * stride + i] = input_vector<A>(inputs, width, i);
  });
  return vectors;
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

// What a tile asks for in each stream while it works: from so many bytes ahead, a step for each line that it reads.
struct Lookahead {
  int64_t first_bytes;
  int64_t step_bytes;
  bool non_temporal;
};

// Adds the products of M rows of x with one block of kStreams rows of W to the first columns of sums[M][kTaskColumns].
template <class A, int M>
NO_INLINE void multiply_streams(const typename A::Weight* const (&streams)[kStreams], int64_t inputs, const Vec* x,
                                int64_t x_stride, float* sums, Lookahead lookahead) {
  constexpr int kLineInputs = std::max<int>(A::kLoadInputs, kCacheLineBytes / sizeof(typename A::Weight));
  const typename A::Weight* weights[kStreams];  // the compiler keeps copies in registers
  std::copy_n(streams, kStreams, weights);
  Vec lane_sums[M][kStreams] = {};
  int64_t k = 0;
  auto multiply_load = [&](int64_t count) __attribute__((always_inline)) {
    UNROLL for (int part = 0; part < A::kParts; part++, x++) {
      Vec vectors[kStreams];
      UNROLL for (int n = 0; n < kStreams; n++) {
        vectors[n] = in_register(A::part_of(A::load_weights(weights[n] + k, count), part));
      }
      UNROLL for (int m = 0; m < M; m++) {
        const Vec row = in_register(x[m * x_stride]);
        UNROLL for (int n = 0; n < kStreams; n++) lane_sums[m][n] = A::add_products(lane_sums[m][n], row, vectors[n]);
      }
    }
    k += A::kLoadInputs;
  };

  NO_UNROLL for (int64_t ahead = lookahead.first_bytes; k + kLineInputs <= inputs; ahead += lookahead.step_bytes) {
    UNROLL for (int n = 0; n < kStreams; n++) {
      const char* upcoming = reinterpret_cast<const char*>(weights[n]) + ahead;
      lookahead.non_temporal ? prefetch_non_temporal(upcoming) : prefetch_to_l2(upcoming);
    }
    UNROLL for (int i = 0; i < kLineInputs; i += A::kLoadInputs) multiply_load(A::kLoadInputs);
  }
  NO_UNROLL while (k < inputs) multiply_load(inputs - k);
  UNROLL for (int m = 0; m < M; m++) {
    Vec row_sums[kStreams] = {lane_sums[m][0], lane_sums[m][1], lane_sums[m][2], lane_sums[m][3]};
    add_lanes_in_order(row_sums, sums + m * kTaskColumns);
  }
}

constexpr int kMostStreamedRows = 2 * kTileRows;

// Adds x W^T, for one task's columns and all rows from inputs_by_row(), to sums[rows][kTaskColumns].
// Each row of weights is read from end to end.
template <class A>
void multiply_streaming(const Task& task, float* sums) {
  using W = typename A::Weight;
  constexpr int kNonTemporalLeadBytes = 768;
  constexpr int kL2LeadBytes = 2048;
  const Matrix& matrix = *task.matrix;
  const int64_t x_stride = vectors_by_row<A>(task.inputs);
  const RowTiles tiles(task.rows, kTileRows);
  const bool non_temporal = kNonTemporalPrefetch && task.rows <= kTileRows;
  const int64_t step_bytes = ceil_div(kCacheLineBytes, tiles.count);

  for (int first = 0; first < kTaskColumns; first += kStreams) {
    for (int64_t k = 0; k < task.inputs; k += kBlockInputs<A>) {
      const int64_t inputs = std::min<int64_t>(kBlockInputs<A>, task.inputs - k);
      const W* streams[kStreams];
      for (int n = 0; n < kStreams; n++) {
        streams[n] = static_cast<const W*>(matrix.data) + task.row_of_weights(first + n) * matrix.stride + k;
      }
      // The first tile reads the whole block, so several tiles must ask for the next one, each for its share.
      const int64_t block_bytes = inputs * sizeof(W);
      const int64_t share_bytes = block_bytes * step_bytes / kCacheLineBytes;
      Lookahead lookahead{non_temporal ? kNonTemporalLeadBytes : kL2LeadBytes, step_bytes, non_temporal};
      lookahead.first_bytes += block_bytes - share_bytes;
      tiles.for_each<kTileRows>([&](int64_t row, auto height) {
        const Vec* x = static_cast<const Vec*>(task.x) + row * x_stride + count_vectors<A>(k);
        multiply_streams<A, height()>(streams, inputs, x, x_stride, sums + row * kTaskColumns + first, lookahead);
        lookahead.first_bytes += share_bytes;
      });
    }
  }
}
