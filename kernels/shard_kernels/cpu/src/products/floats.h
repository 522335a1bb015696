// The product with a float matrix, reading W where it lies, in its stored type, with sums in float32.
//
// A task is cut up like this:
//   panel  kPanelRows rows of W, over one block of up to kBlockVecs vectors of inputs.
//   tile   a panel and up to kTileRows rows of x. The sums of a tile stay in registers.
//
// Order of summation: lane by lane along a block of inputs, then across the lanes, then block after block.
#pragma once

#include "../dot.h"
#include "matrix.h"
#include "../scratch.h"

constexpr int kPanelRows = 4;  // as many as sum_each() reduces at once
// A saved panel stays in the L1 cache. This is part of the order of summation.
constexpr int kBlockVecs = 1024 / kLanes;
constexpr int kTaskPanels = kTaskColumns / kPanelRows;
constexpr int kInputsPerPrefetch = kCacheLineBytes / sizeof(Bf16);
// Up to this many rows of x, a task takes its weights from four distant places; see choose_columns().
constexpr int kMaxInterleavedRows = 3 * kTileRows;

// The two kinds of arithmetic. In this one, a lane is one input, and weights of type W are widened exactly.
template <class W>
struct Widening {
  using Weight = W;
  static constexpr int kLaneInputs = 1;
  static INLINE Vec load_weights(const W* from, int64_t count) { return load_padded(from, count); }
  static INLINE Vec load_inputs(const float* from, int64_t count) { return load_padded(from, count); }
  static INLINE Vec add_products(Vec sums, Vec x, Vec weights) { return mul_add(x, weights, sums); }
};

#if defined(HAS_BF16_DOT)
// A lane is two inputs in bfloat16. The rows of x are padded to whole vectors.
struct Bf16Pairs {
  using Weight = Bf16;
  static constexpr int kLaneInputs = 2;
  static INLINE Vec load_weights(const Bf16* from, int64_t count) {
    Vec pairs{};
    std::memcpy(&pairs, from, std::min<int64_t>(count, 2 * kLanes) * sizeof(Bf16));
    return pairs;
  }
  static INLINE Vec load_inputs(const float* from, int64_t) { return load(from); }
  static INLINE Vec add_products(Vec sums, Vec x, Vec weights) { return dot_pairs(sums, x, weights); }
};
#endif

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

// Where a tile gets its weights. Widening is exact, so all three give the same bits.
enum class WeightSource {
  kStream,        // from the matrix, for a panel's only tile
  kWidenAndSave,  // from the matrix, for the first of several tiles, which also fills Panel::widened
  kSaved,         // from Panel::widened, for the later tiles
};

template <class W>
struct Panel {
  const W* rows[kPanelRows];  // each points to the first input of the block
  int64_t inputs;
  // The panel as the arithmetic takes it, in the order in which a tile reads it: [vector of inputs][kPanelRows][kLanes].
  float* widened;
};

// Adds the products of M rows of x with a panel to the first kPanelRows columns of sums[M][kTaskColumns].
// Unless it streams, it meanwhile prefetches `upcoming`, which is a row of the next panel.
template <class A, int M, WeightSource source, class W>
INLINE void multiply_tile(const Panel<W>& panel, const float* x, int64_t x_stride, float* sums, const W* upcoming) {
  constexpr int kVecInputs = kLanes * A::kLaneInputs;
  Vec lane_sums[M][kPanelRows] = {};
  // The compiler keeps these copies in registers. The panel's own fields it would read again after each store.
  const W* rows[kPanelRows] = {panel.rows[0], panel.rows[1], panel.rows[2], panel.rows[3]};
  float* const widened = panel.widened;
  const int64_t inputs = panel.inputs;

  // Takes one vector of inputs, from input k on. Those past `count` are zero.
  auto multiply_vector = [&](uint64_t k, int64_t count) __attribute__((always_inline)) {
    const int64_t lane = k / A::kLaneInputs;
    Vec x_vectors[M];
    UNROLL for (int m = 0; m < M; m++) {
      x_vectors[m] = in_register(A::load_inputs(x + m * x_stride + lane, count));
    }
    UNROLL for (int n = 0; n < kPanelRows; n++) {
      float* saved = widened + lane * kPanelRows + n * kLanes;
      const bool is_saved = source == WeightSource::kSaved;
      const Vec weights = in_register(is_saved ? load(saved) : A::load_weights(rows[n] + k, count));
      if (source == WeightSource::kWidenAndSave) store(saved, weights);
      UNROLL for (int m = 0; m < M; m++) {
        lane_sums[m][n] = A::add_products(lane_sums[m][n], x_vectors[m], weights);
      }
    }
  };

  int64_t k = 0;
  if (source == WeightSource::kStream) {
    const bool non_temporal = kNonTemporalPrefetch;
    const int64_t tail_start = inputs / kInputsPerPrefetch * kInputsPerPrefetch;
    for (; k < tail_start; k += kInputsPerPrefetch) {
      UNROLL for (int n = 0; n < kPanelRows; n++) prefetch_ahead(rows[n] + k, non_temporal);
      UNROLL for (int i = 0; i < kInputsPerPrefetch; i += kVecInputs) multiply_vector(k + i, kVecInputs);
    }
  } else {
    const int64_t tail_start = inputs / kVecInputs * kVecInputs;
    // This tile takes every register, so GCC would spill some if it unrolled the loop.
    NO_UNROLL for (; k < tail_start; k += kVecInputs) {
      prefetch_to_l1(upcoming + k);
      multiply_vector(k, kVecInputs);
    }
  }
  for (; k < inputs; k += kVecInputs) multiply_vector(k, inputs - k);

  UNROLL for (int m = 0; m < M; m++) {
    float* row_sums = sums + m * kTaskColumns;
    const Vec4 earlier_blocks = load_as<Vec4>(row_sums);
    const Vec4 this_block = sum_each(lane_sums[m][0], lane_sums[m][1], lane_sums[m][2], lane_sums[m][3]);
    store(row_sums, earlier_blocks + this_block);
  }
}

// Which rows of a matrix a task takes, and so which columns of the output it computes. Some may lie past the end of
// the matrix: for those the last row is read again, and the result is never stored.
struct Columns {
  int64_t first;
  int64_t panel_step;  // from one panel to the next
  int64_t row_step;    // from one row of a panel to the next

  // The column of the output to which a task's nth column of sums belongs.
  int64_t operator[](int n) const {
    const int panel = n / kPanelRows;
    const int row = n % kPanelRows;
    return first + panel * panel_step + row * row_step;
  }
};

// Memory delivers several long streams faster than one. So if `interleaved`, a panel takes one row from each quarter
// of the matrix, and consecutive panels go on through the four quarters in step. Otherwise a task's rows are adjacent.
INLINE Columns choose_columns(const Matrix& matrix, int64_t group, bool interleaved) {
  if (!interleaved) return {group * kTaskColumns, kPanelRows, 1};
  const int64_t quarter = column_groups(matrix) * kTaskPanels;
  return {group * kTaskPanels, 1, quarter};
}

// Adds x W^T, for one task's columns, to sums[rows][kTaskColumns]. A is the arithmetic.
template <class A>
void multiply_stored(const Matrix& matrix, Columns columns, int64_t inputs, const float* x, int64_t x_stride,
                     int64_t rows, float* sums) {
  using W = typename A::Weight;
  constexpr int kBlockInputs = kBlockVecs * kLanes * A::kLaneInputs;
  alignas(kCacheLineBytes) float widened[kPanelRows * kBlockVecs * kLanes];

  // The panel that starts at the task's nth column and at input k.
  auto panel_at = [&](int n, int64_t k) {
    Panel<W> panel{{}, std::min<int64_t>(kBlockInputs, inputs - k), widened};
    for (int i = 0; i < kPanelRows; i++) {
      const int64_t row = std::min(columns[n + i], matrix.rows - 1);
      panel.rows[i] = static_cast<const W*>(matrix.data) + row * matrix.stride + k;
    }
    return panel;
  };

  // With a single tile of rows, memory is the limit, so each row of weights is read from end to end.
  if (rows <= kTileRows) {
    for (int n = 0; n < kTaskColumns; n += kPanelRows) {
      for (int64_t k = 0; k < inputs; k += kBlockInputs) {
        with_constant<kTileRows>(rows, [&](auto height) {
          const float* block_x = x + k / A::kLaneInputs;
          multiply_tile<A, height(), WeightSource::kStream, W>(panel_at(n, k), block_x, x_stride, sums + n, nullptr);
        });
      }
    }
    return;
  }

  // The panel that the loops below visit next. After the last one comes the first of the next task.
  auto panel_after = [&](int n, int64_t k) __attribute__((always_inline)) {
    if (n + kPanelRows < kTaskColumns) return panel_at(n + kPanelRows, k);
    if (k + kBlockInputs < inputs) return panel_at(0, k + kBlockInputs);
    return panel_at(kTaskColumns, 0);
  };

  // With several tiles, arithmetic is the limit, so all panels use one block of x while it is in the cache.
  const int64_t tiles = ceil_div(rows, kTileRows);
  for (int64_t k = 0; k < inputs; k += kBlockInputs) {
    const float* block_x = x + k / A::kLaneInputs;
    for (int n = 0; n < kTaskColumns; n += kPanelRows) {
      const Panel<W> panel = panel_at(n, k);
      const Panel<W> next = panel_after(n, k);
      // Tile i prefetches row i of the next panel while it works. Rows that have no tile are prefetched here.
      for (int64_t i = tiles; i < kPanelRows; i++) {
        for (int64_t at = 0; at < next.inputs; at += kInputsPerPrefetch) prefetch_to_l1(next.rows[i] + at);
      }

      multiply_tile<A, kTileRows, WeightSource::kWidenAndSave>(panel, block_x, x_stride, sums + n, next.rows[0]);

      int64_t row = kTileRows;
      for (int64_t tile = 1; row < rows; tile++) {
        // The remaining rows are shared evenly, because a last tile of one row would be as slow as one of two.
        const int64_t tile_rows = ceil_div(rows - row, tiles - tile);
        with_constant<kTileRows>(tile_rows, [&](auto height) {
          const float* tile_x = block_x + row * x_stride;
          float* tile_sums = sums + row * kTaskColumns + n;
          const W* upcoming = next.rows[std::min<int64_t>(tile, kPanelRows - 1)];
          multiply_tile<A, height(), WeightSource::kSaved>(panel, tile_x, x_stride, tile_sums, upcoming);
        });
        row += tile_rows;
      }
    }
  }
}

// A new type of weights also needs a load() for each set in simd.h.
inline void multiply_floats(const Matrix& matrix, Columns columns, int64_t inputs, const float* x, int64_t rows,
                            float* sums) {
  auto multiply = multiply_stored<Widening<float>>;
  if (matrix.type == kBfloat16) multiply = multiply_stored<Widening<Bf16>>;
  if (matrix.type == kFloat16) multiply = multiply_stored<Widening<Fp16>>;
  multiply(matrix, columns, inputs, x, inputs, rows, sums);
}

#if defined(HAS_BF16_DOT)

// In pairs, from one rounded row to the next. A vector more keeps the rows from meeting in one set of the cache.
INLINE int64_t pairs_stride(int64_t inputs) { return (ceil_div(inputs, 2 * kLanes) + 1) * kLanes; }

inline const void* rounded_pairs(const Linear& op, const float* x, int64_t rows, Scratch& scratch) {
  const int64_t stride = pairs_stride(op.inputs);
  float* pairs = scratch.take<float>(rows * stride);
  for_each_row(op, rows, [&](int64_t row) { round_to_bf16(x + row * op.inputs, op.inputs, pairs + row * stride); });
  return pairs;
}

inline void multiply_pairs(const Matrix& matrix, Columns columns, int64_t inputs, const float* pairs, int64_t rows,
                           float* sums) {
  multiply_stored<Bf16Pairs>(matrix, columns, inputs, pairs, pairs_stride(inputs), rows, sums);
}

#endif
