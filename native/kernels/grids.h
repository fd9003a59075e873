// The IQ1, IQ2 and IQ3 types, in which four or eight weights are an entry of a *grid*, with their signs.
//
// An entry is a word of nibbles, each the rank of a weight among its type's magnitudes. The bytes' low
// nibbles are its first four weights, and their high ones the others. The grids come with the matrices.
#pragma once

#include "kernels/quantized.h"

namespace forerun {
namespace {

// Of the quads that `read_groups` gives: the lowest bit of each byte says whether that weight is negative.
inline Words negatives(Words quad) { return (quad >> 16) * 0x00204081 & kEachByte; }

// IQ3_S is the odd numbers from -15 to 15, so its grid is undone at load. Nibbles take a fifth more memory,
// and need no lookups. Read, they are the levels of five bits that Q5_0 has.
struct OddLevels : SmallLevels<4> {
  static constexpr int kGridEntries = 512;

  static void write(const Quads& stored, const Panel& group) {
    Quads nibbles;
    for (int i = 0; i < 2 * kStripes; ++i) {
      const Words quad = stored[i / 2][i % 2];
      Words ranks{};
      FORERUN_UNROLL for (int lane = 0; lane < kLanes; ++lane) ranks[lane] = group.grid[quad[lane] & 0xffff];
      nibbles[i / 2][i % 2] = (ranks | 8 * kEachByte) ^ negatives(quad) * 15;
    }
    SmallLevels<4>::write(nibbles, group);
  }

  [[gnu::always_inline]] static Words read(const Stripes& stripes, int, int half) {
    const Words both = load<Words>(stripes[kOwn]);
    return ((half ? both >> 3 : both + both) & 30 * kEachByte) | kEachByte;
  }
};

// A kind's `kValues` are in eighths of the scale, by rank and then by sign. IQ1 has no signs. Instead, each
// entry's weights of -1, 0 and 1 are all shifted by an eighth, up or down.
struct Iq1 {
  static constexpr int kEntryWeights = 8, kSigned = false;
  static constexpr Table kValues = {-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7};
};
struct Iq2 {
  static constexpr int kEntryWeights = 8, kSigned = true;
  static constexpr Table kValues = {8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43};
};
struct Iq3 {
  static constexpr int kEntryWeights = 4, kSigned = true;
  static constexpr Table kValues = {8, 24, 40, 56, 72, 88, 104, 124, -8, -24, -40, -56, -72, -88, -104, -124};
};

// The lookups take longer than memory does, so a group lies in one piece. Each half of its panel has the low
// bytes of its entries, as [entry][output], then each output's upper bits, and then each output's signs.
template <class Kind, int kEntries>
struct GridLevels : PlainLevels {
  static constexpr int kOwnStripes = 1, kGridEntries = kEntries, kOctets = kGroup / 8;
  static constexpr int kLookups = kGroup / Kind::kEntryWeights;
  static constexpr int kUpperBits = !Kind::kSigned ? 4 : kEntries > 256 ? 2 : 0;  // with a shift's sign
  static constexpr int kUpperAt = kLookups * kLanes, kSignsAt = kUpperAt + kUpperBits * kLookups / 8 * kLanes;
  static constexpr int kHalfBytes = kSignsAt + Kind::kSigned * kVectorBytes, kQuadBytes = 2 * kHalfBytes;

  static void write(const Quads& stored, const Panel& group) {
    for (int half = 0; half < 2; ++half) {
      char* const to = group.weights + half * kHalfBytes;
      Words upper{}, signs{};
      for (int i = 0; i < kLookups; ++i) {
        const Words entry = stored[i * kStripes / kLookups][half] & 0xffff;
        store(to + i * kLanes, __builtin_convertvector(entry, Bytes));
        upper |= entry >> 8 << i * kUpperBits;
      }
      for (int q = 0; q < kStripes; ++q) signs |= negatives(stored[q][half]) << (q % 2 * 4 + q / 2);
      if (kUpperBits == 2) store(to + kUpperAt, __builtin_convertvector(upper, Bytes));
      if (kUpperBits == 4) store(to + kUpperAt, __builtin_convertvector(upper, Halves));
      if (Kind::kSigned) store(to + kSignsAt, signs);
    }
  }

  // Calls take(group, quad, half, levels) for all of a span.
  template <class Take>
  [[gnu::always_inline]] static void read_span(const Panel& span, Take take) {
    constexpr int kHalves = 2 * kSpanGroups;
    alignas(kCacheLine) uint32_t entries[kHalves][kLookups * kLanes];
    const char* const stored = span.weights;
    const uint32_t* const grid = span.grid;
    for (int i = 0; i < kHalves && kUpperBits; ++i) {
      const Words upper = upper_bits(stored + i * kHalfBytes) << 8;
      FORERUN_UNROLL for (int j = 0; j < kLookups; ++j) {
        const Words low = Words(from_bytes(stored + i * kHalfBytes + j * kLanes)) & 0xff;
        store(entries[i] + j * kLanes, low | (upper >> j * kUpperBits & (kEntries - 256)));
      }
    }
    // One by one: many CPUs' gathers are slower, and several times slower under their microcode's
    // mitigations.
    for (int i = 0; i < kHalves; ++i) {
      prefetch(stored + (i + 2 * kHalves) * kHalfBytes, kHalfBytes);
      FORERUN_UNROLL for (int j = 0; j < kLookups * kLanes; ++j) {
        uint32_t entry = grid[kUpperBits ? entries[i][j] : uint8_t(stored[i * kHalfBytes + j])];
        asm("" : "+r"(entry));
        entries[i][j] = entry;
      }
    }
    for (int i = 0; i < kHalves; ++i) FORERUN_UNROLL for (int octet = 0; octet < kOctets; ++octet) {
        const uint32_t* const own = entries[i] + octet * kLookups / kOctets * kLanes;
        Words nibbles = load<Words>(own) | (signs(stored + i * kHalfBytes, octet) & 0x88888888);
        if (Kind::kEntryWeights == kQuad) nibbles |= load<Words>(own + kLanes) << 4;
        FORERUN_UNROLL for (int q = 0; q < 2; ++q)
            take(i / 2, 2 * octet + q, i % 2,
                 look_up(Kind::kValues ^ int8_t(kByteOffset), nibbles >> 4 * q & 15 * kEachByte));
      }
  }

 private:
  static Words upper_bits(const char* half) {
    if (kUpperBits == 2) return Words(from_bytes(half + kUpperAt));
    return __builtin_convertvector(load<Halves>(half + kUpperAt), Words);
  }
  // In the top bit of each nibble.
  [[gnu::always_inline]] static Words signs(const char* half, int octet) {
    if (Kind::kSigned) return load<Words>(half + kSignsAt) << (3 - octet);
    return Words(Ints(upper_bits(half) << (28 - 4 * octet)) >> 31);
  }
};

// Such a span is always unpacked first. Its rows are whole spans.
template <class Levels, class Sums>
struct InGrid : Quantized<UnpackedLevels<Sums::kSteps>, Sums, OddEighths> {
  using Unpacked = Quantized<UnpackedLevels<Sums::kSteps>, Sums, OddEighths>;
  static constexpr int kPackedTiles = 0;

  static void unpack(Tile& span, char* to) {
    Levels::read_span(span.panel, [to](int group, int quad, int half, Words levels) FORERUN_INLINE {
      char* const own = to + (group * kStripes + quad) * Unpacked::kQuadBytes;
      FORERUN_UNROLL for (int step = 0; step < Sums::kSteps; ++step)
          store(own + (2 * step + half) * kVectorBytes, Sums::step(levels, step));
    });
    span.fetch.stripe = 0;
  }

  static void read_output(Panel panel, int output, int inputs, float* out) {
    for (int first = 0; first < whole_groups(inputs);
         first += kSpanGroups, panel.weights += kSpanGroups * panel.step) {
      Quads span[kSpanGroups];
      Levels::read_span(
          panel, [&](int group, int quad, int half, Words levels) { span[group][quad][half] = levels; });
      for (int group = 0; group < kSpanGroups; ++group)
        for (int q = 0; q < kStripes; ++q)
          Unpacked::dequantize(panel, output, first + group, q, span[group][q][output / kLanes], inputs, out);
    }
  }
};

}  // namespace
}  // namespace forerun
