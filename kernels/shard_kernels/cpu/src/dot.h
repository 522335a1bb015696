// The dot-product instructions of this build's instruction set: on bytes, on 16-bit integers, and on bfloat16.
//
// A set without them multiplies in float32, and never rounds its inputs.
#pragma once

#include "simd.h"

#if defined(ISA_AVX512) || defined(ISA_AVX2) || (defined(ISA_NEON) && defined(__ARM_FEATURE_DOTPROD))
#define HAS_BYTE_DOT
#endif
#if defined(ISA_AVX512) || defined(ISA_AVX2)
#define HAS_SHORT_DOT
#endif
#if defined(ISA_AVX512) && defined(__AVX512BF16__)
#define HAS_BF16_DOT
#endif
#if defined(HAS_BF16_DOT) && defined(__AMX_BF16__)
#define HAS_AMX
#endif

// Whether dot_bytes() takes unsigned weights up to 255. Otherwise they are either at most 127, or signed.
#if (defined(ISA_AVX512) && defined(__AVX512VNNI__)) || (defined(ISA_AVX2) && defined(__AVXVNNI__))
#define HAS_VNNI
constexpr bool kTakesAnyUnsignedByte = true;
#else
constexpr bool kTakesAnyUnsignedByte = false;
#endif

using ByteVec = uint8_t __attribute__((vector_size(sizeof(Vec))));

// Each instruction set defines:
//   repeat_table(from)         a table of 16 bytes, as look_up_bytes() wants it
//   look_up_bytes(table, i)    the entry for each byte of i, which is below 16
// and if it has dot products on bytes:
//   dot_bytes<kSigned>(s, w, x)  s + the four products of the bytes of w and x, in each lane. x is from -127 to 127.
//   store_bytes(to, v)         the lanes, which fit, as signed bytes
// and if it has them on 16-bit integers:
//   dot_shorts(s, a, b)        s + the two products of the halves of a and b, in each lane
//   store_as_shorts(to, v)     the lanes, which fit, each rounded to the nearest integer

#if defined(ISA_AVX512)

INLINE BitVec repeat_table(const void* from) { return (BitVec)_mm512_broadcast_i32x4(load_as<__m128i>(from)); }

INLINE BitVec look_up_bytes(BitVec table, BitVec i) { return (BitVec)_mm512_shuffle_epi8((__m512i)table, (__m512i)i); }

template <bool kSigned>
INLINE IntVec dot_bytes(IntVec sums, BitVec weights, BitVec inputs) {
  __m512i w = (__m512i)weights;
  __m512i x = (__m512i)inputs;
#if defined(HAS_VNNI)
  return (IntVec)_mm512_dpbusd_epi32((__m512i)sums, w, x);
#else
  if (kSigned) {  // the signs move to the inputs, since the instruction takes unsigned weights
    x = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), _mm512_setzero_si512(), x);
    w = _mm512_abs_epi8(w);
  }
  return sums + (IntVec)_mm512_madd_epi16(_mm512_maddubs_epi16(w, x), _mm512_set1_epi16(1));
#endif
}

INLINE void store_bytes(int8_t* to, IntVec v) {
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  store(to, __builtin_convertvector(v, Bytes));
}

INLINE IntVec dot_shorts(IntVec sums, IntVec a, IntVec b) {
#if defined(HAS_VNNI)
  return (IntVec)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
#else
  return sums + (IntVec)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#endif
}

INLINE void store_as_shorts(int16_t* to, Vec v) {
  using Shorts = int16_t __attribute__((vector_size(kLanes * sizeof(int16_t))));
  // Adding 1.5 * 2^23 rounds a number to an integer, and leaves that integer in the low bits of the sum.
  store(to, __builtin_convertvector((IntVec)(v + 0x1.8p23f), Shorts));
}

#elif defined(ISA_AVX2)

INLINE BitVec repeat_table(const void* from) { return (BitVec)_mm256_broadcastsi128_si256(load_as<__m128i>(from)); }

INLINE BitVec look_up_bytes(BitVec table, BitVec i) { return (BitVec)_mm256_shuffle_epi8((__m256i)table, (__m256i)i); }

template <bool kSigned>
INLINE IntVec dot_bytes(IntVec sums, BitVec weights, BitVec inputs) {
  __m256i w = (__m256i)weights;
  __m256i x = (__m256i)inputs;
#if defined(HAS_VNNI)
  return (IntVec)_mm256_dpbusd_avx_epi32((__m256i)sums, w, x);
#else
  if (kSigned) {  // the signs move to the inputs, since the instruction takes unsigned weights
    x = _mm256_sign_epi8(x, w);
    w = _mm256_abs_epi8(w);
  }
  return sums + (IntVec)_mm256_madd_epi16(_mm256_maddubs_epi16(w, x), _mm256_set1_epi16(1));
#endif
}

INLINE void store_bytes(int8_t* to, IntVec v) {
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
  store(to, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
}

INLINE IntVec dot_shorts(IntVec sums, IntVec a, IntVec b) {
#if defined(HAS_VNNI)
  return (IntVec)_mm256_dpwssd_avx_epi32((__m256i)sums, (__m256i)a, (__m256i)b);
#else
  return sums + (IntVec)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#endif
}

INLINE void store_as_shorts(int16_t* to, Vec v) {
  const __m256i integers = _mm256_cvtps_epi32(v);
  store(to, _mm_packs_epi32(_mm256_castsi256_si128(integers), _mm256_extracti128_si256(integers, 1)));
}

#elif defined(ISA_NEON)

INLINE BitVec repeat_table(const void* from) { return load_as<BitVec>(from); }

INLINE BitVec look_up_bytes(BitVec table, BitVec i) { return (BitVec)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)i); }

#if defined(HAS_BYTE_DOT)
template <bool kSigned>
INLINE IntVec dot_bytes(IntVec sums, BitVec weights, BitVec inputs) {
  return (IntVec)vdotq_s32((int32x4_t)sums, (int8x16_t)weights, (int8x16_t)inputs);
}

INLINE void store_bytes(int8_t* to, IntVec v) {
  for (int lane = 0; lane < kLanes; lane++) to[lane] = v[lane];
}
#endif

#else

INLINE BitVec repeat_table(const void* from) { return load_as<BitVec>(from); }

INLINE BitVec look_up_bytes(BitVec table, BitVec i) {
  ByteVec entries;
  for (size_t byte = 0; byte < sizeof entries; byte++) entries[byte] = ((ByteVec)table)[((ByteVec)i)[byte]];
  return (BitVec)entries;
}

#endif

#if defined(HAS_BF16_DOT)

// sums + the two products of the halves of a and b, in each lane. Numbers too small to be normal count as zero.
INLINE Vec dot_pairs(Vec sums, Vec a, Vec b) { return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b); }

// Up to 2 * kLanes floats in order, each rounded to the nearest bfloat16, and padded with zeros.
INLINE Vec load_as_pairs(const float* from, int64_t count) {
  const Vec second = count > kLanes ? load_padded(from + kLanes, count - kLanes) : Vec{};
  return (Vec)_mm512_cvtne2ps_pbh(second, load_padded(from, count));
}

// Rounds `count` floats, and pads the result with zeros to whole vectors.
INLINE void round_to_bf16(const float* from, int64_t count, void* to) {
  for (int64_t i = 0; i < count; i += 2 * kLanes) store(static_cast<Bf16*>(to) + i, load_as_pairs(from + i, count - i));
}

#endif
