// AVX-512 with VNNI: 32 registers of 16 floats.
#pragma once

#include <immintrin.h>

#define FORERUN_LANES 16
#include "kernels/vector.h"

namespace forerun {
namespace {

constexpr int kFloatTileRows = 12, kIntegerTileRows = 6;
constexpr int kByteOffset = 128;  // VNNI multiplies unsigned by signed bytes

inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats accumulate(Floats sum, Floats a, Floats b) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
inline Floats from_halves(Halves halves) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(halves)); }
inline Halves to_halves(Floats x) {
  return Halves(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
}

inline Ints dot_bytes(Ints sum, Words weights, Words x) {
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
  return sum;
}
inline Ints dot_nibbles(Ints sum, Words weights, Words x) { return dot_bytes(sum, weights, x); }
inline Ints nibble_total(Ints sum) { return sum; }

}  // namespace
}  // namespace forerun
