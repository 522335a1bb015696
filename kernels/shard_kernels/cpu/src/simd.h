// The vector type of this build's instruction set, and the few operations that differ between sets.
//
// The other headers use only what is defined here and in dot.h, so a new set needs those and an entry in isa.py.
// The number of lanes and sum_each() fix the order of summation, so results may differ between sets, never within one.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

#if defined(PORTABLE)
// The baseline build uses the compiler's generic vectors, whatever the processor has.
#elif defined(__AVX512F__)
#define ISA_AVX512
#include <immintrin.h>
#elif defined(__AVX2__)
#define ISA_AVX2
#include <immintrin.h>
#elif defined(__aarch64__)
#define ISA_NEON
#include <arm_neon.h>
#endif

// An array of vectors stays in registers only if every loop over it is unrolled, and every call that takes it inlined.
#define INLINE inline __attribute__((always_inline))
#define NO_INLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")
#define NO_UNROLL _Pragma("GCC unroll 1")

// kLanes is the number of floats in a vector. The others are the largest tiles whose sums fit in the registers:
// kTileRows for products/floats.h, and kQueryRows by kTileLines for attention.h.
#if defined(ISA_AVX512)
constexpr int kLanes = 16;
constexpr int kTileRows = 6;
constexpr int kQueryRows = 6;
constexpr int kTileLines = 4;
#elif defined(ISA_AVX2)
constexpr int kLanes = 8;
constexpr int kTileRows = 3;
constexpr int kQueryRows = 6;
constexpr int kTileLines = 1;
#elif defined(ISA_NEON)
constexpr int kLanes = 4;
constexpr int kTileRows = 5;
constexpr int kQueryRows = 5;
constexpr int kTileLines = 1;
#else
constexpr int kLanes = 4;
constexpr int kTileRows = 2;
constexpr int kQueryRows = 2;
constexpr int kTileLines = 1;
#endif

constexpr int kCacheLineBytes = 64;
constexpr int kLineWords = kCacheLineBytes / sizeof(float);

// A cast between these types keeps the bits. Only __builtin_convertvector converts the values.
using Vec = float __attribute__((vector_size(kLanes * sizeof(float))));
using IntVec = int32_t __attribute__((vector_size(kLanes * sizeof(int32_t))));
using BitVec = uint32_t __attribute__((vector_size(kLanes * sizeof(uint32_t))));
using Vec4 = float __attribute__((vector_size(4 * sizeof(float))));

// Each 16-bit format is a type of its own, so that a pointer to it selects the right load().
struct Bf16 {
  uint16_t bits;
};

struct Fp16 {
  uint16_t bits;
};

// Loads and stores need no alignment, since weights are read wherever the checkpoint has put them.
template <class V>
INLINE V load_as(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
INLINE void store(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

INLINE Vec load(const float* from) { return load_as<Vec>(from); }

// Puts one value into every lane. Subtracting zero changes no value, whereas adding it would turn -0 into +0.
INLINE Vec splat(float value) { return value - Vec{}; }

// Each instruction set defines:
//   load(from)            kLanes weights of type Bf16, Fp16 or int8_t, widened exactly to float32
//   mul_add(a, b, c)      a * b + c, rounded once wherever the set has a fused instruction
//   sum_each(a, b, c, d)  the sum of each vector's lanes, added in the same order for all four

#if defined(ISA_AVX512) || defined(ISA_AVX2)
INLINE Vec4 sum_each(__m256 a, __m256 b, __m256 c, __m256 d) {
  const __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
  return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}
#endif

#if defined(ISA_AVX512)

// A bfloat16 is the upper half of a float32.
INLINE Vec load(const Bf16* from) {
  const BitVec bits = (BitVec)_mm512_cvtepu16_epi32(load_as<__m256i>(from));
  return (Vec)(bits << 16);
}

INLINE Vec load(const Fp16* from) { return _mm512_cvtph_ps(load_as<__m256i>(from)); }

INLINE Vec load(const int8_t* from) {
  const auto integers = _mm512_cvtepi8_epi32(load_as<__m128i>(from));
  return _mm512_cvtepi32_ps(integers);
}

INLINE Vec mul_add(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }

INLINE __m256 add_halves(Vec v) { return _mm512_castps512_ps256(v) + _mm512_extractf32x8_ps(v, 1); }

INLINE Vec4 sum_each(Vec a, Vec b, Vec c, Vec d) {
  return sum_each(add_halves(a), add_halves(b), add_halves(c), add_halves(d));
}

#elif defined(ISA_AVX2)

// A bfloat16 is the upper half of a float32. A broadcast load is free, so one shuffle does the work of a widening and
// a shift: it moves two bytes into the upper half of each lane, and an index of -1 writes a zero.
INLINE Vec load(const Bf16* from) {
  const __m256i spread = _mm256_setr_epi8(-1, -1, 0, 1, -1, -1, 2, 3, -1, -1, 4, 5, -1, -1, 6, 7,
                                          -1, -1, 8, 9, -1, -1, 10, 11, -1, -1, 12, 13, -1, -1, 14, 15);
  const __m256i in_both_halves = _mm256_broadcastsi128_si256(load_as<__m128i>(from));
  return (Vec)_mm256_shuffle_epi8(in_both_halves, spread);
}

INLINE Vec load(const Fp16* from) { return _mm256_cvtph_ps(load_as<__m128i>(from)); }

INLINE Vec load(const int8_t* from) {
  const __m128i bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(from));
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(bytes));
}

INLINE Vec mul_add(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }

#elif defined(ISA_NEON)

// A bfloat16 is the upper half of a float32.
INLINE Vec load(const Bf16* from) { return (Vec)vshll_n_u16(load_as<uint16x4_t>(from), 16); }

INLINE Vec load(const Fp16* from) { return vcvt_f32_f16(load_as<float16x4_t>(from)); }

INLINE Vec load(const int8_t* from) {
  const int8x8_t bytes = vcreate_s8(load_as<uint32_t>(from));
  const int16x4_t shorts = vget_low_s16(vmovl_s8(bytes));
  return vcvtq_f32_s32(vmovl_s16(shorts));
}

INLINE Vec mul_add(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }

INLINE Vec4 sum_each(Vec a, Vec b, Vec c, Vec d) { return vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d)); }

#else

// Puts a 16-bit value into the lower half of each lane.
INLINE BitVec load_halves(const void* from) {
  using Halves = uint16_t __attribute__((vector_size(kLanes * sizeof(uint16_t))));
  return __builtin_convertvector(load_as<Halves>(from), BitVec);
}

// A bfloat16 is the upper half of a float32.
INLINE Vec load(const Bf16* from) { return (Vec)(load_halves(from) << 16); }

INLINE Vec load(const Fp16* from) {
  constexpr uint32_t kFp16Sign = 0x8000;
  constexpr uint32_t kFp16Magnitude = 0x7fff;
  constexpr uint32_t kFp16Exponent = 0x7c00;
  constexpr uint32_t kFp32Exponent = 0x7f800000;
  constexpr int kExtraMantissaBits = 23 - 10;
  // The exponents' biases are 127 and 15. A multiplication corrects that for subnormal numbers too.
  constexpr float kBiasCorrection = 0x1p112f;

  const BitVec bits = load_halves(from);
  const Vec shifted = (Vec)((bits & kFp16Magnitude) << kExtraMantissaBits);
  const BitVec magnitude = (BitVec)(shifted * kBiasCorrection);
  // Infinity and NaN have every bit of the exponent set, in both formats.
  const BitVec is_not_finite = (BitVec)((bits & kFp16Exponent) == kFp16Exponent);
  const BitVec full_exponent = is_not_finite & kFp32Exponent;
  const BitVec sign = (bits & kFp16Sign) << 16;
  return (Vec)(magnitude | full_exponent | sign);
}

INLINE Vec load(const int8_t* from) {
  const IntVec integers{from[0], from[1], from[2], from[3]};
  return __builtin_convertvector(integers, Vec);
}

INLINE Vec mul_add(Vec a, Vec b, Vec c) { return a * b + c; }

INLINE Vec4 sum_each(Vec a, Vec b, Vec c, Vec d) {
  const Vec4 lower_lanes = Vec4{a[0], b[0], c[0], d[0]} + Vec4{a[1], b[1], c[1], d[1]};
  const Vec4 upper_lanes = Vec4{a[2], b[2], c[2], d[2]} + Vec4{a[3], b[3], c[3], d[3]};
  return lower_lanes + upper_lanes;
}

#endif

// Without this, the compiler may load a value again for each of its uses, and loads are as scarce as arithmetic.
template <class V>
INLINE V in_register(V value) {
#if defined(ISA_AVX512) || defined(ISA_AVX2)
  asm("" : "+v"(value));
#endif
  return value;
}

INLINE float sum_lanes(Vec v) { return sum_each(v, v, v, v)[0]; }

template <class V>
INLINE V max_each_lane(V a, V b) {
  return a > b ? a : b;
}

// Each lane takes the lane of a, or from kLanes on that of b, which Source::of() names for it.
template <class Source, class V, size_t... kLane>
INLINE V pick_lanes(V a, V b, std::index_sequence<kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Source::of(kLane)...);
#else
  return __builtin_shuffle(a, b, IntVec{Source::of(kLane)...});
#endif
}

template <class Source, class V>
INLINE V pick_lanes(V a, V b) {
  return pick_lanes<Source>(a, b, std::make_index_sequence<kLanes>{});
}

template <int kDistance>
struct Partner {
  static constexpr int of(int lane) { return lane ^ kDistance; }
};

// Combines all lanes, in an order that must not matter, and gives the result in each.
template <int kDistance = kLanes / 2, class V, class Combine>
INLINE V across_lanes(V v, Combine combine) {
  v = combine(v, pick_lanes<Partner<kDistance>>(v, v));
  if constexpr (kDistance > 1) return across_lanes<kDistance / 2>(v, combine);
  return v;
}

// Of each two neighbouring sets of kDistance lanes, the first (or the second) from a, and then the same from b.
template <int kDistance, bool kSecond>
struct Alternating {
  static constexpr int of(int lane) {
    return (lane & ~kDistance) + (kSecond ? kDistance : 0) + (lane & kDistance ? kLanes : 0);
  }
};

// Transposes each square that N vectors and N neighbouring elements make. An element is kWidth lanes.
template <int N, int kWidth = 1, int kDistance = N / 2>
INLINE void transpose_squares(Vec (&rows)[N]) {
  UNROLL for (int i = 0; i < N; i++) {
    if (i & kDistance) continue;
    const Vec upper = rows[i];
    const Vec lower = rows[i | kDistance];
    rows[i] = pick_lanes<Alternating<kDistance * kWidth, false>>(upper, lower);
    rows[i | kDistance] = pick_lanes<Alternating<kDistance * kWidth, true>>(upper, lower);
  }
  if constexpr (kDistance > 1) transpose_squares<N, kWidth, kDistance / 2>(rows);
}

// Puts the same 32 bits into every lane, whatever they mean.
INLINE Vec repeat_word(const void* from) { return (Vec)(load_as<uint32_t>(from) + BitVec{}); }

// A tile is R rows of V vectors. In memory, its rows are `stride` floats apart.
template <int R, int V>
INLINE void load_tile(Vec (&tile)[R][V], const float* from, int64_t stride) {
  UNROLL for (int r = 0; r < R; r++) {
    UNROLL for (int v = 0; v < V; v++) tile[r][v] = load(from + r * stride + v * kLanes);
  }
}

template <int R, int V>
INLINE void store_tile(const Vec (&tile)[R][V], float* to, int64_t stride) {
  UNROLL for (int r = 0; r < R; r++) {
    UNROLL for (int v = 0; v < V; v++) store(to + r * stride + v * kLanes, tile[r][v]);
  }
}

// Loads up to a vector of elements, padded with zeros, so that a row's tail takes the same path as the rest.
template <class T>
INLINE Vec load_padded(const T* from, int64_t count) {
  if (count >= kLanes) return load(from);
  T padded[kLanes] = {};
  std::memcpy(padded, from, count * sizeof(T));
  return load(padded);
}

// Stores no more than the first `count` lanes.
INLINE void store_up_to(float* to, Vec value, int64_t count) {
  if (count >= kLanes) return store(to, value);
  std::memcpy(to, &value, count * sizeof(float));
}

// Each of these asks for the cache line at an address, to be read soon. A prefetch never faults, at any address.
INLINE void prefetch_to_l1(const void* address) { __builtin_prefetch(address, 0, 3); }
INLINE void prefetch_to_l2(const void* address) { __builtin_prefetch(address, 0, 2); }
INLINE void prefetch_non_temporal(const void* address) { __builtin_prefetch(address, 0, 0); }

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Turns a run-time count from 1 to Max into a template argument, by calling body(std::integral_constant<int, count>).
// Each height of tile thus gets its own unrolled code.
template <int Max, class Body>
INLINE void with_constant(int64_t count, Body&& body) {
  if constexpr (Max > 1) {
    if (count < Max) return with_constant<Max - 1>(count, body);
  }
  body(std::integral_constant<int, Max>{});
}
