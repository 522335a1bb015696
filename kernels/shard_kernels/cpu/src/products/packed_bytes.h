// The product with a packed matrix on the dot-product instructions. Each stretch of x is rounded to 8 bits.
//
// Order of summation: a stretch is summed in integers, which is exact, and then stretch after stretch in float32.
// A row's rounding depends on that row alone.
#pragma once

#include "packed_floats.h"

#if defined(HAS_BYTE_DOT)

constexpr int kByteChunk = 256;  // inputs; a chunk of a panel, as bytes and with its scales, stays in the L1 cache

// Rounded inputs lie as [tile of rows][stretch][row in the tile], so that a tile reads them in order.
template <int kStretch>
struct RoundedStretch {
  int8_t values[kStretch];
  float scale;
  int32_t correction;  // takes the weights' bias out of a sum of products
  float total;         // of the inputs, which the weights' offsets multiply
};

template <int kStretch>
INLINE void round_stretch(const float* x, int32_t bias, RoundedStretch<kStretch>& out) {
  constexpr int kVecs = kStretch / kLanes;
  constexpr float kLeastScale = 1e-30f;  // below this, the inverse may overflow

  // Magnitudes are compared as integers, among which a NaN is the largest. It thus reaches the scale and the result.
  IntVec magnitudes{};
  UNROLL for (int v = 0; v < kVecs; v++) {
    magnitudes = max_each_lane(magnitudes, load_as<IntVec>(x + v * kLanes) & INT32_MAX);
  }
  const float largest = ((Vec)across_lanes(magnitudes, [](IntVec a, IntVec b) { return max_each_lane(a, b); }))[0];
  const float scale = largest * (1.0f / INT8_MAX);
  const Vec inverse = splat(scale > kLeastScale ? 1.0f / scale : 0.0f);

  // Adding 1.5 * 2^23 rounds a number to an integer, and leaves that integer in the low bits of the sum.
  const Vec rounder = splat(0x1.8p23f);
  BitVec totals{};
  UNROLL for (int v = 0; v < kVecs; v++) {
    const BitVec values = (BitVec)mul_add(load(x + v * kLanes), inverse, rounder) - (BitVec)rounder;
    store_bytes(out.values + v * kLanes, (IntVec)values);
    totals += values;
  }
  const uint32_t total = across_lanes(totals, [](BitVec a, BitVec b) { return a + b; })[0];
  out.scale = scale;
  out.correction = total * -bias;
  out.total = scale * int32_t(total);
}

template <int kStretch>
const void* round_rows(const ThreadPool& thread_pool, const Packed& matrix, const Inputs& x, Scratch& scratch) {
  const int64_t stretches = matrix.width / kStretch;
  const int64_t padded_rows = ceil_div(x.rows, kPackedTileRows) * kPackedTileRows;
  auto* rounded = scratch.take<RoundedStretch<kStretch>>(padded_rows * stretches);
  const int32_t bias = byte_form(matrix).bias;
  for_each_row(thread_pool, x.rows, [&](int64_t row) {
    const float* inputs = x[row];
    const int64_t in_tile = row % kPackedTileRows;
    auto* out = rounded + (row - in_tile) * stretches + in_tile;
    for (int64_t k = 0; k < matrix.width; k += kStretch, out += kPackedTileRows) {
      float arranged[kStretch];
      const bool is_in_place = !matrix.order && k + kStretch <= x.width;
      if (!is_in_place) arrange(matrix, inputs, x.width, k, kStretch, arranged);
      round_stretch(is_in_place ? inputs + k : arranged, bias, *out);
    }
  });
  return rounded;
}

inline const void* rounded_bytes(const ThreadPool& thread_pool, const Matrix& matrix, const Inputs& x,
                                 Scratch& scratch) {
  const auto round = stretch_inputs(*matrix.packed) == kRun ? round_rows<kRun> : round_rows<kRun / 2>;
  return round(thread_pool, *matrix.packed, x, scratch);
}

// Some consecutive runs of a panel.
struct Chunk {
  const uint32_t* words;
  const StretchScales* scales;
  int64_t runs;
  bool has_offsets;
};

// The codes that a tile asks for while it works, so that they have come from memory when their turn comes.
struct Upcoming {
  const uint32_t* words;
  int64_t words_per_run;
  bool is_long_stream = false;  // whether a panel is several windows of prefetch_across_pages()
};

// Adds the products of M rows with a chunk to sums[M][kTaskColumns].
template <int M, bool kSigned, int kStretch, class Reader>
NO_INLINE void multiply_chunk(Reader reader, Chunk chunk, const RoundedStretch<kStretch>* first_x, float* sums,
                              Upcoming upcoming) {
  constexpr int kVecs = M == 1 ? std::min(kPanelVecs, 4) : kPackedTileVecs;
  constexpr int kQuads = kStretch / kQuad;
  for (int first_vec = 0; first_vec < kPanelVecs; first_vec += kVecs) {
    Vec tile[M][kVecs];
    load_tile(tile, sums + first_vec * kLanes, kTaskColumns);
    const uint32_t* words = chunk.words + first_vec * kLanes;
    const StretchScales* scales = chunk.scales;
    const RoundedStretch<kStretch>* x = first_x;

    auto multiply_stretch = [&](int first_quad) __attribute__((always_inline)) {
      IntVec products[M][kVecs];
      UNROLL for (int m = 0; m < M; m++) {
        UNROLL for (int v = 0; v < kVecs; v++) products[m][v] = x[m].correction + IntVec{};
      }
      UNROLL for (int q = 0; q < kQuads; q++) {
        BitVec weights[kVecs];
        UNROLL for (int v = 0; v < kVecs; v++) {
          weights[v] = in_register(reader.quad(words + v * kLanes, first_quad + q));
        }
        UNROLL for (int m = 0; m < M; m++) {
          const BitVec inputs = in_register((BitVec)repeat_word(x[m].values + q * kQuad));
          UNROLL for (int v = 0; v < kVecs; v++) {
            products[m][v] = in_register(dot_bytes<kSigned>(products[m][v], weights[v], inputs));
          }
        }
      }
      UNROLL for (int m = 0; m < M; m++) {
        UNROLL for (int v = 0; v < kVecs; v++) {
          const Vec scale = scales->steps[first_vec + v] * x[m].scale;
          tile[m][v] = mul_add(__builtin_convertvector(products[m][v], Vec), scale, tile[m][v]);
        }
      }
      if (chunk.has_offsets) {
        UNROLL for (int m = 0; m < M; m++) {
          UNROLL for (int v = 0; v < kVecs; v++) {
            tile[m][v] = mul_add(scales->offsets[first_vec + v], splat(x[m].total), tile[m][v]);
          }
        }
      }
      scales++;
      x += kPackedTileRows;
    };

    NO_UNROLL for (int64_t run = 0; run < chunk.runs; run++, words += Reader::kRunWords) {
      if (first_vec == 0) {
        for (int64_t i = 0; i < upcoming.words_per_run; i += kLineWords) {
          if (M == 1 && kNonTemporalPrefetch) {
            prefetch_non_temporal(upcoming.words + i);
          } else if (M == 1 && upcoming.is_long_stream) {
            prefetch_across_pages(upcoming.words + i);
          } else {
            prefetch_to_l2(upcoming.words + i);
          }
        }
        upcoming.words += upcoming.words_per_run;
      }
      UNROLL for (int quad = 0; quad < kRunQuads; quad += kQuads) multiply_stretch(quad);
    }
    store_tile(tile, sums + first_vec * kLanes, kTaskColumns);
  }
}

// Writes the codes of some runs as 8-bit codes are laid out.
template <class Reader>
NO_INLINE void unpack_to_bytes(Reader reader, const uint32_t* words, int64_t runs, uint32_t* __restrict bytes) {
  for (int64_t run = 0; run < runs; run++, words += Reader::kRunWords, bytes += kRunQuads * kTaskColumns) {
    NO_UNROLL for (int column = 0; column < kTaskColumns; column += kLanes) {
      UNROLL for (int q = 0; q < kRunQuads; q++) {
        store(bytes + q * kTaskColumns + column, reader.quad(words + column, q));
      }
    }
  }
}

// One row unpacks the codes in registers. More rows unpack each chunk once, for all their tiles.
template <bool kSigned, int kStretch>
void multiply_rounded(const Task& task, ByteForm form, float* sums) {
  constexpr int kLeadWords = 768;
  const Packed& matrix = *task.matrix->packed;
  const int64_t panel = task.panel();
  const int64_t rows = task.rows;
  const int64_t stretches = matrix.width / kStretch;
  const int64_t run_words = matrix.bits * kTaskColumns;
  // The tiles share the prefetching of the next chunk, in whole lines.
  const int64_t share = ceil_div(run_words / kLineWords, ceil_div(rows, kPackedTileRows)) * kLineWords;
  alignas(kCacheLineBytes) uint32_t bytes[kByteChunk / kQuad * kTaskColumns];
  StretchScales scales[kByteChunk / kStretch];
  ScaleReader scale_reader(matrix, panel);

  for (int64_t k = 0; k < matrix.width; k += kByteChunk) {
    const int64_t runs = std::min<int64_t>(kByteChunk, matrix.width - k) / kRun;
    const uint32_t* words = codes_at(matrix, panel, k);
    const auto* x = static_cast<const RoundedStretch<kStretch>*>(task.x);
    x += task.first_row * stretches + k / kStretch * kPackedTileRows;
    scale_reader.read(scales, runs * kRun / kStretch);
    Chunk chunk{words, scales, runs, has_offsets(matrix)};

    if (rows == 1) {
      const bool is_long_stream = matrix.width * matrix.bits / CHAR_BIT * kTaskColumns >= 2 * kWindowBytes;
      const Upcoming upcoming{words + kLeadWords, run_words, is_long_stream};
      with_reader(matrix, form, [&](auto reader) { multiply_chunk<1, kSigned>(reader, chunk, x, sums, upcoming); });
      continue;
    }
    if (matrix.bits < 8 || kSigned) {
      with_reader(matrix, form, [&](auto reader) { unpack_to_bytes(reader, words, runs, bytes); });
      chunk.words = bytes;
    }
    const uint32_t* next_chunk = words + kByteChunk / kRun * run_words;
    for (int64_t row = 0, asked = 0; row < rows; row += kPackedTileRows, asked += share) {
      const Upcoming upcoming{next_chunk + asked * runs, std::min(share, run_words - asked)};
      with_constant<kPackedTileRows>(rows - row, [&](auto height) {
        float* tile_sums = sums + row * kTaskColumns;
        multiply_chunk<height(), kSigned>(CodeReader<8>{}, chunk, x + row * stretches, tile_sums, upcoming);
      });
    }
  }
}

// Adds x W^T, for one panel and a band of the rounded rows, to sums[rows][kTaskColumns].
inline void multiply_packed_bytes(const Task& task, float* sums) {
  const Packed& matrix = *task.matrix->packed;
  const ByteForm form = byte_form(matrix);
  const bool whole_runs = stretch_inputs(matrix) == kRun;
  auto multiply = whole_runs ? multiply_rounded<false, kRun> : multiply_rounded<false, kRun / 2>;
  if constexpr (!kTakesAnyUnsignedByte) {
    constexpr bool kSigned = !kTakesAnyUnsignedByte;
    if (form.is_signed) multiply = whole_runs ? multiply_rounded<kSigned, kRun> : multiply_rounded<kSigned, kRun / 2>;
  }
  multiply(task, form, sums);
}

#endif
