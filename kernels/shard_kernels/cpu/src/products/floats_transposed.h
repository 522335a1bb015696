// The product of many rows with a float matrix, in the order of summation that floats.h states.
//
// A task transposes a block of its weights, so that a vector holds the same input of neighbouring outputs. It then
// takes the inputs of one lane at a time, whose weights stay in the L1 cache for all rows. Each input is loaded once,
// as a single word, and no sum runs across a vector.
#pragma once

#include "floats.h"

// The sums of kWideRows rows and kWideVecs vectors of outputs fill the registers.
constexpr int kWideVecs = 2;
constexpr int kWideRows = 2 * kTileRows;

// x as [block][lane][row][vector of the block], in the form that the arithmetic A takes. Each block has full room.
template <class A>
const void* inputs_by_lane(const ThreadPool& thread_pool, const Matrix&, const Inputs& x, Scratch& scratch) {
  const int64_t rows = x.rows;
  const int64_t vectors = count_vectors<A>(x.width);
  float* const words = scratch.take<float>(ceil_div(vectors, kBlockVecs<A>) * kLanes * rows * kBlockVecs<A>);
  for_each_row(thread_pool, rows, [&](int64_t row) {
    const float* inputs = x[row];
    for (int64_t first = 0; first < vectors; first += kLanes) {
      Vec square[kLanes];
      UNROLL for (int i = 0; i < kLanes; i++) square[i] = input_vector<A>(inputs, x.width, first + i);
      transpose_squares(square);
      float* out = words + (first / kBlockVecs<A> * kLanes * rows + row) * kBlockVecs<A> + first % kBlockVecs<A>;
      UNROLL for (int lane = 0; lane < kLanes; lane++) store(out + lane * rows * kBlockVecs<A>, square[lane]);
    }
  });
  return words;
}

// The transposed weights are [lane][load of the block][kTaskColumns]. A line more keeps the lanes from meeting in one
// set of the cache.
template <class A>
constexpr int kLaneStride = kBlockLoads * kTaskColumns + kLineWords;

// Transposes `inputs` inputs of a task's weights, from `first_input` on.
template <class A>
NO_INLINE void transpose_block(const Task& task, int64_t first_input, int64_t inputs, float* transposed) {
  const Matrix& matrix = *task.matrix;
  const auto* data = static_cast<const typename A::Weight*>(matrix.data);
  for (int column = 0; column < kTaskColumns; column += kLanes) {
    const typename A::Weight* weights[kLanes];
    for (int n = 0; n < kLanes; n++) weights[n] = data + task.row_of_weights(column + n) * matrix.stride;
    float* out = transposed + column;
    auto transpose_vectors = [&](int64_t k, int64_t count) __attribute__((always_inline)) {
      Vec square[kLanes];
      UNROLL for (int n = 0; n < kLanes; n++) square[n] = A::load_weights(weights[n] + first_input + k, count);
      transpose_squares(square);
      UNROLL for (int lane = 0; lane < kLanes; lane++) store(out + lane * kLaneStride<A>, square[lane]);
      out += kTaskColumns;
    };
    int64_t k = 0;
    for (; k + A::kLoadInputs <= inputs; k += A::kLoadInputs) transpose_vectors(k, A::kLoadInputs);
    if (k < inputs) transpose_vectors(k, inputs - k);
  }
}

// The weights that a tile asks for while it works, a step for each load.
struct UpcomingWeights {
  const char* first;
  int64_t step_bytes;
};

// Adds one lane's products, for M rows of x[M][kBlockVecs], to sums[M][kTaskColumns].
template <class A, int M>
NO_INLINE void multiply_lane(const float* weights, int64_t loads, const float* x, float* sums,
                             UpcomingWeights upcoming) {
  for (int column = 0; column < kTaskColumns; column += kWideVecs * kLanes) {
    Vec tile[M][kWideVecs] = {};
    NO_UNROLL for (int64_t i = 0; i < loads; i++) {
      prefetch_to_l2(upcoming.first + i * upcoming.step_bytes);
      UNROLL for (int part = 0; part < A::kParts; part++) {
        const int64_t index = i * A::kParts + part;
        if (kPrefetchesInputs) prefetch_to_l1(x + M * kBlockVecs<A> + index * M);  // for the next tile
        Vec line[kWideVecs];
        UNROLL for (int v = 0; v < kWideVecs; v++) {
          line[v] = in_register(A::part_of(load(weights + i * kTaskColumns + column + v * kLanes), part));
        }
        UNROLL for (int m = 0; m < M; m++) {
          const Vec input = in_register(repeat_word(x + m * kBlockVecs<A> + index));
          UNROLL for (int v = 0; v < kWideVecs; v++) tile[m][v] = A::add_products(tile[m][v], input, line[v]);
        }
      }
    }
    UNROLL for (int m = 0; m < M; m++) {
      UNROLL for (int v = 0; v < kWideVecs; v++) {
        float* sum = sums + m * kTaskColumns + column + v * kLanes;
        store(sum, load(sum) + tile[m][v]);
      }
    }
  }
}

// Adds x W^T, for one task's columns and its band of inputs_by_lane(), to sums[rows][kTaskColumns].
template <class A>
void multiply_transposed(const Task& task, float* sums) {
  using W = typename A::Weight;
  constexpr int kLaneColumns = kTaskColumns / kLanes;  // the rows of the next block that one lane's tiles prefetch
  static thread_local Scratch scratch;
  float* const transposed = scratch.take<float>(kLanes * kLaneStride<A>);
  const Matrix& matrix = *task.matrix;
  const RowTiles tiles(task.rows, kWideRows);
  const float* x = static_cast<const float*>(task.x) + task.first_row * kBlockVecs<A>;

  for (int64_t k = 0; k < task.inputs; k += kBlockInputs<A>) {
    const int64_t inputs = std::min<int64_t>(kBlockInputs<A>, task.inputs - k);
    const int64_t loads = ceil_div(inputs, A::kLoadInputs);
    transpose_block<A>(task, k, inputs, transposed);

    // After the last block comes the first of the next task.
    const bool is_last = k + inputs == task.inputs;
    const W* next_block = static_cast<const W*>(matrix.data) + task.columns.first * matrix.stride;
    next_block += is_last ? kTaskColumns * matrix.stride : k + kBlockInputs<A>;
    const int64_t next_inputs = std::min<int64_t>(kBlockInputs<A>, task.inputs - (is_last ? 0 : k + kBlockInputs<A>));
    // Each tile asks for a piece of one row.
    const int64_t pieces = std::max<int64_t>(1, tiles.count / kLaneColumns);
    const int64_t step_bytes = ceil_div(next_inputs * sizeof(W), pieces * loads);

    for (int lane = 0; lane < kLanes; lane++, x += task.all_rows * kBlockVecs<A>) {
      int64_t piece = 0;
      const W* next_row = next_block + lane * kLaneColumns * matrix.stride;
      const float* weights = transposed + lane * kLaneStride<A>;
      tiles.for_each<kWideRows>([&](int64_t row, auto height) {
        const char* asked = reinterpret_cast<const char*>(next_row) + piece * loads * step_bytes;
        if (++piece == pieces) {
          piece = 0;
          next_row += matrix.stride;
        }
        const float* tile_x = x + row * kBlockVecs<A>;
        multiply_lane<A, height()>(weights, loads, tile_x, sums + row * kTaskColumns, {asked, step_bytes});
      });
    }
  }
}
