// out = activation(x W^T + bias). This file chooses each matrix's product, and cuts the work into tasks.
//
// Which product a matrix takes never depends on the number of rows, and each product has one order of summation.
// The tiling may decide when a sum is computed, and must never decide how.
#pragma once

#include "activation.h"
#include "products/amx.h"
#include "products/floats.h"
#include "products/packed_bytes.h"

enum class Product { kFloats, kBf16Pairs, kBf16Tiles, kPackedFloats, kPackedBytes };

inline Product choose_product(const Linear& op, const Matrix& matrix) {
  if (matrix.packed) {
#if defined(HAS_BYTE_DOT)
    if (op.rounds_inputs && !matrix.packed->is_fp8) return Product::kPackedBytes;
#endif
    return Product::kPackedFloats;
  }
  if (op.rounds_inputs && matrix.type == kBfloat16) {
#if defined(HAS_AMX)
    if (may_use_tiles()) return Product::kBf16Tiles;
#endif
#if defined(HAS_BF16_DOT)
    return Product::kBf16Pairs;
#endif
  }
  return Product::kFloats;
}

// A matrix with all rows of x, in the form that its product reads.
struct Part {
  const Matrix* matrix;
  Product product;
  const void* x;
};

inline bool takes_the_same_inputs(const Part& one, const Part& other) {
  if (one.product != other.product || one.product == Product::kPackedFloats) return false;
#if defined(HAS_BYTE_DOT)
  if (one.product == Product::kPackedBytes) return take_the_same_bytes(*one.matrix->packed, *other.matrix->packed);
#endif
  return true;
}

inline const void* prepare_inputs(const Linear& op, const Part& part, const float* x, int64_t rows, Scratch& scratch) {
  switch (part.product) {
#if defined(HAS_BF16_DOT)
    case Product::kBf16Pairs:
      return rounded_pairs(op, x, rows, scratch);
#endif
#if defined(HAS_AMX)
    case Product::kBf16Tiles:
      return rounded_tiles(op, x, rows, scratch);
#endif
#if defined(HAS_BYTE_DOT)
    case Product::kPackedBytes:
      return rounded_bytes(op, *part.matrix->packed, x, rows, scratch);
#endif
    case Product::kPackedFloats:
      return arranged_floats(op, *part.matrix->packed, x, rows, scratch);
    default:
      return x;
  }
}

// The rows of x that one task takes.
struct Band {
  int64_t first;
  int64_t rows;
};

// sums[rows][kTaskColumns] = x W^T + bias, for one task's columns.
inline void multiply(const Part& part, int64_t inputs, Columns columns, Band band, float* sums) {
  const Matrix& matrix = *part.matrix;
  const int64_t panel = columns.first / kTaskColumns;
  const float* floats = static_cast<const float*>(part.x);
  std::fill_n(sums, band.rows * kTaskColumns, 0.0f);
  switch (part.product) {
#if defined(HAS_BF16_DOT)
    case Product::kBf16Pairs:
      multiply_pairs(matrix, columns, inputs, floats + band.first * pairs_stride(inputs), band.rows, sums);
      break;
#endif
#if defined(HAS_AMX)
    case Product::kBf16Tiles:
      multiply_tiles(matrix, columns.first, inputs, part.x, band.first, band.rows, sums);
      break;
#endif
#if defined(HAS_BYTE_DOT)
    case Product::kPackedBytes:
      multiply_packed_bytes(*matrix.packed, panel, part.x, band.first, band.rows, sums);
      break;
#endif
    case Product::kPackedFloats:
      multiply_packed_floats(*matrix.packed, panel, floats + band.first * matrix.packed->width, band.rows, sums);
      break;
    default:
      multiply_floats(matrix, columns, inputs, floats + band.first * inputs, band.rows, sums);
  }
  if (matrix.packed) apply_row_scales(*matrix.packed, panel, band.rows, sums);
  if (!matrix.bias) return;

  float biases[kTaskColumns];
  for (int n = 0; n < kTaskColumns; n++) biases[n] = matrix.bias[std::min(columns[n], matrix.rows - 1)];
  for (int64_t at = 0; at < band.rows * kTaskColumns; at += kLanes) {
    store(sums + at, load(sums + at) + load(biases + at % kTaskColumns));
  }
}

INLINE bool can_interleave(const Part& part) {
  return part.product == Product::kFloats || part.product == Product::kBf16Pairs;
}

// Computes one group of columns for a band. Groups are numbered through all the parts in turn.
inline void linear_task(const Linear& op, const Part* parts, int64_t group, Band band, float* out) {
  const Part* part = parts;
  while (group >= column_groups(*part->matrix)) {
    group -= column_groups(*part->matrix);
    out += part->matrix->rows;
    part++;
  }
  const int64_t part_columns = part->matrix->rows;
  const bool interleaved =
      band.rows <= kMaxInterleavedRows && can_interleave(*part) && (!op.gated || can_interleave(parts[1]));
  const Columns columns = choose_columns(*part->matrix, group, interleaved);

  alignas(kCacheLineBytes) float sums[kTaskRows * kTaskColumns];
  alignas(kCacheLineBytes) float second_sums[kTaskRows * kTaskColumns];
  multiply(*part, op.inputs, columns, band, sums);
  if (op.gated) multiply(parts[1], op.inputs, columns, band, second_sums);

  if (op.activation != kNone) {
    for (int64_t at = 0; at < band.rows * kTaskColumns; at += kLanes) {
      Vec value = activate(load(sums + at), op.activation);
      if (op.gated) value *= load(second_sums + at);
      store(sums + at, value);
    }
  }

  out += band.first * op.outputs;
  const bool is_contiguous = !interleaved && columns.first + kTaskColumns <= part_columns;
  for (int64_t row = 0; row < band.rows; row++, out += op.outputs) {
    const float* row_sums = sums + row * kTaskColumns;
    if (is_contiguous) {
      UNROLL for (int n = 0; n < kTaskColumns; n += kLanes) store(out + columns.first + n, load(row_sums + n));
      continue;
    }
    for (int n = 0; n < kTaskColumns; n++) {
      if (columns[n] < part_columns) out[columns[n]] = row_sums[n];
    }
  }
}

inline void linear(const Linear& op, const float* x, float* out, int64_t rows) {
  if (rows == 0) return;
  static thread_local Scratch scratches[kMaxParts];
  Part parts[kMaxParts];
  for (int64_t i = 0; i < op.part_count; i++) {
    Part& part = parts[i];
    part = {&op.parts[i], choose_product(op, op.parts[i]), nullptr};
    const bool is_shared = i > 0 && takes_the_same_inputs(part, parts[i - 1]);
    part.x = is_shared ? parts[i - 1].x : prepare_inputs(op, part, x, rows, scratches[i]);
  }

  // The two parts of a gated product share their columns, and one task computes both.
  const int64_t parts_side_by_side = op.gated ? 1 : op.part_count;
  int64_t groups = 0;
  for (int64_t i = 0; i < parts_side_by_side; i++) groups += column_groups(op.parts[i]);

  // The rows are cut into the fewest bands that fit a task. They are about equal, and rounded up to whole tiles.
  const int64_t bands = ceil_div(rows, kTaskRows);
  const int64_t band_rows = ceil_div(ceil_div(rows, bands), kBandUnit) * kBandUnit;

  op.thread_pool->parallel_for(bands * groups, Runs::kShrinking, [&](int64_t task) {
    const int64_t first_row = task / groups * band_rows;
    linear_task(op, parts, task % groups, {first_row, std::min(band_rows, rows - first_row)}, out);
  });
}
