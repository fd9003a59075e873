// NEON, with or without the dot product of bytes: 32 registers of 4 floats.
#pragma once

#include <arm_neon.h>

#define FORERUN_LANES 4
#include "kernels/vector.h"

namespace forerun {
namespace {

constexpr int kWideTileRows = 12, kQuantizedTileRows = 6, kQuadsUnrolled = 1;
constexpr int kByteOffset = 0;

inline Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline Floats accumulate(Floats sum, Floats a, Floats b) {
  asm volatile("fmla %0.4s, %1.4s, %2.4s" : "+w"(sum) : "w"(a), "w"(b));
  return sum;
}
inline Floats from_halves(Halves halves) { return vcvt_f32_f16(float16x4_t(halves)); }
inline Halves to_halves(Floats x) { return Halves(vcvt_f16_f32(x)); }
inline Ints from_bytes(const char* from) { return __builtin_convertvector(load<Bytes>(from), Ints); }
inline Bytes to_bytes(Ints x) { return __builtin_convertvector(x, Bytes); }

// Each instruction takes four outputs' weights for one input. All rows of a tile share the unzipping.
inline void add_pairs(Ints (&sums)[2], Words left, Words right, Words x) {
  const int16x8_t first = vuzp1q_s16(int16x8_t(left), int16x8_t(right)),
                  second = vuzp2q_s16(int16x8_t(left), int16x8_t(right));
  asm volatile(
      "smlal %0.4s, %2.4h, %4.h[0]\n smlal2 %1.4s, %2.8h, %4.h[0]\n"
      "smlal %0.4s, %3.4h, %4.h[1]\n smlal2 %1.4s, %3.8h, %4.h[1]"
      : "+&w"(sums[0]), "+&w"(sums[1])
      : "w"(first), "w"(second), "x"(x));
}

inline Words look_up(Table table, Words indices) { return Words(vqtbl1q_s8(table, uint8x16_t(indices))); }

#ifdef __ARM_FEATURE_DOTPROD
inline Ints dot_bytes(Ints sum, Words weights, Words x) {
  asm volatile("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(weights), "w"(x));
  return sum;
}
#else
// Two products fit 16 bits, since the input is never -128.
inline Ints dot_bytes(Ints sum, Words weights, Words x) {
  const int8x16_t a = int8x16_t(weights), b = int8x16_t(x);
  return vpadalq_s16(sum, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
}
#endif

inline void add_quads(bool, Ints (&sums)[2], Words left, Words right, Words x) {
  sums[0] = dot_bytes(sums[0], left, x), sums[1] = dot_bytes(sums[1], right, x);
}

}  // namespace
}  // namespace forerun
