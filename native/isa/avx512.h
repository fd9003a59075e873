// AVX-512, with or without VNNI: 32 registers of 16 floats.
#pragma once

#include <immintrin.h>

#define FORERUN_LANES 16
#include "kernels/vector.h"

namespace forerun {
namespace {

constexpr int kFloatTileRows = 12, kIntegerTileRows = 6;

inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats accumulate(Floats sum, Floats a, Floats b) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
inline Floats from_halves(Halves halves) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(halves)); }
inline Halves to_halves(Floats x) {
  return Halves(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
}

#ifdef __AVX512VNNI__
constexpr int kByteOffset = 128;  // VNNI multiplies unsigned by signed bytes

inline Ints dot_bytes(Ints sum, Words weights, Words x) {
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
  return sum;
}
inline Ints dot_nibbles(Ints sum, Words weights, Words x) { return dot_bytes(sum, weights, x); }
inline Ints nibble_total(Ints sum) { return sum; }
#else
// The same steps as in avx2.cpp, which gives the reasons.
constexpr int kByteOffset = 0;

inline Ints nibble_total(Ints sum) { return Ints(_mm512_madd_epi16(__m512i(sum), _mm512_set1_epi16(1))); }

inline Ints dot_nibbles(Ints sum, Words weights, Words x) {
  asm volatile("vpaddw %1, %0, %0" : "+v"(sum) : "v"(_mm512_maddubs_epi16(__m512i(weights), __m512i(x))));
  return sum;
}

inline Ints dot_bytes(Ints sum, Words weights, Words x) {
  const __m512i w = __m512i(weights),
                turned = _mm512_mask_sub_epi8(__m512i(x), _mm512_movepi8_mask(w), __m512i{}, __m512i(x));
  const Ints pairs = Ints(_mm512_maddubs_epi16(_mm512_abs_epi8(w), turned));
  asm volatile("vpaddd %1, %0, %0" : "+v"(sum) : "v"(nibble_total(pairs)));
  return sum;
}
#endif

}  // namespace
}  // namespace forerun
