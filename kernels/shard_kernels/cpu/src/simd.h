// The vector type of this build's instruction set, and the few operations that differ between sets.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#if defined(PORTABLE)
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

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

// kTileRows and kQueryRows are as many rows as keep a matrix or attention tile's sums in registers.
#if defined(ISA_AVX512)
constexpr int kLanes = 16, kTileRows = 6, kQueryRows = 12;
#elif defined(ISA_AVX2)
constexpr int kLanes = 8, kTileRows = 3, kQueryRows = 6;
#elif defined(ISA_NEON)
constexpr int kLanes = 4, kTileRows = 5, kQueryRows = 5;
#else
constexpr int kLanes = 4, kTileRows = 2, kQueryRows = 2;
#endif

using Vec = float __attribute__((vector_size(kLanes * 4)));
using IntVec = int32_t __attribute__((vector_size(kLanes * 4)));
using BitVec = uint32_t __attribute__((vector_size(kLanes * 4)));
using Vec4 = float __attribute__((vector_size(16)));

struct Bf16 { uint16_t bits; };
struct Fp16 { uint16_t bits; };

template <class V>
INLINE V load_as(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
INLINE void store(float* to, V value) { std::memcpy(to, &value, sizeof value); }

INLINE Vec splat(float value) { return value - Vec{}; }
INLINE Vec load(const float* from) { return load_as<Vec>(from); }

// Per instruction set: widening loads, a * b + c, and the lane sums of four vectors at once.
#if defined(ISA_AVX512) || defined(ISA_AVX2)
INLINE Vec4 sum_each(__m256 a, __m256 b, __m256 c, __m256 d) {
  __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
  return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}
#endif

#if defined(ISA_AVX512)
INLINE Vec load(const Bf16* from) { return (Vec)((BitVec)_mm512_cvtepu16_epi32(load_as<__m256i>(from)) << 16); }
INLINE Vec load(const Fp16* from) { return _mm512_cvtph_ps(load_as<__m256i>(from)); }
INLINE Vec load(const int8_t* from) { return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load_as<__m128i>(from))); }
INLINE Vec mul_add(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE __m256 fold(Vec v) { return _mm512_castps512_ps256(v) + _mm512_extractf32x8_ps(v, 1); }
INLINE Vec4 sum_each(Vec a, Vec b, Vec c, Vec d) { return sum_each(fold(a), fold(b), fold(c), fold(d)); }
#elif defined(ISA_AVX2)
INLINE Vec load(const Bf16* from) {
  // A broadcast load is free, so one shuffle does the work of a widening and a shift.
  const __m256i spread = _mm256_setr_epi8(-1, -1, 0, 1, -1, -1, 2, 3, -1, -1, 4, 5, -1, -1, 6, 7,
                                          -1, -1, 8, 9, -1, -1, 10, 11, -1, -1, 12, 13, -1, -1, 14, 15);
  return (Vec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_as<__m128i>(from)), spread);
}
INLINE Vec load(const Fp16* from) { return _mm256_cvtph_ps(load_as<__m128i>(from)); }
INLINE Vec load(const int8_t* from) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
}
INLINE Vec mul_add(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
#elif defined(ISA_NEON)
INLINE Vec load(const Bf16* from) { return (Vec)vshll_n_u16(load_as<uint16x4_t>(from), 16); }
INLINE Vec load(const Fp16* from) { return vcvt_f32_f16(load_as<float16x4_t>(from)); }
INLINE Vec load(const int8_t* from) {
  return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load_as<uint32_t>(from))))));
}
INLINE Vec mul_add(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
INLINE Vec4 sum_each(Vec a, Vec b, Vec c, Vec d) { return vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d)); }
#else
INLINE BitVec widen(const void* from) {
  using Halves = uint16_t __attribute__((vector_size(kLanes * 2)));
  return __builtin_convertvector(load_as<Halves>(from), BitVec);
}
INLINE Vec load(const Bf16* from) { return (Vec)(widen(from) << 16); }
INLINE Vec load(const Fp16* from) {
  BitVec bits = widen(from);
  // Scaling by 2^112 corrects the exponent's bias, for subnormal numbers too.
  BitVec magnitude = (BitVec)((Vec)((bits & 0x7fff) << 13) * 0x1p112f);
  BitVec not_finite = (BitVec)((bits & 0x7c00) == 0x7c00) & 0x7f800000;
  return (Vec)(magnitude | not_finite | (bits & 0x8000) << 16);
}
INLINE Vec load(const int8_t* from) { return __builtin_convertvector(IntVec{from[0], from[1], from[2], from[3]}, Vec); }
INLINE Vec mul_add(Vec a, Vec b, Vec c) { return a * b + c; }
INLINE Vec4 sum_each(Vec a, Vec b, Vec c, Vec d) {
  return (Vec4{a[0], b[0], c[0], d[0]} + Vec4{a[1], b[1], c[1], d[1]}) +
         (Vec4{a[2], b[2], c[2], d[2]} + Vec4{a[3], b[3], c[3], d[3]});
}
#endif

// Without this, the compiler may load a value again for each of its uses, and loads are as scarce as arithmetic.
INLINE Vec in_register(Vec value) {
#if defined(ISA_AVX512) || defined(ISA_AVX2)
  asm("" : "+v"(value));
#endif
  return value;
}

INLINE float sum(Vec v) { return sum_each(v, v, v, v)[0]; }
INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }

// Loads up to a vector of elements, padded with zeros, so that a row's tail takes the same path as the rest.
template <class T>
INLINE Vec load_some(const T* from, int64_t count) {
  if (count >= kLanes) return load(from);
  T padded[kLanes] = {};
  std::memcpy(padded, from, count * sizeof(T));
  return load(padded);
}

INLINE void store_some(float* to, Vec value, int64_t count) {
  if (count >= kLanes) return store(to, value);
  std::memcpy(to, &value, count * sizeof(float));
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Calls body(std::integral_constant<int, count>) for a run-time count from 1 to Max.
template <int Max, class Body>
INLINE void with_constant(int64_t count, Body&& body) {
  if constexpr (Max > 1) {
    if (count < Max) return with_constant<Max - 1>(count, body);
  }
  body(std::integral_constant<int, Max>{});
}
