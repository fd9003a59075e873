// The five ways to store a group's integers. Unpacked, a lane holds one output's quad, a byte for
// each input. Each says how it multiplies, and how many quads may share one integer sum.
#pragma once

#include "kernels/vector.h"

namespace forerun {
namespace {

// A group of a panel, unpacked: [quad][half of the panel].
using Quads = Words[kStripes][2];

constexpr uint32_t kEachByte = 0x01010101;

// Levels from 0 to 2^kBits - 1. The low nibbles are the panel's left half and the high nibbles its
// right half. Further bits lie in stripes of their own, past the quads'.
template <int kBits>
struct SmallLevels {
  static constexpr int kUpperBits = kBits - 4, kPlanes = 2 * kUpperBits;
  static constexpr int kQuadBytes = kVectorBytes, kZero = 1 << (kBits - 1);
  static constexpr int kSpan = kBits == 6 ? kStripes / 2 : kStripes;  // the quads under one scale
  static constexpr int kRun = kShortSums ? kStripes >> kUpperBits : kSpan;

  // Where a quad's upper bits lie, counting through a half's planes.
  static constexpr int plane(int quad, int half) { return quad * kUpperBits / 8 * 2 + half; }
  static constexpr int place(int quad) { return quad * kUpperBits % 8; }

  static void write(const Quads& quads, char* weights, ptrdiff_t stripe) {
    Words planes[kPlanes + 1] = {};
    for (int q = 0; q < kStripes; ++q) {
      store(weights + q * stripe, (quads[q][0] & 15 * kEachByte) | (quads[q][1] & 15 * kEachByte) << 4);
      for (int half = 0; half < 2 && kPlanes; ++half)
        planes[plane(q, half)] |= (quads[q][half] >> 4 & 3 * kEachByte) << place(q);
    }
    for (int i = 0; i < kPlanes; ++i) store(weights + (kStripes + i) * stripe, planes[i]);
  }

  [[gnu::always_inline]] static Words read(const char* weights, const Words* planes, int quad, int half) {
    const Words low = load<Words>(weights) >> 4 * half & 15 * kEachByte;
    if constexpr (kPlanes == 0) return low;
    const Words upper = planes[plane(quad, half)];
    const Words moved = place(quad) > 4 ? upper >> (place(quad) - 4) : upper << (4 - place(quad));
    return low | (moved & ((1 << kBits) - 16) * kEachByte);
  }

  static Ints dot(bool first, Ints sum, Words weights, Words x) { return dot_small(first, sum, weights, x); }
  static Ints total(Ints sum) { return small_total(sum); }
};

// Signed bytes, with the offset that the instruction set's dot product needs.
struct ByteLevels {
  static constexpr int kPlanes = 0, kQuadBytes = 2 * kVectorBytes, kZero = kByteOffset;
  static constexpr int kSpan = kStripes, kRun = kStripes;

  static void write(const Quads& quads, char* weights, ptrdiff_t stripe) {
    for (int q = 0; q < kStripes; ++q)
      for (int half = 0; half < 2; ++half)
        store(weights + q * stripe + half * kVectorBytes, quads[q][half] ^ kZero * kEachByte);
  }
  static Words read(const char* weights, const Words*, int, int half) {
    return load<Words>(weights + half * kVectorBytes);
  }
  static Ints dot(bool first, Ints sum, Words weights, Words x) { return dot_bytes(first, sum, weights, x); }
  static Ints total(Ints sum) { return sum; }
};

// Nibbles that stand for the unevenly spaced bytes of the IQ4 types.
struct TableLevels : ByteLevels {
  static constexpr int kQuadBytes = kVectorBytes;
  static constexpr auto write = SmallLevels<4>::write;

  static Words read(const char* weights, const Words*, int quad, int half) {
    constexpr Table kValues = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
    return look_up(kValues ^ int8_t(kZero), SmallLevels<4>::read(weights, nullptr, quad, half));
  }
};

}  // namespace
}  // namespace forerun
