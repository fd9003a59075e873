// NEON, with or without the dot product of bytes: 32 registers of 4 floats.
#pragma once

#include <arm_neon.h>

#define FORERUN_LANES 4
#include "kernels/vector.h"

namespace forerun {
namespace {

constexpr int kFloatTileRows = 12, kIntegerTileRows = 6;
constexpr int kByteOffset = 0;

inline Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline Floats accumulate(Floats sum, Floats a, Floats b) {
  asm volatile("fmla %0.4s, %1.4s, %2.4s" : "+w"(sum) : "w"(a), "w"(b));
  return sum;
}
inline Floats from_halves(Halves halves) { return vcvt_f32_f16(float16x4_t(halves)); }
inline Halves to_halves(Floats x) { return Halves(vcvt_f16_f32(x)); }

inline Words look_up(Table table, Words indices) { return Words(vqtbl1q_s8(table, uint8x16_t(indices))); }

#ifdef __ARM_FEATURE_DOTPROD
inline Ints dot_bytes(bool, Ints sum, Words weights, Words x) {
  asm volatile("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(weights), "w"(x));
  return sum;
}
#else
// Two products fit 16 bits, since the input is never -128.
inline Ints dot_bytes(bool, Ints sum, Words weights, Words x) {
  const int8x16_t a = int8x16_t(weights), b = int8x16_t(x);
  return vpadalq_s16(sum, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
}
#endif

constexpr bool kShortSums = false;
constexpr auto dot_small = dot_bytes;
inline Ints small_total(Ints sum) { return sum; }

}  // namespace
}  // namespace forerun
