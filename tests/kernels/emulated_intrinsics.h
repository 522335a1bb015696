// Stands in for <immintrin.h>. SIMDe implements most intrinsics in plain C, and the others are spelt out here, from
// Intel's descriptions.
#pragma once
#include <sys/syscall.h>

#include <cassert>
#include <cstring>

#undef __AVX512F__
#define SIMDE_NO_NATIVE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

template <class To, class From>
To lanes(const void* from, int skip = 0) {
  To to;
  for (size_t i = 0; i < sizeof to / 4; i++) {
    From each;
    memcpy(&each, (From*)from + skip + i, sizeof each);
    to[i] = each;
  }
  return to;
}

typedef int Ints __attribute__((vector_size(64)));
typedef uint16_t Halves __attribute__((vector_size(64)));
#undef _mm512_dpbf16_ps
#undef _mm512_madd_epi16
#define __m512bh Halves
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm256_cvtph_ps(v) [](__m128i x) { return lanes<__m256, _Float16>(&x); }(v)
#define _mm512_cvtepu16_epi32(v) [](__m256i x) { return lanes<Ints, uint16_t>(&x); }(v)
#define _mm512_cvtepi8_epi32(v) [](__m128i x) { return lanes<Ints, int8_t>(&x); }(v)
#define _mm512_cvtepi32_ps(v) __builtin_convertvector(v, __m512)
#define _mm512_cvtph_ps(v) [](__m256i x) { return lanes<__m512, _Float16>(&x); }(v)
#define _mm512_extractf32x8_ps(v, half) lanes<__m256, float>(&v, 8 * half)
#define asm(...)

template <class V>
V add_byte_products(V sums, V unsigned_bytes, V signed_bytes) {
  int32_t totals[sizeof(V) / 4];
  memcpy(totals, &sums, sizeof sums);
  for (size_t i = 0; i < sizeof(V); i++) totals[i / 4] += ((uint8_t*)&unsigned_bytes)[i] * ((int8_t*)&signed_bytes)[i];
  memcpy(&sums, totals, sizeof sums);
  return sums;
}

#undef _mm512_dpbusd_epi32
#define _mm512_dpbusd_epi32 add_byte_products<__m512i>
#define _mm256_dpbusd_avx_epi32 add_byte_products<__m256i>

template <class V>
V add_short_products(V sums, V a, V b) {
  int32_t totals[sizeof(V) / 4];
  memcpy(totals, &sums, sizeof sums);
  for (size_t i = 0; i < sizeof(V) / 2; i++) totals[i / 2] += ((int16_t*)&a)[i] * ((int16_t*)&b)[i];
  memcpy(&sums, totals, sizeof sums);
  return sums;
}

#define _mm256_dpwssd_avx_epi32 add_short_products<__m256i>
#undef _mm512_dpwssd_epi32
#define _mm512_dpwssd_epi32 add_short_products<__m512i>

inline float from_bf16(uint16_t bits) {
  const uint32_t word = uint32_t(bits) << 16;
  float value;
  memcpy(&value, &word, sizeof value);
  return value;
}

inline __m512bh _mm512_cvtne2ps_pbh(__m512 high, __m512 low) {
  __m512bh result;
  for (int i = 0; i < 32; i++) {
    const uint32_t bits = ((Ints)(i < 16 ? low : high))[i % 16];
    result[i] = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  return result;
}

inline __m512 _mm512_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
  for (int i = 0; i < 32; i++) sums[i / 2] += from_bf16(a[i]) * from_bf16(b[i]);
  return sums;
}

// The tile unit. The request for it becomes a call that always succeeds.
#undef SYS_arch_prctl
#define SYS_arch_prctl SYS_sched_yield

inline thread_local union {
  float floats[16][16];
  uint16_t halves[16][32];
} tiles[8];
inline thread_local bool are_tiles_configured = false;

// Only eight tiles of the largest shape are emulated. The real instruction faults if a reserved byte is set.
inline void _tile_loadconfig(const void* config) {
  uint8_t expected[64] = {/*palette=*/1};
  for (int tile = 0; tile < 8; tile++) {
    expected[16 + 2 * tile] = 64;
    expected[48 + tile] = 16;
  }
  are_tiles_configured = memcmp(config, expected, sizeof expected) == 0;
}

inline void _tile_zero(int tile) {
  assert(are_tiles_configured);
  tiles[tile] = {};
}

inline void _tile_loadd(int tile, const void* from, size_t stride) {
  for (int line = 0; line < 16; line++) memcpy(tiles[tile].floats[line], (const char*)from + line * stride, 64);
}

inline void _tile_stored(int tile, void* to, size_t stride) {
  for (int line = 0; line < 16; line++) memcpy((char*)to + line * stride, tiles[tile].floats[line], 64);
}

inline void _tile_dpbf16ps(int sums, int a, int b) {
  for (int m = 0; m < 16; m++) {
    for (int k = 0; k < 32; k++) {
      for (int n = 0; n < 16; n++) {
        tiles[sums].floats[m][n] += from_bf16(tiles[a].halves[m][k]) * from_bf16(tiles[b].halves[k / 2][2 * n + k % 2]);
      }
    }
  }
}
