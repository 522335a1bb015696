// The description of a linear layer, and how its product is cut into tasks.
//
// x is [rows][inputs], W is [outputs][inputs] and out is [rows][outputs], so a row of W gives a column of out.
// A task is a band of up to kTaskRows rows of x and kTaskColumns rows of W, over all inputs. It belongs to one thread.
#pragma once

#include "../simd.h"
#include "../thread_pool.h"

enum WeightType : int64_t { kFloat32, kBfloat16, kFloat16, kFloat8 };

// A quantised matrix. packed/scheme.py explains the numbers, and packed/weight.py their layout.
struct Packed {
  const uint32_t* codes;
  const void* scales;
  const int8_t* zeros;  // this and the next five may be null
  const void* minimums;
  const int8_t* multipliers;
  const int8_t* minimum_multipliers;
  const float* row_scales;
  const int32_t* order;
  int64_t width;
  int64_t bits;
  int64_t group;  // at most the width
  int64_t block;
  int64_t scale_type;  // a WeightType
  int64_t is_fp8;
  int64_t has_table;
  int8_t table[16];
};

struct Matrix {
  const void* data;      // [rows][stride] floats, of which each row uses the first Linear::inputs; or null
  const Packed* packed;  // if there is no data
  const float* bias;     // [rows], or null
  int64_t type;          // of the data; a WeightType
  int64_t rows;
  int64_t stride;
};

constexpr int kMaxParts = 3;

// Up to three matrices that take the same x, such as those for query, key and value. Their outputs stand side by side.
// If `gated`, there are two of one shape and an activation, and the output is activation(first) * second.
struct Linear {
  const ThreadPool* thread_pool;
  Matrix parts[kMaxParts];
  int64_t part_count;
  int64_t inputs;
  int64_t outputs;
  int64_t activation;  // an Activation
  int64_t gated;
  int64_t rounds_inputs;  // whether x may be rounded to what the dot-product instructions take
};

// The rows of x that a product takes, before it has prepared them.
struct Inputs {
  const float* data;
  int64_t rows;
  int64_t width;
  int64_t stride;                  // from one row of the data to the next
  const int32_t* picks = nullptr;  // which rows of the data they are; by default the first ones

  const float* operator[](int64_t row) const { return data + (picks ? picks[row] : row) * stride; }

  bool is_contiguous() const { return !picks && stride == width; }
};

constexpr int kTaskColumns = 32;  // also PANEL in packed/scheme.py
constexpr int kStreams = 4;       // rows of W that the product with a few rows of x reads side by side
constexpr int kTaskRows = 240;
constexpr int kBandUnit = 48;  // a band starts at a multiple of this, which is whole tiles for every product

// Which rows of a matrix a task takes, and so which columns of the output it computes, in sets of kStreams.
struct Columns {
  int64_t first;
  int64_t set_step;  // from one set to the next
  int64_t row_step;  // within a set

  // The column of the output to which a task's nth column of sums belongs.
  int64_t operator[](int n) const { return first + n / kStreams * set_step + n % kStreams * row_step; }

  bool are_adjacent() const { return row_step == 1; }
};

struct Task {
  const Matrix* matrix;
  Columns columns;
  const void* x;  // all rows, as the matrix's product has prepared them
  int64_t inputs;
  int64_t all_rows;
  int64_t first_row;  // of the task's band
  int64_t rows;

  // Some columns may lie past the end of the matrix. For those the last row is read again, and the result never stored.
  int64_t row_of_weights(int n) const { return std::min(columns[n], matrix->rows - 1); }

  // Of a packed matrix.
  int64_t panel() const { return columns.first / kTaskColumns; }
};

// Cuts rows into the fewest tiles. They are about equal, because a low tile would wait for its own sums.
struct RowTiles {
  int64_t count;
  int64_t least_rows;
  int64_t taller;  // how many of the first have a row more

  RowTiles(int64_t rows, int64_t most_rows)
      : count(ceil_div(rows, most_rows)), least_rows(rows / count), taller(rows % count) {}

  // Calls body(first row, std::integral_constant<int, rows>) for each.
  template <int kMostRows, class Body>
  INLINE void for_each(Body&& body) const {
    for (int64_t tile = 0, row = 0; tile < count; tile++) {
      const int64_t rows = least_rows + (tile < taller);
      with_constant<kMostRows>(rows, [&](auto height) __attribute__((always_inline)) { body(row, height); });
      row += rows;
    }
  }
};

// The number of tasks that stand side by side to cover a matrix.
INLINE int64_t column_groups(const Matrix& matrix) { return ceil_div(matrix.rows, kTaskColumns); }

// Calls body(row) for each row. A few are not worth waking the other threads.
template <class Body>
INLINE void for_each_row(const ThreadPool& thread_pool, int64_t rows, const Body& body) {
  constexpr int kMinParallelRows = 8;
  if (rows >= kMinParallelRows) return thread_pool.parallel_for(rows, Runs::kShrinking, body);
  for (int64_t row = 0; row < rows; row++) body(row);
}

// What helps one maker's cores to prefetch hinders the other's. All others are treated like Intel's.
inline bool is_amd() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// Each weight is read once, and would only push the interpreter out of the cache. On AMD's cores a non-temporal
// prefetch avoids that for free. On Intel's it halves the bandwidth.
const bool kNonTemporalPrefetch = is_amd();
// On Intel's cores, a prefetch of x from the L2 cache takes a buffer that the weights need.
const bool kPrefetchesInputs = is_amd();

constexpr int kPageBytes = 4096;
constexpr int kWindowBytes = kStreams * kPageBytes;

// If it is called for each line in order, it asks for the lines of the next window, from its pages in turn.
// The processor's own prefetcher then follows each page, which gives a fifth more bandwidth than one stream.
INLINE void prefetch_across_pages(const void* address) {
  const uintptr_t in_window = reinterpret_cast<uintptr_t>(address) % kWindowBytes;
  const char* next_window = static_cast<const char*>(address) - in_window + kWindowBytes;
  const uintptr_t line = in_window / kCacheLineBytes;
  prefetch_to_l2(next_window + line % kStreams * kPageBytes + line / kStreams * kCacheLineBytes);
}
