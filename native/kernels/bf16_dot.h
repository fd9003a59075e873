// For an instruction set with a bf16 dot product, `dot_pairs`, which doubles the arithmetic on bf16
// weights. It rounds their input to bf16, as transformers does.
#pragma once

#include "kernels/floating.h"

namespace forerun {
namespace {

inline Floats round_to_bf16(Floats x) {
  const Words bits = Words(x);
  return x == x ? Floats((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000) : splat(__builtin_nanf(""));
}

struct Bf16Dot : Bf16 {
  static constexpr int kInputBytes = kGroup * 2;

  static void pack_input(const float* x, char* packed) {
    for (int i = 0; i < kGroup; i += kLanes)
      store(packed + 2 * i, __builtin_convertvector(Words(round_to_bf16(load<Floats>(x + i))) >> 16, Halves));
  }

  template <int R>
  static void quad(Floats (&sums)[R][2], const char* weights, const char* input, ptrdiff_t first) {
    FORERUN_UNROLL for (int k = 0; k < kQuad; k += 2)
        add_pairs(sums, load<Words>(weights + k * kVectorBytes),
                  load<Words>(weights + (k + 1) * kVectorBytes), input + 2 * (first + k));
  }

  template <int R>
  [[gnu::always_inline]] static void add_pairs(Floats (&sums)[R][2], Words left, Words right,
                                               const char* input) {
    FORERUN_UNROLL for (int r = 0; r < R; ++r) {
      const Words x = Words{} + load<uint32_t>(input + r * kInputBytes);
      sums[r][0] = dot_pairs(sums[r][0], left, x);
      sums[r][1] = dot_pairs(sums[r][1], right, x);
    }
  }
};

}  // namespace
}  // namespace forerun
