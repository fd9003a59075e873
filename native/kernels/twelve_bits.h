// 12-bit packing of bf16 weights' integers. It loses nothing, since they have only eight significant bits.
// So each is an unsigned byte times a signed power of two, which a nibble picks. It needs `byte_pairs`.
#pragma once

#include "kernels/wide.h"

namespace forerun {
namespace {

// A quad is the bytes of its first two inputs, those of its last two, and the nibbles of both. Each
// 16 bits hold a weight of the panel's left half and one of its right half.
struct TwelveBits {
  static constexpr int kQuadBytes = 3 * kVectorBytes;
  // Reading gives the sum of both weights as the right one. That fits 16 bits, saves an instruction,
  // and is taken out again once for the span.
  static constexpr bool kRightHasLeft = true;

  static void write(char* quad, const Floats (&weights)[kQuad][2]) {
    Words bytes[2] = {}, nibbles{};
    FORERUN_UNROLL for (int i = 0; i < 2 * kQuad; ++i) {
      const int k = i / 2, place = k % 2 * 16 + i % 2 * 8;
      const Floats weight = weights[k][i % 2];
      const Words shift = Words(at_least(Ints(magnitude(weight)) >> 23, Ints{} + 134)) - 134;  // past 2^7
      const Floats byte = magnitude(weight) * Floats((127 - shift) << 23);
      bytes[k / 2] |= (Words(byte + kRounder) & 255) << place;
      nibbles |= ((shift & 7) | (Words(weight) >> 28 & 8)) << (place + k / 2 * 4);
    }
    store(quad, bytes[0]), store(quad + kVectorBytes, bytes[1]), store(quad + 2 * kVectorBytes, nibbles);
  }

  [[gnu::always_inline]] static void read(const char* quad, int k, Words& left, Words& both) {
    constexpr Table kPowers = {1, 2, 4, 8, 16, 32, 64, 0, -1, -2, -4, -8, -16, -32, -64, 0};
    asm volatile("" : "+r"(quad));  // load the nibbles twice: there is no register to hold them in
    const Words powers = look_up(kPowers, load<Words>(quad + 2 * kVectorBytes) >> 2 * k & 0x0f0f0f0f);
    const Words bytes = load<Words>(quad + k / 2 * kVectorBytes);
    left = byte_pairs(bytes, powers & 0x00ff00ff), both = byte_pairs(bytes, powers);
  }
};

struct PackedBf16 : Wide<TwelveBits> {
  using Unpacked = Wide<SixteenBits>;
  // With AVX-512's tall tiles, Ice Lake takes up to a tenth less time if a second one reads the 12 bits too.
  static constexpr int kPackedTiles = kLanes == 16 ? 2 : 1;
  static constexpr auto unpack = to_sixteen_bits;
};

}  // namespace
}  // namespace forerun
