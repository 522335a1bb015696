// out = activation(x W^T + bias), reading W where it lies, in its stored type, with sums in float32.
//
// x is [rows][inputs], W is [outputs][inputs] and out is [rows][outputs], so a row of W gives a column of out.
// The work is cut up like this, from large to small:
//   task   up to kTaskRows rows of x and kTaskColumns rows of W, over all inputs. A task belongs to one thread.
//   panel  kPanelRows rows of W, over one block of up to kBlockInputs inputs.
//   tile   a panel and up to kTileRows rows of x. The sums of a tile stay in registers.
//
// Order of summation: lane by lane along a block of inputs, then across the lanes, then block after block. It is the
// same for any number of rows or threads. The tiling may decide when a sum is computed, and must never decide how.
#pragma once

#include "activation.h"
#include "simd.h"
#include "thread_pool.h"

enum WeightType : int64_t { kFloat32, kBfloat16, kFloat16, kInt8 };

struct Matrix {
  const void* data;     // [rows][stride] elements, of which each row uses the first Linear::inputs
  const float* bias;    // [rows], or null
  const float* scales;  // [rows] if the type is int8, else null
  int64_t type;         // a WeightType
  int64_t rows;
  int64_t stride;
};

// Up to three matrices that take the same x, such as those for query, key and value. Their outputs stand side by side.
// If `gated`, there are two of one shape and an activation, and the output is activation(first) * second.
struct Linear {
  const ThreadPool* thread_pool;
  Matrix parts[3];
  int64_t part_count;
  int64_t inputs;
  int64_t outputs;
  int64_t activation;  // an Activation
  int64_t gated;
};

constexpr int kPanelRows = 4;       // as many as sum_each() reduces at once
constexpr int kBlockInputs = 1024;  // a widened panel stays in the L1 cache; this is part of the order of summation
constexpr int kTaskPanels = 8;
constexpr int kTaskColumns = kTaskPanels * kPanelRows;
constexpr int kTaskRows = 60;  // one block of inputs of these rows stays in the L2 cache
constexpr int kInputsPerPrefetch = kCacheLineBytes / sizeof(Bf16);
// Up to this many rows of x, a task takes its weights from four distant places; see choose_columns().
constexpr int kMaxInterleavedRows = 3 * kTileRows;

static_assert(kTaskRows % kTileRows == 0, "linear() rounds the rows of a task up to whole tiles");

// Each weight is read once, and would only push the interpreter out of the cache. On AMD's cores a non-temporal
// prefetch avoids that for free. On Intel's it halves the bandwidth, so they and all others prefetch into L2.
inline bool prefers_non_temporal_prefetch() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

const bool kNonTemporalPrefetch = prefers_non_temporal_prefetch();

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
  // The panel as float32, in the order in which a tile reads it: [vector of inputs][kPanelRows][kLanes].
  float* widened;
};

// Adds the products of M rows of x with a panel to the first kPanelRows columns of sums[M][kTaskColumns].
// Unless it streams, it meanwhile prefetches `upcoming`, which is a row of the next panel.
template <class W, int M, WeightSource source>
INLINE void multiply_tile(const Panel<W>& panel, const float* x, int64_t x_stride, float* sums, const W* upcoming) {
  Vec lane_sums[M][kPanelRows] = {};
  // The compiler keeps these copies in registers. The panel's own fields it would read again after each store.
  const W* rows[kPanelRows] = {panel.rows[0], panel.rows[1], panel.rows[2], panel.rows[3]};
  float* const widened = panel.widened;
  const int64_t inputs = panel.inputs;

  // Takes one vector of inputs, from input k on. Lanes past `count` are zero.
  auto multiply_vector = [&](int64_t k, int64_t count) __attribute__((always_inline)) {
    Vec x_vectors[M];
    UNROLL for (int m = 0; m < M; m++) {
      x_vectors[m] = in_register(load_padded(x + m * x_stride + k, count));
    }
    UNROLL for (int n = 0; n < kPanelRows; n++) {
      float* saved = widened + k * kPanelRows + n * kLanes;
      const Vec weights = in_register(source == WeightSource::kSaved ? load(saved) : load_padded(rows[n] + k, count));
      if (source == WeightSource::kWidenAndSave) store(saved, weights);
      UNROLL for (int m = 0; m < M; m++) {
        lane_sums[m][n] = mul_add(x_vectors[m], weights, lane_sums[m][n]);
      }
    }
  };

  int64_t k = 0;
  if (source == WeightSource::kStream) {
    const bool non_temporal = kNonTemporalPrefetch;
    const int64_t tail_start = inputs / kInputsPerPrefetch * kInputsPerPrefetch;
    for (; k < tail_start; k += kInputsPerPrefetch) {
      UNROLL for (int n = 0; n < kPanelRows; n++) prefetch_ahead(rows[n] + k, non_temporal);
      UNROLL for (int i = 0; i < kInputsPerPrefetch; i += kLanes) multiply_vector(k + i, kLanes);
    }
  } else {
    const int64_t tail_start = inputs / kLanes * kLanes;
    // This tile takes every register, so GCC would spill some if it unrolled the loop.
    NO_UNROLL for (; k < tail_start; k += kLanes) {
      prefetch_to_l1(upcoming + k);
      multiply_vector(k, kLanes);
    }
  }
  for (; k < inputs; k += kLanes) multiply_vector(k, inputs - k);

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

// The number of tasks that stand side by side to cover a matrix.
INLINE int64_t column_groups(const Matrix& matrix) { return ceil_div(matrix.rows, kTaskColumns); }

// Memory delivers several long streams faster than one. So if `interleaved`, a panel takes one row from each quarter
// of the matrix, and consecutive panels go on through the four quarters in step. Otherwise a task's rows are adjacent.
INLINE Columns choose_columns(const Matrix& matrix, int64_t group, bool interleaved) {
  if (!interleaved) return {group * kTaskColumns, kPanelRows, 1};
  const int64_t quarter = column_groups(matrix) * kTaskPanels;
  return {group * kTaskPanels, 1, quarter};
}

// Adds x W^T, for one task's columns, to sums[rows][kTaskColumns]. W is the type in which the weights are stored.
template <class W>
void multiply_stored(const Matrix& matrix, Columns columns, const float* x, int64_t inputs, int64_t rows, float* sums) {
  alignas(kCacheLineBytes) float widened[kPanelRows * kBlockInputs];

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
          multiply_tile<W, height(), WeightSource::kStream>(panel_at(n, k), x + k, inputs, sums + n, nullptr);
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
    for (int n = 0; n < kTaskColumns; n += kPanelRows) {
      const Panel<W> panel = panel_at(n, k);
      const Panel<W> next = panel_after(n, k);
      // Tile i prefetches row i of the next panel while it works. Rows that have no tile are prefetched here.
      for (int64_t i = tiles; i < kPanelRows; i++) {
        for (int64_t at = 0; at < next.inputs; at += kInputsPerPrefetch) prefetch_to_l1(next.rows[i] + at);
      }

      multiply_tile<W, kTileRows, WeightSource::kWidenAndSave>(panel, x + k, inputs, sums + n, next.rows[0]);

      int64_t row = kTileRows;
      for (int64_t tile = 1; row < rows; tile++) {
        // The remaining rows are shared evenly, because a last tile of one row would be as slow as one of two.
        const int64_t tile_rows = ceil_div(rows - row, tiles - tile);
        with_constant<kTileRows>(tile_rows, [&](auto height) {
          const float* tile_x = x + row * inputs + k;
          float* tile_sums = sums + row * kTaskColumns + n;
          const W* upcoming = next.rows[std::min<int64_t>(tile, kPanelRows - 1)];
          multiply_tile<W, height(), WeightSource::kSaved>(panel, tile_x, inputs, tile_sums, upcoming);
        });
        row += tile_rows;
      }
    }
  }
}

// The instance of multiply_stored() for a WeightType. A new type also needs a load() for each set in simd.h.
INLINE auto multiplier_for(int64_t type) {
  if (type == kBfloat16) return multiply_stored<Bf16>;
  if (type == kFloat16) return multiply_stored<Fp16>;
  if (type == kInt8) return multiply_stored<int8_t>;
  return multiply_stored<float>;
}

// sums[rows][kTaskColumns] = x W^T * scales + bias, for one task's columns.
inline void multiply(const Matrix& matrix, Columns columns, const float* x, int64_t inputs, int64_t rows, float* sums) {
  std::fill_n(sums, rows * kTaskColumns, 0.0f);
  multiplier_for(matrix.type)(matrix, columns, x, inputs, rows, sums);
  if (!matrix.scales && !matrix.bias) return;

  for (int n = 0; n < kTaskColumns; n++) {
    const int64_t column = std::min(columns[n], matrix.rows - 1);
    const float scale = matrix.scales ? matrix.scales[column] : 1;
    const float bias = matrix.bias ? matrix.bias[column] : 0;
    for (int64_t row = 0; row < rows; row++) {
      float& sum = sums[row * kTaskColumns + n];
      sum = sum * scale + bias;
    }
  }
}

// Computes one group of columns for up to kTaskRows rows. Groups are numbered through all the parts in turn.
inline void linear_task(const Linear& op, int64_t group, const float* x, float* out, int64_t rows) {
  const Matrix* part = op.parts;
  while (group >= column_groups(*part)) {
    group -= column_groups(*part);
    out += part->rows;
    part++;
  }
  const bool interleaved = rows <= kMaxInterleavedRows;
  const Columns columns = choose_columns(*part, group, interleaved);

  alignas(kCacheLineBytes) float sums[kTaskRows * kTaskColumns];
  alignas(kCacheLineBytes) float second_sums[kTaskRows * kTaskColumns];
  multiply(*part, columns, x, op.inputs, rows, sums);
  if (op.gated) multiply(op.parts[1], columns, x, op.inputs, rows, second_sums);

  if (op.activation != kNone) {
    for (int64_t at = 0; at < rows * kTaskColumns; at += kLanes) {
      Vec value = activate(load(sums + at), op.activation);
      if (op.gated) value *= load(second_sums + at);
      store(sums + at, value);
    }
  }

  const float* const sums_end = sums + rows * kTaskColumns;
  for (const float* row_sums = sums; row_sums < sums_end; row_sums += kTaskColumns) {
    if (interleaved) {
      UNROLL for (int n = 0; n < kTaskColumns; n++) {
        if (columns[n] < part->rows) out[columns[n]] = row_sums[n];
      }
    } else {
      const int64_t count = std::min<int64_t>(kTaskColumns, part->rows - columns.first);
      std::copy_n(row_sums, count, out + columns.first);
    }
    out += op.outputs;
  }
}

inline void linear(const Linear& op, const float* x, float* out, int64_t rows) {
  // The two parts of a gated product share their columns, and one task computes both.
  const int64_t parts_side_by_side = op.gated ? 1 : op.part_count;
  int64_t groups = 0;
  for (int64_t i = 0; i < parts_side_by_side; i++) groups += column_groups(op.parts[i]);

  // The rows are cut into the fewest bands that fit a task. They are about equal, and rounded up to whole tiles.
  const int64_t bands = ceil_div(rows, kTaskRows);
  const int64_t band_rows = ceil_div(ceil_div(rows, bands), kTileRows) * kTileRows;

  op.thread_pool->parallel_for(bands * groups, Runs::kShrinking, [&](int64_t task) {
    const int64_t first_row = task / groups * band_rows;
    const int64_t group = task % groups;
    const int64_t task_rows = std::min(band_rows, rows - first_row);
    linear_task(op, group, x + first_row * op.inputs, out + first_row * op.outputs, task_rows);
  });
}
