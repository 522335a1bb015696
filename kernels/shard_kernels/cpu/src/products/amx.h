// The product with a bfloat16 matrix on Intel's tile unit (AMX), reading W where it lies.
//
// A tile is 16 lines of 64 bytes. One of W holds 32 inputs of 16 outputs, and one of x the same inputs of 16 rows, as
// [pair of inputs][row]. Their product is a tile of sums, as [output][row].
//
// Order of summation: the instruction's own within 32 inputs, and then in order. One row takes the same instruction.
#pragma once

#include "../dot.h"
#include "../scratch.h"
#include "matrix.h"

#if defined(HAS_AMX)

constexpr int kAmxLines = 16;
constexpr int kAmxInputs = 32;
constexpr int kAmxWords = kAmxLines * kAmxLines;

static_assert(kBandUnit % kAmxLines == 0 && kTaskColumns == 2 * kAmxLines, "a task is whole tiles, two of them wide");

// Linux gives a process the tile registers only if it asks. A sandbox may refuse, and then the vector product is used.
inline bool may_use_tiles() {
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  static const bool is_granted = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return is_granted;
}

// GCC's tile intrinsics do not tell it which memory they use.
INLINE void order_memory() { asm volatile("" ::: "memory"); }

// x as [tile of rows][tile of inputs][kAmxWords]. Rows past the last keep old values, whose sums are never read.
inline const void* rounded_tiles(const ThreadPool& thread_pool, const Matrix&, const Inputs& x, Scratch& scratch) {
  const int64_t input_tiles = ceil_div(x.width, kAmxInputs);
  const int64_t row_tiles = ceil_div(x.rows, kAmxLines);
  uint32_t* tiles = scratch.take<uint32_t>(row_tiles * input_tiles * kAmxWords);
  thread_pool.parallel_for(row_tiles, Runs::kShrinking, [&](int64_t row_tile) {
    const int64_t first_row = row_tile * kAmxLines;
    for (int64_t k = 0; k < x.width; k += kAmxInputs) {
      uint32_t* tile = tiles + (row_tile * input_tiles + k / kAmxInputs) * kAmxWords;
      for (int64_t row = 0; row < std::min<int64_t>(kAmxLines, x.rows - first_row); row++) {
        uint32_t pairs[kAmxLines];
        round_to_bf16(x[first_row + row] + k, std::min<int64_t>(kAmxInputs, x.width - k), pairs);
        for (int pair = 0; pair < kAmxLines; pair++) tile[pair * kAmxLines + row] = pairs[pair];
      }
    }
  });
  return tiles;
}

struct alignas(kCacheLineBytes) TileShapes {
  uint8_t palette = 1;
  uint8_t reserved[15] = {};
  uint16_t line_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t lines[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};

// Sets sums[rows][kTaskColumns] to x W^T, for one task's columns and its band of the rounded rows.
// Tiles 0 to 3 hold sums, 4 and 5 weights, and 6 and 7 inputs.
inline void multiply_tiles(const Task& task, float* sums) {
  const Matrix& matrix = *task.matrix;
  const int64_t first_column = task.columns.first;
  const int64_t inputs = task.inputs;
  const int64_t rows = task.rows;
  static const TileShapes shapes;
  _tile_loadconfig(&shapes);  // torch may have used this thread's tiles with other shapes
  const int64_t row_tile_words = ceil_div(inputs, kAmxInputs) * kAmxWords;
  const int64_t columns = std::min<int64_t>(kTaskColumns, matrix.rows - first_column);
  const Bf16* weights = static_cast<const Bf16*>(matrix.data) + first_column * matrix.stride;
  const Bf16* next_task = weights + kTaskColumns * matrix.stride;

  for (int64_t row = 0; row < rows; row += 2 * kAmxLines) {
    const bool has_two_tiles = rows - row > kAmxLines;
    const uint32_t* x = static_cast<const uint32_t*>(task.x) + (task.first_row + row) / kAmxLines * row_tile_words;
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (int64_t k = 0; k < inputs; k += kAmxInputs, x += kAmxWords) {
      const Bf16* block = weights + k;
      int64_t stride = matrix.stride;
      // At the matrix's edges, a copy keeps the loads inside it.
      alignas(kCacheLineBytes) Bf16 padded[kTaskColumns * kAmxInputs];
      const int64_t count = std::min<int64_t>(kAmxInputs, inputs - k);
      if (columns < kTaskColumns || count < kAmxInputs) {
        std::fill_n(padded, kTaskColumns * kAmxInputs, Bf16{});
        for (int64_t n = 0; n < columns; n++) std::copy_n(block + n * stride, count, padded + n * kAmxInputs);
        block = padded;
        stride = kAmxInputs;
      }
      if (row == 0) {
        for (int n = 0; n < kTaskColumns; n++) prefetch_to_l2(next_task + n * matrix.stride + k);
      }
      order_memory();
      _tile_loadd(4, block, stride * sizeof(Bf16));
      _tile_loadd(5, block + kAmxLines * stride, stride * sizeof(Bf16));
      _tile_loadd(6, x, kCacheLineBytes);
      _tile_dpbf16ps(0, 4, 6);
      _tile_dpbf16ps(1, 5, 6);
      if (has_two_tiles) {
        _tile_loadd(7, x + row_tile_words, kCacheLineBytes);
        _tile_dpbf16ps(2, 4, 7);
        _tile_dpbf16ps(3, 5, 7);
      }
      order_memory();
    }

    alignas(kCacheLineBytes) float by_column[kTaskColumns][2 * kAmxLines];
    _tile_stored(0, &by_column[0][0], sizeof by_column[0]);
    _tile_stored(1, &by_column[kAmxLines][0], sizeof by_column[0]);
    _tile_stored(2, &by_column[0][kAmxLines], sizeof by_column[0]);
    _tile_stored(3, &by_column[kAmxLines][kAmxLines], sizeof by_column[0]);
    order_memory();
    for (int64_t m = 0; m < std::min<int64_t>(2 * kAmxLines, rows - row); m++) {
      for (int n = 0; n < kTaskColumns; n++) sums[(row + m) * kTaskColumns + n] = by_column[n][m];
    }
  }
}

#endif
