// The scaling of K-quants and the IQ types, in which a span's scale has a small integer factor for each
// group.
#pragma once

#include "kernels/scales.h"

namespace forerun {
namespace {

// A span has a scale, and perhaps a bias, which each group multiplies by small integers. The input is
// nested too, so all of that stays in integers: a group counts in 1 to 8 times the span's unit. With one unit
// for all, a single outlier would cost the other groups three bits.
//
// The two halves come first, as [number][output]. Then come the bytes, as [number][group][output]. Number 1
// is the later part's factor or the bias's, and the biases' lie as pairs of groups, ready for `add_pairs`.
template <class Sums>
struct Nested {
  static constexpr int kGroupBytes = 0, kSpanBytes = (2 + kSpanGroups) * kVectorBytes;
  static constexpr int kPairGroups = 2 / Sums::kParts;  // that two parts take up
  struct Scales {
    Floats outer[2][2];
    Ints factors[kSpanGroups][Sums::kParts][2];
    Words biases[kSpanGroups / kPairGroups][2];
  };

  static int place(int number, int group, int output) {
    const int within = number && Sums::kBiased
                           ? group / 2 * 2 * kPanel + output % kLanes * 4 + group % 2 * 2 + output / kLanes
                           : group * kPanel + output;
    return 2 * kVectorBytes + number * kSpanGroups * kPanel + within;
  }

  static void write(char* span, int group, int output, const StoredGroup& stored) {
    for (int number = 0; number < 2; ++number) {
      store(span + 2 * (number * kPanel + output), stored.halves[number]);
      store(span + place(number, group, output), stored.factors[number]);
    }
  }

  static Line line(const char* span, int group, int part, int output) {
    const auto number = [&](int i) {
      return read_halves(span, 2 * i + output / kLanes)[output % kLanes] *
             load<int8_t>(span + place(i, group, output));
    };
    return {number(part), Sums::kBiased ? number(1) : 0};
  }

  static void read(const char* span, int, Scales& scales) {
    prefetch(span + kScalesAhead, kSpanBytes);
    FORERUN_UNROLL for (int i = 0; i < 4; ++i) scales.outer[i / 2][i % 2] = read_halves(span, i);
    FORERUN_UNROLL for (int group = 0; group < kSpanGroups; ++group) {
      FORERUN_UNROLL for (int i = 0; i < 2 * Sums::kParts; ++i) scales.factors[group][i / 2][i % 2] =
          Sums::factor(from_bytes(span + place(i / 2, group, i % 2 * kLanes)));
      if (Sums::kBiased)
        scales.biases[group / 2][group % 2] =
            load<Words>(span + place(1, group / 2 * 2, 0)) >> group % 2 * 8 & 0x00ff00ff;
    }
  }

  static void round_span(const float* x, int, char* packed) {
    constexpr int kMostSteps = 8;  // so that a group's sum fits 16 bits
    const float unit = peak_of(x, kSpan) / (127 * kMostSteps), inverse = inverse_of(unit);
    auto* groups = reinterpret_cast<QuantizedGroup<Sums>*>(packed);
    for (int group = 0; group < kSpanGroups; ++group, x += kGroup) {
      const float peak = peak_of(x, kGroup) * inverse;
      int steps = 1;
      FORERUN_UNROLL for (int i = 1; i < kMostSteps; ++i) steps += peak > 127.25f * i;
      // The upper short multiplies the other short sum's factor, or else a whole factor's sign.
      groups[group].steps = steps | (Sums::kShort ? steps : 1) << 16;
      const PartSums sums = round_group<Sums>(x, unit, inverse / steps, groups[group]);
      char* const pair = reinterpret_cast<char*>(&groups[group / kPairGroups * kPairGroups].sum);
      FORERUN_UNROLL for (int part = 0; part < Sums::kParts && Sums::kBiased; ++part)
          store(pair + 2 * (group % kPairGroups + part), int16_t(steps * sums.of[part]));
    }
  }

  template <int R>
  struct Totals {
    Ints dots[R][2];

    [[gnu::always_inline]] void start(const Tile&) {
      FORERUN_EACH_SUM(r, half) dots[r][half] = Ints{};
    }
    [[gnu::always_inline]] void add(const Tile& tile, int group, int quad, const Ints (&sums)[R][2]) {
      const auto& factors =
          reinterpret_cast<const Scales*>(tile.panel.scales)->factors[group][quad * Sums::kParts / kStripes];
      FORERUN_EACH_SUM(r, half) {
        const Words steps = splat_word(&group_input<Sums>(tile, r, group).steps);
        dots[r][half] += Sums::scaled(sums[r][half], Ints(Shorts(factors[half]) * Shorts(steps)));
      }
    }
    [[gnu::always_inline]] void finish(const Tile& tile) {
      const Scales& scales = *reinterpret_cast<const Scales*>(tile.panel.scales);
      FORERUN_UNROLL for (int r = 0; r < R; ++r) {
        Ints biases[2] = {};
        FORERUN_UNROLL for (int pair = 0; pair < kSpanGroups / kPairGroups && Sums::kBiased; ++pair)
            add_pairs(biases, scales.biases[pair][0], scales.biases[pair][1],
                      splat_word(&group_input<Sums>(tile, r, kPairGroups * pair).sum));
        FORERUN_UNROLL for (int half = 0; half < 2; ++half) {
          Floats sum = to_floats(dots[r][half]) * scales.outer[0][half];
          if (Sums::kBiased) sum = fma(to_floats(biases[half]), scales.outer[1][half], sum);
          tile.totals[r][half] = fma(sum, splat(group_input<Sums>(tile, r, 0).unit), tile.totals[r][half]);
        }
      }
    }
  };
};

// As `Nested`, where the factors are nibbles. After the halves, a word holds an output's eight nibbles of one
// part, as [number][output]. The biases' come last, four groups to a word, with a short for each part.
//
// With `kOdd`, a nibble n stands for 2n + 1. The span's scale is divided by `kDivisor`.
template <class Sums, bool kOdd, int kDivisor>
struct Nibbles : Nested<Sums> {
  static constexpr int kHalves = 1 + Sums::kBiased,
                       kSpanBytes = kHalves * (1 + 2 * Sums::kParts) * kVectorBytes;

  struct Place {
    int offset, shift;
  };
  static constexpr Place place(bool bias, int group, int part, int output) {
    const int number = bias ? Sums::kParts + group / 4 : part;
    return {(kHalves + 2 * number) * kVectorBytes + 4 * output, bias ? group % 4 * 4 + 16 * part : 4 * group};
  }

  static void write(char* span, int group, int output, const StoredGroup& stored) {
    for (int bias = 0; bias < kHalves; ++bias) {
      store(span + 2 * (bias * kPanel + output), stored.halves[bias]);
      for (int part = 0; part < Sums::kParts; ++part) {
        const auto [offset, shift] = place(bias, group, part, output);
        const uint32_t others = load<uint32_t>(span + offset) & ~(15u << shift);
        store(span + offset, others | (stored.factors[part] >> 4 * bias & 15u) << shift);
      }
    }
  }

  static Floats outer(const char* span, bool bias, int half) {
    return read_halves(span, 2 * bias + half) * (1.f / kDivisor);
  }
  [[gnu::always_inline]] static Words shifted(const char* span, Place at) {
    return load<Words>(span + at.offset) >> at.shift;
  }
  [[gnu::always_inline]] static Words factors(const char* span, bool bias, int group, int part, int half) {
    const Words nibbles = shifted(span, place(bias, group, part, half * kLanes)) & 15;
    return kOdd ? nibbles + nibbles + 1 : nibbles;
  }

  static Line line(const char* span, int group, int part, int output) {
    const auto number = [&](bool bias) {
      const int half = output / kLanes, lane = output % kLanes;
      return outer(span, bias, half)[lane] * factors(span, bias, group, part, half)[lane];
    };
    return {number(false), Sums::kBiased ? number(true) : 0};
  }

  static void read(const char* span, int, typename Nested<Sums>::Scales& scales) {
    prefetch(span + kScalesAhead, kSpanBytes);
    FORERUN_UNROLL for (int half = 0; half < 2; ++half) {
      FORERUN_UNROLL for (int bias = 0; bias < kHalves; ++bias) scales.outer[bias][half] =
          outer(span, bias, half);
      FORERUN_UNROLL for (int group = 0; group < kSpanGroups; ++group) {
        FORERUN_UNROLL for (int part = 0; part < Sums::kParts; ++part) scales.factors[group][part][half] =
            Sums::factor(Ints(factors(span, false, group, part, half)));
        if (Sums::kBiased)
          scales.biases[group][half] = shifted(span, place(true, group, 0, half * kLanes)) & 0x000f000f;
      }
    }
  }
};

template <class Sums>
using NestedNibbles = Nibbles<Sums, false, 1>;
template <class Sums>
using OddFactors = Nibbles<Sums, true, 1>;
template <class Sums>
using OddEighths = Nibbles<Sums, true, 8>;

}  // namespace
}  // namespace forerun
