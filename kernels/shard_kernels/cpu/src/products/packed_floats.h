// The product with a packed matrix in float32, and the look-up of its rows. Both decode a chunk of a panel at a time.
//
// Order of summation: input after input, in the packed order.
#pragma once

#include "../scratch.h"
#include "packed_codes.h"

constexpr int kFloatChunk = 128;  // inputs; a decoded chunk stays in the L1 cache
constexpr int kPackedTileRows = 6;
constexpr int kPackedTileVecs = 2;  // of a panel's kPanelVecs; with the rows, they fill the registers

static_assert(kBandUnit % kPackedTileRows == 0, "a band starts at a tile");

// Writes weights[inputs][kTaskColumns], without row scales.
template <bool kIsFp8, class Reader>
NO_INLINE void decode_chunk(Reader reader, ByteForm form, const Packed& matrix, const uint32_t* words,
                            const StretchScales* scales, int64_t inputs, float* weights) {
  constexpr int kLeadWords = 1024;
  const int quads_per_stretch = stretch_inputs(matrix) / kQuad;
  const bool adds_offsets = has_offsets(matrix);
  // Flipping the top bit makes a signed byte its level + 128.
  const uint32_t flip = form.is_signed ? 0x80 * kEachByte : 0;
  const int bias = form.is_signed ? 128 : form.bias;
  for (int64_t k = 0; k < inputs; k += kRun, words += Reader::kRunWords, scales += kRunQuads / quads_per_stretch) {
    UNROLL for (int i = 0; i < Reader::kRunWords; i += kLineWords) prefetch_to_l2(words + kLeadWords + i);
    NO_UNROLL for (int v = 0; v < kPanelVecs; v++) {
      BitVec quads[kRunQuads];
      UNROLL for (int q = 0; q < kRunQuads; q++) quads[q] = reader.quad(words + v * kLanes, q) ^ flip;
      NO_UNROLL for (int q = 0; q < kRunQuads; q++) {
        const StretchScales& stretch = scales[q >= quads_per_stretch];
        const Vec step = kIsFp8 ? stretch.steps[v] * kFp8Divisor : stretch.steps[v];
        const Vec offset = adds_offsets ? stretch.offsets[v] : Vec{};
        UNROLL for (int i = 0; i < kQuad; i++) {
          const IntVec byte = (IntVec)(quads[q] >> 8 * i & 0xff);
          const Vec level = kIsFp8 ? divided_fp8(quads[q] << (24 - 8 * i)) : __builtin_convertvector(byte - bias, Vec);
          store(weights + (k + q * kQuad + i) * kTaskColumns + v * kLanes, mul_add(level, step, offset));
        }
      }
    }
  }
}

// Calls use(first input, count, weights[count][kTaskColumns]) for each chunk of a panel in turn.
template <class Use>
INLINE void for_each_decoded_chunk(const Packed& matrix, int64_t panel, Use&& use) {
  alignas(kCacheLineBytes) float weights[kFloatChunk * kTaskColumns];
  StretchScales scales[2 * kFloatChunk / kRun];
  ScaleReader scale_reader(matrix, panel);
  const ByteForm form = byte_form(matrix);
  for (int64_t k = 0; k < matrix.width; k += kFloatChunk) {
    const int64_t inputs = std::min<int64_t>(kFloatChunk, matrix.width - k);
    const uint32_t* words = codes_at(matrix, panel, k);
    scale_reader.read(scales, inputs / stretch_inputs(matrix));
    if (matrix.is_fp8) {
      decode_chunk<true>(CodeReader<8>{}, form, matrix, words, scales, inputs, weights);
    } else {
      with_reader(matrix, form, [&](auto reader) {
        decode_chunk<false>(reader, form, matrix, words, scales, inputs, weights);
      });
    }
    use(k, inputs, weights);
  }
}

// Adds the products of M rows of x with decoded weights to sums[M][kTaskColumns].
template <int M>
NO_INLINE void multiply_decoded(const float* weights, int64_t inputs, const float* x, int64_t x_stride, float* sums) {
  constexpr int kVecs = M == 1 ? kPanelVecs : kPackedTileVecs;
  for (int column = 0; column < kTaskColumns; column += kVecs * kLanes) {
    Vec tile[M][kVecs];
    load_tile(tile, sums + column, kTaskColumns);
    for (int64_t k = 0; k < inputs; k++) {
      Vec line[kVecs];
      UNROLL for (int v = 0; v < kVecs; v++) {
        line[v] = in_register(load(weights + k * kTaskColumns + column + v * kLanes));
      }
      UNROLL for (int m = 0; m < M; m++) {
        const Vec input = splat(x[m * x_stride + k]);
        UNROLL for (int v = 0; v < kVecs; v++) tile[m][v] = mul_add(input, line[v], tile[m][v]);
      }
    }
    store_tile(tile, sums + column, kTaskColumns);
  }
}

// Adds x W^T, for one panel, to sums[rows][kTaskColumns].
inline void multiply_packed_floats(const Task& task, float* sums) {
  const Packed& matrix = *task.matrix->packed;
  const float* x = static_cast<const float*>(task.x) + task.first_row * matrix.width;
  const int64_t rows = task.rows;
  for_each_decoded_chunk(matrix, task.panel(), [&](int64_t k, int64_t inputs, const float* weights) {
    for (int64_t row = 0; row < rows; row += kPackedTileRows) {
      with_constant<kPackedTileRows>(rows - row, [&](auto height) {
        const float* tile_x = x + row * matrix.width + k;
        multiply_decoded<height()>(weights, inputs, tile_x, matrix.width, sums + row * kTaskColumns);
      });
    }
  });
}

// Whether the matrix takes its inputs in another order, or more of them, than x has.
INLINE bool needs_arranging(const Packed& matrix, int64_t inputs) { return matrix.order || matrix.width != inputs; }

// Writes the inputs of `count` packed columns, from `first` on.
INLINE void arrange(const Packed& matrix, const float* row, int64_t inputs, int64_t first, int64_t count, float* out) {
  for (int64_t i = 0; i < count; i++) {
    const int64_t source = matrix.order ? matrix.order[first + i] : first + i;
    out[i] = source < inputs ? row[source] : 0.0f;
  }
}

// x as [rows][width], in the packed order.
inline const void* arranged_floats(const ThreadPool& thread_pool, const Matrix& part, const Inputs& x,
                                   Scratch& scratch) {
  const Packed& matrix = *part.packed;
  if (x.is_contiguous() && !needs_arranging(matrix, x.width)) return x.data;
  float* arranged = scratch.take<float>(x.rows * matrix.width);
  for_each_row(thread_pool, x.rows, [&](int64_t row) {
    arrange(matrix, x[row], x.width, 0, matrix.width, arranged + row * matrix.width);
  });
  return arranged;
}

// out[rows][inputs] = the rows of the layer's one packed matrix, whose inputs are in order, at these indices.
inline void look_up(const Linear& op, const int64_t* indices, float* out, int64_t rows) {
  const Packed& matrix = *op.parts[0].packed;
  for_each_row(*op.thread_pool, rows, [&](int64_t row) {
    const int64_t index = indices[row];
    const float row_scale = matrix.row_scales ? matrix.row_scales[index] : 1.0f;
    for_each_decoded_chunk(matrix, index / kTaskColumns, [&](int64_t k, int64_t inputs, const float* weights) {
      for (int64_t i = 0; i < std::min(inputs, op.inputs - k); i++) {
        out[row * op.inputs + k + i] = weights[i * kTaskColumns + index % kTaskColumns] * row_scale;
      }
    });
  });
}
