// out = activation(x W^T + bias), reading W where it lies, in its stored type, with sums in fp32.
//
// Every output is summed in one order, whatever the number of rows or threads: lane by lane along a block of
// kDepth inputs, then across lanes, then block after block. Tiling only decides when a sum is computed.
#pragma once

#include "activation.h"
#include "simd.h"
#include "team.h"

enum WeightType : int64_t { kFloat32, kBfloat16, kFloat16, kInt8 };

struct Matrix {
  const void* data;
  const float* bias;    // may be null
  const float* scales;  // null unless the type is int8
  int64_t type, rows, stride;
};

struct Linear {
  const Team* team;
  Matrix parts[3];  // their outputs stand side by side; if gated, activation(first) * second
  int64_t part_count, inputs, outputs, activation, gated;
};

constexpr int kPanel = 4;        // weight rows read at once
constexpr int kDepth = 1024;     // inputs per block: a widened panel stays in the L1 cache
constexpr int kTaskCols = 32;    // outputs per task
constexpr int kTaskRows = 60;    // rows of x per task: a block of them stays in the L2 cache
constexpr int kRun = 32;         // inputs between prefetches: a cache line of 16-bit weights

// With many rows of x, the first tile keeps the widened weights and the others reuse them.
enum class Source { kWeights, kWeightsKept, kKept };

template <class W>
struct Panel {
  const W* rows[kPanel];
  int64_t depth;
  int64_t ahead;  // distance in elements to the weights that are needed next
  float* kept;
};

// Adds the products of M rows of x with a panel to sums[M][kTaskCols], prefetching for rows [first, last).
template <class W, int M, Source source>
INLINE void multiply_tile(const Panel<W>& panel, const float* x, int64_t stride, float* sums, int first, int last) {
  Vec acc[M][kPanel] = {};
  const W* rows[kPanel] = {panel.rows[0], panel.rows[1], panel.rows[2], panel.rows[3]};
  float* const kept = panel.kept;
  const int64_t depth = panel.depth, ahead = panel.ahead;
  auto step = [&](int64_t k, int64_t count) __attribute__((always_inline)) {
    Vec in[M];
    UNROLL for (int m = 0; m < M; m++) {
      in[m] = load_some(x + m * stride + k, count);
    }
    UNROLL for (int n = 0; n < kPanel; n++) {
      float* slot = kept + k * kPanel + n * kLanes;
      Vec weight = source == Source::kKept ? load(slot) : load_some(rows[n] + k, count);
      if (source == Source::kWeightsKept) store(slot, weight);
      UNROLL for (int m = 0; m < M; m++) acc[m][n] = mul_add(in[m], weight, acc[m][n]);
    }
  };
  int64_t k = 0;
  for (; k + kRun <= depth; k += kRun) {
    for (int n = first; n < last; n++) __builtin_prefetch(panel.rows[n] + ahead + k, 0, 2);
    UNROLL for (int i = 0; i < kRun; i += kLanes) step(k + i, kLanes);
  }
  for (; k < depth; k += kLanes) step(k, depth - k);
  UNROLL for (int m = 0; m < M; m++) {
    float* to = sums + m * kTaskCols;
    store(to, load_as<Vec4>(to) + sum_each(acc[m][0], acc[m][1], acc[m][2], acc[m][3]));
  }
}

template <class W>
void multiply_panel(const Panel<W>& panel, const float* x, int64_t stride, int64_t rows, float* sums) {
  if (rows <= kTileRows) {
    return with_constant<kTileRows>(rows, [&](auto m) {
      multiply_tile<W, m(), Source::kWeights>(panel, x, stride, sums, 0, kPanel);
    });
  }
  // The first few tiles share the prefetching, so that memory is read while the arithmetic goes on.
  const int sharing = std::min<int64_t>(kPanel, ceil_div(rows, kTileRows));
  auto share = [&](int tile) { return std::min(kPanel, tile * kPanel / sharing); };
  multiply_tile<W, kTileRows, Source::kWeightsKept>(panel, x, stride, sums, 0, share(1));
  for (int tile = 1, row = kTileRows; row < rows; tile++, row += kTileRows) {
    with_constant<kTileRows>(rows - row, [&](auto m) {
      multiply_tile<W, m(), Source::kKept>(panel, x + row * stride, stride, sums + row * kTaskCols, share(tile),
                                           share(tile + 1));
    });
  }
}

// sums[rows][kTaskCols] = x times the weight rows from `col` on.
template <class W>
void multiply_task(const Matrix& matrix, int64_t col, const float* x, int64_t inputs, int64_t rows, float* sums) {
  alignas(64) float kept[kPanel * kDepth];
  const int64_t cols = std::min<int64_t>(kTaskCols, matrix.rows - col);
  auto run = [&](int64_t n, int64_t k) {
    Panel<W> panel{{}, std::min<int64_t>(kDepth, inputs - k), kPanel * matrix.stride, kept};
    for (int i = 0; i < kPanel; i++)  // past the last row it is read again, and the result ignored
      panel.rows[i] = static_cast<const W*>(matrix.data) + (col + std::min(n + i, cols - 1)) * matrix.stride + k;
    multiply_panel(panel, x + k, inputs, rows, sums + n);
  };
  if (rows <= kTileRows) {  // bound by memory: read the weights in order
    for (int64_t n = 0; n < cols; n += kPanel)
      for (int64_t k = 0; k < inputs; k += kDepth) run(n, k);
  } else {  // bound by arithmetic: stay on one block of x
    for (int64_t k = 0; k < inputs; k += kDepth)
      for (int64_t n = 0; n < cols; n += kPanel) run(n, k);
  }
}

inline void multiply(const Matrix& matrix, int64_t col, const float* x, int64_t inputs, int64_t rows, float* sums) {
  std::fill_n(sums, rows * kTaskCols, 0.0f);
  auto typed = matrix.type == kBfloat16  ? multiply_task<Bf16>
               : matrix.type == kFloat16 ? multiply_task<Fp16>
               : matrix.type == kInt8    ? multiply_task<int8_t>
                                         : multiply_task<float>;
  typed(matrix, col, x, inputs, rows, sums);
  const int64_t cols = std::min<int64_t>(kTaskCols, matrix.rows - col);
  for (float* row = sums; row < sums + rows * kTaskCols; row += kTaskCols) {
    if (matrix.scales)
      for (int64_t n = 0; n < cols; n++) row[n] *= matrix.scales[col + n];
    if (matrix.bias)
      for (int64_t n = 0; n < cols; n++) row[n] += matrix.bias[col + n];
  }
}

// Computes the `group`th run of kTaskCols outputs for up to kTaskRows rows.
inline void linear_task(const Linear& op, int64_t group, const float* x, float* out, int64_t rows) {
  const Matrix* part = op.parts;
  for (; group >= ceil_div(part->rows, kTaskCols); part++) {
    group -= ceil_div(part->rows, kTaskCols);
    out += part->rows;
  }
  const int64_t col = group * kTaskCols, cols = std::min<int64_t>(kTaskCols, part->rows - col);
  alignas(64) float sums[kTaskRows * kTaskCols], factors[kTaskRows * kTaskCols];
  multiply(*part, col, x, op.inputs, rows, sums);
  if (op.gated) multiply(op.parts[1], col, x, op.inputs, rows, factors);
  for (int64_t row = 0; row < rows; row++) {
    for (int64_t n = 0; n < cols; n += kLanes) {
      Vec value = activate(load(sums + row * kTaskCols + n), op.activation);
      if (op.gated) value *= load(factors + row * kTaskCols + n);
      store_some(out + row * op.outputs + col + n, value, cols - n);
    }
  }
}

inline void linear(const Linear& op, const float* x, float* out, int64_t rows) {
  int64_t groups = 0;
  for (int64_t i = 0; i < (op.gated ? 1 : op.part_count); i++) groups += ceil_div(op.parts[i].rows, kTaskCols);
  const int64_t blocks = ceil_div(rows, kTaskRows);
  const int64_t block_rows = ceil_div(ceil_div(rows, blocks), kTileRows) * kTileRows;
  // Long runs of tasks keep the prefetching unbroken; the short ones at the end even out a delayed thread.
#pragma omp parallel for num_threads(op.team->threads) schedule(guided)
  for (int64_t task = 0; task < blocks * groups; task++) {
    const int64_t row = task / groups * block_rows;
    linear_task(op, task % groups, x + row * op.inputs, out + row * op.outputs, std::min(block_rows, rows - row));
    op.team->advance();
  }
}
