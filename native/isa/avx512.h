// AVX-512, with or without VNNI: 32 registers of 16 floats.
#pragma once

#include <immintrin.h>

#define FORERUN_LANES 16
#include "kernels/vector.h"

namespace forerun {
namespace {

constexpr int kFloatTileRows = 12, kIntegerTileRows = 8;

inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats accumulate(Floats sum, Floats a, Floats b) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
inline Floats from_halves(Halves halves) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(halves)); }
inline Halves to_halves(Floats x) {
  return Halves(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
}

inline Words look_up(Table table, Words indices) {
  return Words(_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xffff, __m128i(table)), __m512i(indices)));
}

#ifdef __AVX512VNNI__
constexpr int kByteOffset = 128;  // VNNI multiplies unsigned by signed bytes
constexpr bool kShortSums = false;

inline Ints dot_bytes(bool, Ints sum, Words weights, Words x) {
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
  return sum;
}
constexpr auto dot_small = dot_bytes;
inline Ints small_total(Ints sum) { return sum; }
#else
// The same steps as in avx2.cpp, which gives the reasons.
constexpr int kByteOffset = 0;
constexpr bool kShortSums = true;

inline Ints small_total(Ints sum) { return Ints(_mm512_madd_epi16(__m512i(sum), _mm512_set1_epi16(1))); }

inline Ints dot_small(bool first, Ints sum, Words weights, Words x) {
  const Ints pairs = Ints(_mm512_maddubs_epi16(__m512i(weights), __m512i(x)));
  if (first) return pairs;
  asm volatile("vpaddw %1, %0, %0" : "+v"(sum) : "v"(pairs));
  return sum;
}

inline Ints dot_bytes(bool first, Ints sum, Words weights, Words x) {
  const __m512i w = __m512i(weights),
                turned = _mm512_mask_sub_epi8(__m512i(x), _mm512_movepi8_mask(w), __m512i{}, __m512i(x));
  const Ints quads = small_total(Ints(_mm512_maddubs_epi16(_mm512_abs_epi8(w), turned)));
  if (first) return quads;
  asm volatile("vpaddd %1, %0, %0" : "+v"(sum) : "v"(quads));
  return sum;
}
#endif

}  // namespace
}  // namespace forerun
