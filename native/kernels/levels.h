// The ways to store a quantized group's integers. Unpacked, a lane holds one output's quad, a byte
// for each input.
#pragma once

#include "kernels/vector.h"

namespace forerun {
namespace {

// A group of a panel, unpacked: [quad][half of the panel].
using Quads = Words[kStripes][2];

constexpr uint32_t kEachByte = 0x01010101;

// Where a quad's bits may lie: in its own stripe, in the last quad's, or in a plane, which is a
// further stripe that a few quads share. With fewer `kOwnStripes` than quads, neighbours have the same one.
enum Stripe { kOwn, kLast, kPlane };
using Stripes = const char* [3];

struct PlainLevels {
  static constexpr int kOwnStripes = kStripes, kPlanes = 0, kGridEntries = 0;
};

struct ByteLevels : PlainLevels {
  static constexpr int kQuadBytes = 2 * kVectorBytes;

  static void write(const Quads& quads, const Panel& group) {
    for (int q = 0; q < kStripes; ++q)
      for (int half = 0; half < 2; ++half)
        store(group.weights + q * group.stripe + half * kVectorBytes, quads[q][half]);
  }
  static Words read(const Stripes& stripes, int, int half) {
    return load<Words>(stripes[kOwn] + half * kVectorBytes);
  }
};

// A span that several tiles share, as its multiplications take it: [step][half] for each quad.
template <int kSteps>
struct UnpackedLevels : PlainLevels {
  static constexpr int kQuadBytes = 2 * kSteps * kVectorBytes;

  static Words operand(const char* quad, int step, int half) {
    return load<Words>(quad + (2 * step + half) * kVectorBytes);
  }
};

// Some bits of each byte.
struct Piece {
  Stripe stripe;
  int place, bits;
};

// Levels from 0 to 2^kBits - 1. The left half's are the low bits of the quad's own stripe. The right
// half's are pieced together from what is left, in as few pieces as can be.
template <int kBits>
struct SmallLevels : PlainLevels {
  static constexpr int kPlanes = 2 * (kBits - 4), kQuadBytes = kVectorBytes;

  // The lowest bits first.
  static constexpr Piece piece(int quad, int i) {
    constexpr Piece kFour[3] = {{kOwn, 4, 4}};
    constexpr Piece kFive[4][3] = {{{kPlane, 0, 5}},
                                   {{kLast, 5, 3}, {kOwn, 6, 2}},
                                   {{kPlane, 5, 3}, {kLast, 5, 1}, {kOwn, 5, 1}},
                                   {{kLast, 6, 2}, {kOwn, 5, 3}}};
    constexpr Piece kSix[2][3] = {{{kPlane, 0, 6}}, {{kLast, 6, 2}, {kOwn, 6, 2}, {kPlane, 6, 2}}};
    return kBits == 4 ? kFour[i] : kBits == 5 ? kFive[quad % 4][i] : kSix[quad % 2][i];
  }
  static constexpr uint32_t mask(int bits) { return ((1 << bits) - 1) * kEachByte; }

  static void write(const Quads& quads, const Panel& group) {
    Words stripes[kStripes + kPlanes] = {};
    FORERUN_UNROLL for (int q = 0; q < kStripes; ++q) {
      stripes[q] |= quads[q][0] & mask(kBits);
      FORERUN_UNROLL for (int i = 0, done = 0; i < 3; done += piece(q, i++).bits) {
        const auto [where, place, bits] = piece(q, i);
        stripes[where == kPlane ? kStripes + q * kPlanes / kStripes : q - where] |=
            (quads[q][1] >> done & mask(bits)) << place;
      }
    }
    for (int i = 0; i < kStripes + kPlanes; ++i) store(group.weights + i * group.stripe, stripes[i]);
  }

  [[gnu::always_inline]] static Words read(const Stripes& stripes, int quad, int half) {
    if (half == 0) return load<Words>(stripes[kOwn]) & mask(kBits);
    Words level{};
    FORERUN_UNROLL for (int i = 0, done = 0; i < 3; done += piece(quad, i++).bits) {
      const auto [where, place, bits] = piece(quad, i);
      if (bits) level |= load<Words>(stripes[where]) >> (place - done) & mask(bits) << done;
    }
    return level;
  }
};

// Levels of two or three bits. Two quads share a stripe for their lower two, and four a plane for the third.
template <int kBits>
struct TinyLevels : PlainLevels {
  static constexpr int kOwnStripes = kStripes / 2, kPlanes = 2 * (kBits - 2), kQuadBytes = kVectorBytes;

  static void write(const Quads& quads, const Panel& group) {
    Words stripes[kOwnStripes + 2] = {};
    FORERUN_UNROLL for (int i = 0; i < 2 * kStripes; ++i) {
      stripes[i / 4] |= (quads[i / 2][i % 2] & 3 * kEachByte) << i % 4 * 2;
      stripes[kOwnStripes + i / 8] |= (quads[i / 2][i % 2] >> 2 & kEachByte) << i % 8;
    }
    for (int i = 0; i < kOwnStripes + kPlanes; ++i) store(group.weights + i * group.stripe, stripes[i]);
  }

  [[gnu::always_inline]] static Words read(const Stripes& stripes, int quad, int half) {
    const int i = 2 * quad + half;
    const Words lower = load<Words>(stripes[kOwn]) >> i % 4 * 2 & 3 * kEachByte;
    if (kBits == 2) return lower;
    const Words plane = load<Words>(stripes[kPlane]);
    return lower | ((i % 8 < 2 ? plane << (2 - i % 8) : plane >> (i % 8 - 2)) & 4 * kEachByte);
  }
};

// Nibbles that stand for the unevenly spaced bytes of the IQ4 types.
struct TableLevels : SmallLevels<4> {
  static Words read(const Stripes& stripes, int quad, int half) {
    constexpr Table kValues = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
    return look_up(kValues ^ int8_t(kByteOffset), SmallLevels<4>::read(stripes, quad, half));
  }
};

// How unpacked levels multiply. A group has `kParts` with a scale each, and `kRun` quads share one
// exact sum. A level less `kZero` is the weight's integer; the input's `starts` take that zero out.
// A quad takes `kSteps` multiplications, each of a `step` of its levels with a word of the input.
struct PlainSums {
  static constexpr bool kBiased = false, kShort = false, kBounded = false;
  static constexpr int kParts = 1, kRun = kStripes, kSteps = 1;
#ifndef FORERUN_SHORT_SUMS
  static constexpr auto add = add_quads;
#endif

  static Words step(Words levels, int) { return levels; }
  static Ints total(Ints sum) { return sum; }
  static Ints factor(Ints number) { return number; }
  static Ints scaled(Ints sum, Ints factor) { return sum * factor; }
};

// Signed bytes, with the offset that the instruction set's dot product needs.
template <int kScales = 1>
struct ByteSums : PlainSums {
  static constexpr int kZero = kByteOffset, kParts = kScales, kRun = kStripes / kParts;
#ifdef FORERUN_SHORT_SUMS
  // Without VNNI, x86 saturates the products of whole bytes. Widening them to 16 bits costs less than moving
  // their signs over to the input, since all rows share it. A quad's even inputs go first, and then its odd.
  static constexpr int kSteps = 2;
  static constexpr auto add = add_widened;

  static Words step(Words levels, int odd) {
    return Words(SignedShorts(odd ? Shorts(levels) : Shorts(levels) << 8) >> 8);
  }
#endif
};

template <int kBits, bool kWithBias>
struct SmallSums : PlainSums {
  static constexpr bool kBiased = kWithBias;
  static constexpr int kZero = kBiased ? 0 : 1 << (kBits - 1), kParts = kBits < 4 || kBits == 6 ? 2 : 1;
#ifdef FORERUN_SHORT_SUMS
  // Without VNNI, x86 adds the products in 16 bits, where each sum takes half the inputs of a run. It
  // may wrap on the way, and ends within 16 * 16 * 127 or 8 * 32 * 127.
  static constexpr bool kShort = true;
  static constexpr int kRun = kBiased && kBits == 5 ? kStripes / 2 : kStripes / kParts;
  static constexpr auto add = add_small_quads;

  static Ints total(Ints sum) { return short_total(sum); }
  static Ints factor(Ints number) { return low_short_twice(number); }
  static Ints scaled(Ints sum, Ints factor) { return short_pairs(Words(sum), Words(factor)); }
#else
  static constexpr int kRun = kStripes / kParts;
#endif
};

// Nibbles that are floats of four bits. Doubled, they are integers of five bits, and so add up as Q5_0's do.
using Fp4Sums = SmallSums<5, kCentered>;
struct Fp4Levels : SmallLevels<4> {
  static Words read(const Stripes& stripes, int quad, int half) {
    constexpr Table kValues = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    return look_up(kValues + int8_t(Fp4Sums::kZero), SmallLevels<4>::read(stripes, quad, half));
  }
};

// Bytes that are rounded so that they multiply as fast as nibbles. A group has two *strands* of 16: the first
// two inputs of each quad, and the last two. The Euclidean lengths of a strand's weights and of its inputs
// are bounded, so by Cauchy-Schwarz their dot product fits a 16-bit sum. Two neighbouring inputs add up to at
// most 128, so their products with unsigned bytes do not saturate. Rounding adds at most 2 to a length.
constexpr float kStrandWeightsLength = 181 - 2.1f, kStrandInputsLength = 181 - 2.1f;

#ifdef FORERUN_SHORT_SUMS
struct BoundedSums : SmallSums<8, false> {
#else
struct BoundedSums : ByteSums<> {
#endif
  static constexpr bool kBounded = true;
};

}  // namespace
}  // namespace forerun
