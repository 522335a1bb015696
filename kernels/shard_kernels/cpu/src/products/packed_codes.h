// Reads the codes and the scales of a packed matrix. A panel of it is the kTaskColumns outputs of one task.
#pragma once

#include "../dot.h"
#include "matrix.h"

constexpr int kRun = 32;  // inputs whose codes fill whole words
constexpr int kQuad = 4;  // inputs whose codes fill a word once they are bytes
constexpr int kRunQuads = kRun / kQuad;
constexpr int kPanelVecs = kTaskColumns / kLanes;
constexpr uint32_t kEachByte = 0x01010101;

// How a level is written as a byte: as level + bias, in a range that dot_bytes() takes.
struct ByteForm {
  int32_t bias;
  bool is_signed;
};

inline ByteForm byte_form(const Packed& matrix) {
  int lowest = -(1 << (matrix.bits - 1));
  int highest = -lowest - 1;
  if (matrix.has_table) {
    lowest = *std::min_element(matrix.table, matrix.table + 16);
    highest = *std::max_element(matrix.table, matrix.table + 16);
  }
  if (kTakesAnyUnsignedByte || matrix.is_fp8 || highest - lowest <= INT8_MAX) return {-lowest, false};
  return {0, true};
}

// Turns the words of a run into bytes, of the form that byte_form() gives.
template <int kBits, bool kHasTable = false, bool kFlipsSign = false>
struct CodeReader {
  static constexpr int kRunWords = kBits * kTaskColumns;
  static constexpr int kLowBits = kBits == 8 ? 8 : kBits >= 4 ? 4 : 2;
  static constexpr int kHighBits = kBits - kLowBits;
  BitVec table;

  // The bytes of one quad of inputs, for kLanes outputs. `words` points to the first of those in the run's first word.
  INLINE BitVec quad(const uint32_t* words, int index) const {
    BitVec codes = plane<kLowBits>(words, index, 0);
    if constexpr (kHighBits > 0) codes |= plane<kHighBits>(words + kLowBits * kTaskColumns, index, kLowBits);
    if (kHasTable) return look_up_bytes(table, codes);
    return kFlipsSign ? codes ^ (0x80 * kEachByte) : codes;
  }

 private:
  template <int kWidth>
  static INLINE BitVec plane(const uint32_t* words, int index, int lowest_bit) {
    constexpr int kQuadsPerWord = 8 / kWidth;
    const BitVec word = load_as<BitVec>(words + index / kQuadsPerWord * kTaskColumns);
    const int shift = index % kQuadsPerWord * kWidth - lowest_bit;
    const BitVec moved = shift >= 0 ? word >> shift : word << -shift;
    return moved & (((1u << kWidth) - 1) * kEachByte << lowest_bit);
  }
};

// Calls body(reader) with the reader for this matrix.
template <class Body>
INLINE void with_reader(const Packed& matrix, ByteForm form, Body&& body) {
  if (matrix.has_table) {
    uint8_t bytes[16];
    for (int code = 0; code < 16; code++) bytes[code] = matrix.table[code] + form.bias;
    return body(CodeReader<4, true>{repeat_table(bytes)});
  }
  switch (matrix.bits) {
    case 2:
      return body(CodeReader<2>{});
    case 3:
      return body(CodeReader<3>{});
    case 4:
      return body(CodeReader<4>{});
    case 5:
      return body(CodeReader<5>{});
    case 6:
      return body(CodeReader<6>{});
  }
  if constexpr (!kTakesAnyUnsignedByte) {
    if (form.is_signed) return body(CodeReader<8, false, true>{});
  }
  body(CodeReader<8>{});
}

// The first word of a panel's codes from an input on.
INLINE const uint32_t* codes_at(const Packed& matrix, int64_t panel, int64_t input) {
  return matrix.codes + (panel * matrix.width + input) / kRun * matrix.bits * kTaskColumns;
}

constexpr float kFp8Divisor = 256;

// The FP8 (e4m3) number in the highest byte of each lane, over kFp8Divisor. The loader has refused the code of NaN.
INLINE Vec divided_fp8(BitVec word) {
  constexpr uint32_t kSign = 0x80000000;
  constexpr uint32_t kMagnitude = 0x07f00000;
  constexpr uint32_t kHighExponentBits = 0x38000000;
  constexpr float kLeastNormal = 0x1p-6f / kFp8Divisor;
  const Vec if_normal = (Vec)((word >> 4 & kMagnitude) | kHighExponentBits);
  const Vec if_subnormal = mul_add(if_normal, splat(2), splat(-kLeastNormal));
  const Vec magnitude = if_normal < if_subnormal ? if_normal : if_subnormal;  // the right one is never the larger
  return (Vec)((BitVec)magnitude | (word & kSign));
}

INLINE Vec load_scales(const void* scales, int64_t type, int64_t at) {
  constexpr int kLeadEntries = 16 * kTaskColumns;
  auto read = [&](auto* typed) __attribute__((always_inline)) {
    prefetch_to_l1(typed + at + kLeadEntries);
    return load(typed + at);
  };
  if (type == kBfloat16) return read(static_cast<const Bf16*>(scales));
  if (type == kFloat16) return read(static_cast<const Fp16*>(scales));
  if (type == kFloat32) return read(static_cast<const float*>(scales));
  const IntVec bytes = __builtin_convertvector(read(static_cast<const int8_t*>(scales)), IntVec);
  return divided_fp8((BitVec)bytes << 24) * kFp8Divisor;
}

INLINE Vec load_multipliers(const int8_t* from) {
  constexpr int kLeadBytes = 16 * kTaskColumns;
  prefetch_to_l1(from + kLeadBytes);
  return load(from);
}

// A stretch is the 16 or 32 consecutive inputs within which no scale changes.
INLINE int stretch_inputs(const Packed& matrix) { return (matrix.group | matrix.block) % kRun ? kRun / 2 : kRun; }

// Whether x, once it is arranged and perhaps rounded for one matrix, also serves the other.
inline bool take_the_same_inputs(const Packed& one, const Packed& other) {
  const bool same_columns = one.order == other.order && one.width == other.width;
  return same_columns && stretch_inputs(one) == stretch_inputs(other) && byte_form(one).bias == byte_form(other).bias;
}

INLINE bool has_offsets(const Packed& matrix) { return matrix.zeros || matrix.minimums; }

// Within a stretch, a weight is level * step + offset, before its row scale.
struct StretchScales {
  Vec steps[kPanelVecs];
  Vec offsets[kPanelVecs];  // set only if the matrix has_offsets()
};

// Goes along a panel, stretch by stretch.
class ScaleReader {
 public:
  ScaleReader(const Packed& matrix, int64_t panel)
      : matrix_(matrix),
        stretch_(stretch_inputs(matrix)),
        next_group_(panel * ceil_div(matrix.width, matrix.group) * kTaskColumns),
        next_block_(matrix.block ? panel * (matrix.width / matrix.block) * kTaskColumns : 0) {}

  NO_INLINE void read(StretchScales* stretches, int64_t count) {
    ScaleReader reader = *this;  // a copy stays in registers
    for (int64_t i = 0; i < count; i++) reader.read_one(stretches[i]);
    *this = reader;
  }

 private:
  INLINE void read_one(StretchScales& out) {
    const Packed& matrix = matrix_;
    if (left_in_group_ == 0) read_group();
    left_in_group_ -= stretch_;
    UNROLL for (int v = 0; v < kPanelVecs; v++) {
      const int64_t at = next_block_ + v * kLanes;
      Vec step = scales_[v];
      if (matrix.multipliers) step *= load_multipliers(matrix.multipliers + at);
      out.steps[v] = step;
      if (!has_offsets(matrix)) continue;
      Vec minimum = minimums_[v];
      if (matrix.minimum_multipliers) minimum *= load_multipliers(matrix.minimum_multipliers + at);
      out.offsets[v] = -mul_add(step, zeros_[v], minimum);
    }
    next_block_ += kTaskColumns;  // a block is always one stretch
  }

  INLINE void read_group() {
    const Packed& matrix = matrix_;
    UNROLL for (int v = 0; v < kPanelVecs; v++) {
      const int64_t at = next_group_ + v * kLanes;
      scales_[v] = load_scales(matrix.scales, matrix.scale_type, at);
      if (matrix.zeros) zeros_[v] = load_multipliers(matrix.zeros + at);
      if (matrix.minimums) minimums_[v] = load_scales(matrix.minimums, matrix.scale_type, at);
    }
    next_group_ += kTaskColumns;
    left_in_group_ = matrix.group;
  }

  Packed matrix_;
  int64_t stretch_;
  int64_t next_group_;  // where its entries start, like the next one
  int64_t next_block_;
  int64_t left_in_group_ = 0;
  Vec scales_[kPanelVecs] = {};
  Vec zeros_[kPanelVecs] = {};
  Vec minimums_[kPanelVecs] = {};
};

// Multiplies sums[rows][kTaskColumns] by the panel's row scales, if there are any.
INLINE void apply_row_scales(const Packed& matrix, int64_t panel, int64_t rows, float* sums) {
  if (!matrix.row_scales) return;
  for (int64_t at = 0; at < rows * kTaskColumns; at += kLanes) {
    store(sums + at, load(sums + at) * load(matrix.row_scales + panel * kTaskColumns + at % kTaskColumns));
  }
}
