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
constexpr int kTaskPanels = 8;
constexpr int kTaskCols = kTaskPanels * kPanel;
constexpr int kTaskRows = 60;    // rows of x per task: a block of them stays in the L2 cache
constexpr int kRun = 32;         // inputs between prefetches: a cache line of 16-bit weights

// Each weight is read once, and would only push the interpreter out of the cache. On AMD's cores a non-temporal
// prefetch avoids that for free. On Intel's it halves the bandwidth, so they and all others prefetch into L2.
#if defined(__x86_64__)
const bool kBypassCache = (__builtin_cpu_init(), __builtin_cpu_is("amd"));
#else
constexpr bool kBypassCache = false;
#endif

INLINE void prefetch_stream(const void* reading, bool bypass) {
  if (bypass) return __builtin_prefetch(static_cast<const char*>(reading) + 768, 0, 0);
  __builtin_prefetch(static_cast<const char*>(reading) + 2048, 0, 2);
}

// With many rows of x, the first tile keeps the widened weights and the others reuse them.
enum class Source { kWeights, kWeightsKept, kKept };

template <class W>
struct Panel {
  const W* rows[kPanel];
  int64_t depth;
  float* kept;
};

// Adds the products of M rows of x with a panel to sums[M][kTaskCols], and prefetches from `next` on.
template <class W, int M, Source source>
INLINE void multiply_tile(const Panel<W>& panel, const float* x, int64_t stride, float* sums, const W* next) {
  Vec acc[M][kPanel] = {};
  const W* rows[kPanel] = {panel.rows[0], panel.rows[1], panel.rows[2], panel.rows[3]};
  float* const kept = panel.kept;
  const int64_t depth = panel.depth;
  auto step = [&](int64_t k, int64_t count) __attribute__((always_inline)) {
    Vec in[M];
    UNROLL for (int m = 0; m < M; m++) in[m] = in_register(load_some(x + m * stride + k, count));
    UNROLL for (int n = 0; n < kPanel; n++) {
      float* slot = kept + k * kPanel + n * kLanes;
      Vec weight = in_register(source == Source::kKept ? load(slot) : load_some(rows[n] + k, count));
      if (source == Source::kWeightsKept) store(slot, weight);
      UNROLL for (int m = 0; m < M; m++) acc[m][n] = mul_add(in[m], weight, acc[m][n]);
    }
  };
  int64_t k = 0;
  if (source == Source::kWeights) {
    const bool bypass = kBypassCache;
    for (const int64_t whole = depth / kRun * kRun; k < whole; k += kRun) {
      UNROLL for (int n = 0; n < kPanel; n++) prefetch_stream(rows[n] + k, bypass);
      UNROLL for (int i = 0; i < kRun; i += kLanes) step(k + i, kLanes);
    }
  } else {
    // Not unrolled: this tile takes every register, and GCC then spills.
    _Pragma("GCC unroll 1") for (const int64_t whole = depth / kLanes * kLanes; k < whole; k += kLanes) {
      __builtin_prefetch(next + k);
      step(k, kLanes);
    }
  }
  for (; k < depth; k += kLanes) step(k, depth - k);
  UNROLL for (int m = 0; m < M; m++) {
    float* to = sums + m * kTaskCols;
    store(to, load_as<Vec4>(to) + sum_each(acc[m][0], acc[m][1], acc[m][2], acc[m][3]));
  }
}

// Which outputs a task computes: sum number n * kPanel + i is output first + n * along + i * across.
struct Columns {
  int64_t first, along, across;

  int64_t operator[](int sum) const { return first + sum / kPanel * along + sum % kPanel * across; }
};

template <class W>
void multiply_task(const Matrix& matrix, Columns columns, const float* x, int64_t inputs, int64_t rows, float* sums) {
  alignas(64) float kept[kPanel * kDepth];
  auto panel_at = [&](int n, int64_t k) {
    Panel<W> panel{{}, std::min<int64_t>(kDepth, inputs - k), kept};
    for (int i = 0; i < kPanel; i++)  // past the last row it is read again, and the result ignored
      panel.rows[i] = static_cast<const W*>(matrix.data) + std::min(columns[n + i], matrix.rows - 1) * matrix.stride + k;
    return panel;
  };
  if (rows <= kTileRows) {  // bound by memory: read each weight row from end to end
    for (int n = 0; n < kTaskCols; n += kPanel)
      for (int64_t k = 0; k < inputs; k += kDepth)
        with_constant<kTileRows>(rows, [&](auto m) {
          multiply_tile<W, m(), Source::kWeights>(panel_at(n, k), x + k, inputs, sums + n, nullptr);
        });
    return;
  }
  // Bound by arithmetic: stay on one block of x. Each tile prefetches a row of the next panel meanwhile.
  const int64_t tiles = ceil_div(rows, kTileRows);
  for (int64_t k = 0; k < inputs; k += kDepth) {
    for (int n = 0; n < kTaskCols; n += kPanel) {
      const Panel<W> panel = panel_at(n, k);
      const Panel<W> next = n + kPanel < kTaskCols ? panel_at(n + kPanel, k)
                            : k + kDepth < inputs  ? panel_at(0, k + kDepth)
                                                   : panel_at(kTaskCols, 0);
      for (int64_t i = tiles; i < kPanel; i++)
        for (int64_t at = 0; at < next.depth; at += kRun) __builtin_prefetch(next.rows[i] + at);
      multiply_tile<W, kTileRows, Source::kWeightsKept>(panel, x + k, inputs, sums + n, next.rows[0]);
      for (int64_t tile = 1, row = kTileRows; row < rows; tile++) {
        const int64_t count = ceil_div(rows - row, tiles - tile);  // a last tile of one row would be as slow as two
        with_constant<kTileRows>(count, [&](auto m) {
          multiply_tile<W, m(), Source::kKept>(panel, x + row * inputs + k, inputs, sums + row * kTaskCols + n,
                                               next.rows[std::min<int64_t>(tile, kPanel - 1)]);
        });
        row += count;
      }
    }
  }
}

inline void multiply(const Matrix& matrix, Columns columns, const float* x, int64_t inputs, int64_t rows, float* sums) {
  std::fill_n(sums, rows * kTaskCols, 0.0f);
  auto typed = matrix.type == kBfloat16  ? multiply_task<Bf16>
               : matrix.type == kFloat16 ? multiply_task<Fp16>
               : matrix.type == kInt8    ? multiply_task<int8_t>
                                         : multiply_task<float>;
  typed(matrix, columns, x, inputs, rows, sums);
  if (!matrix.scales && !matrix.bias) return;
  for (int n = 0; n < kTaskCols; n++) {
    const int64_t column = std::min(columns[n], matrix.rows - 1);
    const float scale = matrix.scales ? matrix.scales[column] : 1, bias = matrix.bias ? matrix.bias[column] : 0;
    for (int64_t row = 0; row < rows; row++) sums[row * kTaskCols + n] = sums[row * kTaskCols + n] * scale + bias;
  }
}

// Computes the `group`th set of kTaskCols outputs for up to kTaskRows rows.
inline void linear_task(const Linear& op, int64_t group, const float* x, float* out, int64_t rows) {
  const Matrix* part = op.parts;
  for (; group >= ceil_div(part->rows, kTaskCols); part++) {
    group -= ceil_div(part->rows, kTaskCols);
    out += part->rows;
  }
  // Memory delivers several long streams faster than one, so few rows of x read each quarter of a matrix in step.
  const bool in_quarters = rows <= 3 * kTileRows;
  const Columns columns = in_quarters ? Columns{group * kTaskPanels, 1, ceil_div(part->rows, kTaskCols) * kTaskPanels}
                                      : Columns{group * kTaskCols, kPanel, 1};
  alignas(64) float sums[kTaskRows * kTaskCols], factors[kTaskRows * kTaskCols];
  multiply(*part, columns, x, op.inputs, rows, sums);
  if (op.gated) multiply(op.parts[1], columns, x, op.inputs, rows, factors);
  for (int64_t at = 0; op.activation && at < rows * kTaskCols; at += kLanes) {
    Vec value = activate(load(sums + at), op.activation);
    store(sums + at, op.gated ? value * load(factors + at) : value);
  }
  for (const float* row = sums; row < sums + rows * kTaskCols; row += kTaskCols, out += op.outputs) {
    if (!in_quarters) {
      std::copy_n(row, std::min<int64_t>(kTaskCols, part->rows - columns.first), out + columns.first);
      continue;
    }
    UNROLL for (int n = 0; n < kTaskCols; n++)
      if (columns[n] < part->rows) out[columns[n]] = row[n];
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
