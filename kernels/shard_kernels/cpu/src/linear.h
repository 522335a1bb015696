// out = activation(x W^T + bias). This file chooses each matrix's product, and cuts the work into tasks.
//
// A matrix has one order of summation, whatever the number of rows or threads. The tiling may decide when a sum is
// computed, and must never decide how.
#pragma once

#include "activation.h"
#include "products/amx.h"
#include "products/floats_transposed.h"
#include "products/low_rank.h"
#include "products/packed_bytes.h"

struct Product {
  // Gives all rows of x in the form that `multiply` reads.
  const void* (*prepare)(const ThreadPool& thread_pool, const Matrix& matrix, const Inputs& x, Scratch& scratch);
  // Adds x W^T to sums[task.rows][kTaskColumns].
  void (*multiply)(const Task& task, float* sums);
  bool takes_any_columns = false;  // otherwise a task's must be adjacent
};

template <class A>
Product float_product(int64_t rows) {
  if (rows <= kMostStreamedRows) return {inputs_by_row<A>, multiply_streaming<A>, true};
  return {inputs_by_lane<A>, multiply_transposed<A>};
}

inline Product choose_product(const Linear& op, const Matrix& matrix, int64_t rows) {
  if (matrix.packed) {
#if defined(HAS_BYTE_DOT)
    if (op.rounds_inputs && !matrix.packed->is_fp8) return {rounded_bytes, multiply_packed_bytes};
#endif
    return {arranged_floats, multiply_packed_floats};
  }
  if (matrix.type == kFloat32) return float_product<Widening<float>>(rows);
  if (matrix.type == kFloat16) return float_product<Widening<Fp16>>(rows);
#if defined(HAS_AMX)
  if (op.rounds_inputs && may_use_tiles()) return {rounded_tiles, multiply_tiles};
#endif
#if defined(HAS_BF16_DOT)
  if (op.rounds_inputs) return float_product<Bf16Pairs>(rows);
#endif
  return float_product<Bf16Halves>(rows);
}

struct Part {
  const Matrix* matrix;
  Product product;
  const void* x;  // as the product has prepared it
};

inline bool take_the_same_inputs(const Part& one, const Part& other) {
  if (one.product.prepare != other.product.prepare) return false;
  return !one.matrix->packed || take_the_same_inputs(*one.matrix->packed, *other.matrix->packed);
}

// sums[rows][kTaskColumns] = x W^T + bias, for one part's share of a task.
inline void multiply(const Part& part, Task task, float* sums) {
  const Matrix& matrix = *part.matrix;
  task.matrix = &matrix;
  task.x = part.x;
  std::fill_n(sums, task.rows * kTaskColumns, 0.0f);
  part.product.multiply(task, sums);
  if (matrix.packed) apply_row_scales(*matrix.packed, task.panel(), task.rows, sums);
  if (!matrix.bias) return;

  float biases[kTaskColumns];
  for (int n = 0; n < kTaskColumns; n++) biases[n] = matrix.bias[task.row_of_weights(n)];
  for (int64_t at = 0; at < task.rows * kTaskColumns; at += kLanes) {
    store(sums + at, load(sums + at) + load(biases + at % kTaskColumns));
  }
}

// Memory delivers several long streams faster than one. So if `interleaved`, a task takes its rows of W from the four
// quarters of the matrix, and consecutive tasks go on through those in step.
INLINE Columns choose_columns(const Matrix& matrix, int64_t group, bool interleaved) {
  constexpr int kFromEachQuarter = kTaskColumns / kStreams;
  if (!interleaved) return {group * kTaskColumns, kStreams, 1};
  return {group * kFromEachQuarter, 1, column_groups(matrix) * kFromEachQuarter};
}

// Computes one group of columns for the task's band. Groups are numbered through all the parts in turn.
inline void run_task(const Linear& op, const Part* parts, int64_t group, Task task, float* out, int64_t out_stride,
                     const Terms* terms) {
  const Part* part = parts;
  while (group >= column_groups(*part->matrix)) {
    group -= column_groups(*part->matrix);
    out += part->matrix->rows;
    part++;
  }
  const int64_t part_columns = part->matrix->rows;
  const bool interleaved = part->product.takes_any_columns && (!op.gated || parts[1].product.takes_any_columns);
  const Columns columns = choose_columns(*part->matrix, group, interleaved);
  task.columns = columns;

  alignas(kCacheLineBytes) float sums[kTaskRows * kTaskColumns];
  alignas(kCacheLineBytes) float second_sums[kTaskRows * kTaskColumns];
  multiply(*part, task, sums);
  if (op.gated) multiply(parts[1], task, second_sums);
  if (terms) terms->add(part - parts, task, sums);
  if (terms && op.gated) terms->add(1, task, second_sums);

  if (op.activation != kNone) {
    for (int64_t at = 0; at < task.rows * kTaskColumns; at += kLanes) {
      const Vec value = load(sums + at);
      store(sums + at, op.gated ? gate(value, load(second_sums + at), op.activation) : activate(value, op.activation));
    }
  }

  out += task.first_row * out_stride;
  const bool is_contiguous = !interleaved && columns.first + kTaskColumns <= part_columns;
  for (int64_t row = 0; row < task.rows; row++, out += out_stride) {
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

// One layer's product with at least one row. Once it is prepared, its tasks may run in any order, on any threads.
class Multiplication {
 public:
  Multiplication(const Linear& op, Inputs x, float* out, int64_t out_stride)
      : op_(&op), x_(x), out_(out), out_stride_(out_stride) {
    for (int64_t i = 0; i < op.part_count; i++) {
      parts_[i] = {&op.parts[i], choose_product(op, op.parts[i], x.rows), nullptr};
    }

    // The two parts of a gated product share their columns, and one task computes both.
    const int64_t parts_side_by_side = op.gated ? 1 : op.part_count;
    for (int64_t i = 0; i < parts_side_by_side; i++) groups_ += column_groups(op.parts[i]);

    // The rows are cut into the fewest bands that fit a task. They are about equal, and rounded up to whole tiles.
    bands_ = ceil_div(x.rows, kTaskRows);
    band_rows_ = ceil_div(ceil_div(x.rows, bands_), kBandUnit) * kBandUnit;
  }

  int64_t rows() const { return x_.rows; }
  int64_t task_count() const { return bands_ * groups_; }

  // Brings x into the form that each part reads, in a scratch for each. It takes over what it can from the part
  // before, and so from an `earlier` multiplication, if one is given and has the same single row.
  void prepare(const ThreadPool& thread_pool, Scratch* scratches, const Multiplication* earlier = nullptr) {
    const bool has_same_row = earlier && x_.rows == 1 && earlier->x_.rows == 1 && x_[0] == earlier->x_[0];
    const Part* before = has_same_row ? &earlier->parts_[0] : nullptr;
    for (int64_t i = 0; i < op_->part_count; i++) {
      Part& part = parts_[i];
      const bool is_shared = before && take_the_same_inputs(part, *before);
      part.x = is_shared ? before->x : part.product.prepare(thread_pool, *part.matrix, x_, scratches[i]);
      before = &part;
    }
  }

  void run(int64_t index, const Terms* terms = nullptr) const {
    Task task{};
    task.inputs = x_.width;
    task.all_rows = x_.rows;
    task.first_row = index / groups_ * band_rows_;
    task.rows = std::min(band_rows_, x_.rows - task.first_row);
    run_task(*op_, parts_, index % groups_, task, out_, out_stride_, terms);
  }

 private:
  const Linear* op_;
  Inputs x_;
  float* out_;
  int64_t out_stride_;
  Part parts_[kMaxParts];
  int64_t groups_ = 0;
  int64_t bands_;
  int64_t band_rows_;
};

inline void linear(const Linear& op, const float* x, float* out, int64_t rows, const Terms* terms = nullptr) {
  if (rows == 0) return;
  static thread_local Scratch scratches[kMaxParts];
  Multiplication product(op, {x, rows, op.inputs, op.inputs}, out, op.outputs);
  product.prepare(*op.thread_pool, scratches);
  const auto run = [&](int64_t index) { product.run(index, terms); };
  op.thread_pool->parallel_for(product.task_count(), Runs::kShrinking, run);
}
