// The two thin products of a LoRA term: down from x to the term's rank, and from there up to the outputs.
//
// Order of summation: going down, each lane sums its own products in order, and sum_each() then joins the lanes. Going
// up, a column's products are summed in order from zero, and that sum is added to the column.
#pragma once

#include <vector>

#include "floats.h"

// One adapter's term for one matrix. Its scale is part of the weights.
struct LowRank {
  const void* a;  // [rank][inputs]
  const void* b;  // [panel][rank][kTaskColumns], where a panel is so many outputs, and the last is padded
  int64_t rank;   // a multiple of kStreams; 0 if the adapter leaves the matrix alone
  int64_t type;   // kFloat32 or kBfloat16
};

// A term with some of the rows to which it applies.
struct TermRows {
  const LowRank* term;
  int64_t part;  // which matrix of the layer
  const int32_t* rows;  // in ascending order
  int64_t count;
  int64_t first_inner;  // where its [count][rank] results of the way down begin
};

// inner[M][kStreams] = x A^T, for kStreams rows of A. It asks for the next so many meanwhile.
template <class W, int M>
NO_INLINE void multiply_down(const W* a, const Inputs& x, const int32_t* rows, float* inner, int64_t inner_stride) {
  const int64_t width = x.width;
  const float* inputs[M];
  UNROLL for (int m = 0; m < M; m++) inputs[m] = x[rows[m]];
  Vec sums[M][kStreams] = {};
  auto multiply_load = [&](int64_t k, int64_t count) __attribute__((always_inline)) {
    Vec weights[kStreams];
    UNROLL for (int n = 0; n < kStreams; n++) weights[n] = in_register(load_padded(a + n * width + k, count));
    UNROLL for (int m = 0; m < M; m++) {
      const Vec row = in_register(load_padded(inputs[m] + k, count));
      UNROLL for (int n = 0; n < kStreams; n++) sums[m][n] = mul_add(row, weights[n], sums[m][n]);
    }
  };

  int64_t k = 0;
  NO_UNROLL for (; k + kLanes <= width; k += kLanes) {
    const char* upcoming = reinterpret_cast<const char*>(a + kStreams * (width + k));
    UNROLL for (size_t at = 0; at < kStreams * kLanes * sizeof(W); at += kCacheLineBytes) prefetch_to_l2(upcoming + at);
    multiply_load(k, kLanes);
  }
  if (k < width) multiply_load(k, width - k);
  UNROLL for (int m = 0; m < M; m++) {
    store(inner + m * inner_stride, sum_each(sums[m][0], sums[m][1], sums[m][2], sums[m][3]));
  }
}

// Adds inner[M][rank] B^T, for one panel of B, to those rows of a task's sums. It asks for the next panel meanwhile.
template <class W, int M>
NO_INLINE void multiply_up(const W* panel, int64_t rank, const float* inner, const int32_t* rows, int64_t first_row,
                           float* task_sums) {
  constexpr int kVectors = 2;
  NO_UNROLL for (int first = 0; first < kTaskColumns; first += kVectors * kLanes) {
    Vec sums[M][kVectors] = {};
    NO_UNROLL for (int64_t r = 0; r < rank; r++) {
      const W* from = panel + r * kTaskColumns + first;
      Vec weights[kVectors];
      UNROLL for (int v = 0; v < kVectors; v++) {
        if (v * kLanes * sizeof(W) % kCacheLineBytes == 0) prefetch_to_l2(from + rank * kTaskColumns + v * kLanes);
        weights[v] = in_register(load(from + v * kLanes));
      }
      UNROLL for (int m = 0; m < M; m++) {
        const Vec value = splat(inner[m * rank + r]);
        UNROLL for (int v = 0; v < kVectors; v++) sums[m][v] = mul_add(value, weights[v], sums[m][v]);
      }
    }
    UNROLL for (int m = 0; m < M; m++) {
      float* to = task_sums + (rows[m] - first_row) * kTaskColumns + first;
      UNROLL for (int v = 0; v < kVectors; v++) store(to + v * kLanes, load(to + v * kLanes) + sums[m][v]);
    }
  }
}

template <class W>
void go_down(const TermRows& use, const Inputs& x, float* all_inner) {
  const int64_t rank = use.term->rank;
  const RowTiles tiles(use.count, kTileRows);
  for (int64_t r = 0; r < rank; r += kStreams) {
    const W* a = static_cast<const W*>(use.term->a) + r * x.width;
    tiles.for_each<kTileRows>([&](int64_t row, auto height) {
      multiply_down<W, height()>(a, x, use.rows + row, all_inner + use.first_inner + row * rank + r, rank);
    });
  }
}

// An interleaved task takes so many adjacent columns from each of its streams.
constexpr int kRunColumns = kTaskColumns / kStreams;

// The panel of B for a task's columns. For an interleaved task it is put together, with one run after another.
template <class W>
const W* panel_for(const LowRank& term, const Task& task) {
  const W* b = static_cast<const W*>(term.b);
  const int64_t panel_size = term.rank * kTaskColumns;
  if (task.columns.are_adjacent()) return b + task.panel() * panel_size;

  static thread_local Scratch scratch;
  W* const panel = scratch.take<W>(panel_size);
  for (int stream = 0; stream < kStreams; stream++) {
    const int64_t column = task.columns[stream];
    const W* run = b + column / kTaskColumns * panel_size + column % kTaskColumns;
    for (int64_t at = 0; at < panel_size; at += kTaskColumns) {
      prefetch_to_l2(run + at + panel_size);
      std::memcpy(panel + at + stream * kRunColumns, run + at, kRunColumns * sizeof(W));
    }
  }
  return panel;
}

// Adds the term to sums[task.rows][kTaskColumns], whose columns are in the order of panel_for().
template <class W>
void go_up(const TermRows& use, const float* all_inner, const Task& task, float* sums) {
  const int32_t* first = std::lower_bound(use.rows, use.rows + use.count, task.first_row);
  const int32_t* end = std::lower_bound(first, use.rows + use.count, task.first_row + task.rows);
  if (first == end) return;
  const int64_t rank = use.term->rank;
  const W* panel = panel_for<W>(*use.term, task);
  const float* inner = all_inner + use.first_inner + (first - use.rows) * rank;
  RowTiles(end - first, kTileRows).for_each<kTileRows>([&](int64_t row, auto height) {
    multiply_up<W, height()>(panel, rank, inner + row * rank, first + row, task.first_row, sums);
  });
}

// All the terms of one layer in one step, once they have gone down.
struct Terms {
  const std::vector<TermRows>& uses;
  const float* inner;

  // Adds those of one matrix to a task's sums.
  void add(int64_t part, const Task& task, float* sums) const {
    if (task.columns.are_adjacent()) return add_by_panel(part, task, sums);
    float by_run[kMostStreamedRows][kTaskColumns] = {};
    add_by_panel(part, task, by_run[0]);
    for (int64_t row = 0; row < task.rows; row++, sums += kTaskColumns) {
      for (int n = 0; n < kTaskColumns; n++) sums[n] += by_run[row][n % kStreams * kRunColumns + n / kStreams];
    }
  }

  void add_by_panel(int64_t part, const Task& task, float* sums) const {
    for (const TermRows& use : uses) {
      if (use.part == part) (use.term->type == kFloat32 ? go_up<float> : go_up<Bf16>)(use, inner, task, sums);
    }
  }
};
