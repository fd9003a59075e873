// The ways in which a quantized format scales its levels. Each says how its scales lie in a
// panel, how a row is rounded for it, and how a tile's integer sums become its totals.
//
// A row is rounded to 8 bits with its own units, never a pass's, so these are invariant too.
#pragma once

#include "blocks.h"
#include "kernels/levels.h"
#include "kernels/product.h"

namespace forerun {
namespace {

template <class Sums>
struct QuantizedGroup {
  int8_t values[kGroup * Sums::kSteps];  // for each quad, a word for each step
  float unit;
  uint32_t sum;       // of the values, for the bias, in the form that the scaling wants
  uint32_t steps;     // of the span's unit that the group's values count in, where the scaling is nested
  int32_t starts[2];  // of each part's integer sum
};

template <class Sums>
inline const QuantizedGroup<Sums>& group_input(const Tile& tile, int row, int group) {
  return reinterpret_cast<const QuantizedGroup<Sums>*>(tile.input)[row * kSpanGroups + group];
}

struct PartSums {
  int of[2];
};

// Fills in all but the sum.
template <class Sums>
[[gnu::always_inline]] inline PartSums round_group(const float* x, float unit, float inverse,
                                                   QuantizedGroup<Sums>& packed) {
  Words sums[Sums::kParts] = {};
  FORERUN_UNROLL for (int i = 0; i < kGroup; i += kLanes) {
    const Ints rounded = Ints(Words(load<Floats>(x + i) * inverse + kRounder) << 24) >> 24;
    if constexpr (Sums::kSteps == 1) {
      store(packed.values + i, to_bytes(rounded));
    } else {
      Ints order;  // each quad's even inputs, and then its odd ones
      FORERUN_UNROLL for (int lane = 0; lane < kLanes; ++lane) order[lane] =
          rounded[(lane & ~3) | (lane >> 1 & 1) | (lane << 1 & 2)];
      store(packed.values + 2 * i, __builtin_convertvector(order, Halves));
    }
    sums[i * Sums::kParts / kGroup] += Words(rounded);
  }
  packed.unit = unit;
  FORERUN_UNROLL for (int part = 0; part < Sums::kParts && Sums::kZero; ++part) {
    Words later{};  // the last two inputs of each quad, which have the upper short sum
    FORERUN_UNROLL for (int i = 0; i < kLanes && Sums::kShort; ++i) later[i] = i & 2 ? -1 : 0;
    const uint32_t low = -Sums::kZero * total(sums[part] & ~later),
                   high = -Sums::kZero * total(sums[part] & later);
    packed.starts[part] = Sums::kShort ? (low & 0xffff) | high << 16 : low;
  }
  return {total(sums[0]), total(sums[Sums::kParts - 1])};
}

inline float inverse_of(float unit) { return unit > 0x1p-126f ? 1 / unit : 0; }

// A group's smallest unit that keeps the bounds of `BoundedSums`, from the one that its peak needs.
inline float bounded_unit(const float* x, float unit) {
  const float inverse = inverse_of(unit);
  Floats pairs{};
  const Floats squares = running_sums(kGroup, [&](int i, int) {
    const Floats level = load<Floats>(x + i) * inverse;
    pairs =
        larger_magnitude(magnitude(level + shuffle(level, level, [](int lane) { return lane ^ 1; })), pairs);
    return level * level;
  });
  // As in `sum_over`, down to the four lanes of a quad.
  Floats strands = squares;
  FORERUN_UNROLL for (int step = kLanes / 2; step > 2; step /= 2) strands +=
      shuffle(strands, strands, [=](int lane) { return lane ^ step; });
  const float length = __builtin_sqrtf(at_least(strands[0] + strands[1], strands[2] + strands[3]));
  return unit * at_least(at_least(largest_magnitude(pairs) / 127, length / kStrandInputsLength), 1.f);
}

inline Floats read_halves(const char* from, int index) {
  return from_halves(load<Halves>(from + index * sizeof(Halves)));
}

constexpr int kScalesAhead = 1024;

// A weight is `scale` times its level, plus `bias`.
struct Line {
  float scale, bias;
};

// Each group has a scale, and perhaps a bias, as halves: [number][output]. The input has a unit for each
// group.
template <class Sums>
struct Flat {
  static constexpr int kNumbers = 1 + Sums::kBiased, kGroupBytes = kNumbers * kVectorBytes, kSpanBytes = 0;
  struct Scales {
    Floats numbers[kSpanGroups][kNumbers][2];
  };

  static void write(char* span, int group, int output, const StoredGroup& stored) {
    for (int number = 0; number < kNumbers; ++number)
      store(span + group * kGroupBytes + 2 * (number * kPanel + output), stored.halves[number]);
  }

  static Line line(const char* span, int group, int, int output) {
    const auto number = [&](int i) {
      return read_halves(span + group * kGroupBytes, 2 * i + output / kLanes)[output % kLanes];
    };
    return {number(0), Sums::kBiased ? number(1) : 0};
  }

  static void read(const char* span, int groups, Scales& scales) {
    for (int group = 0; group < groups; ++group, span += kGroupBytes) {
      prefetch(span + kScalesAhead, kGroupBytes);
      FORERUN_UNROLL for (int i = 0; i < 2 * kNumbers; ++i) scales.numbers[group][i / 2][i % 2] =
          read_halves(span, i);
    }
  }

  static void round_span(const float* x, int size, char* packed) {
    for (auto* own = reinterpret_cast<QuantizedGroup<Sums>*>(packed); size > 0;
         size -= kGroup, x += kGroup, ++own) {
      float unit = peak_of(x, kGroup) / 127;
      if (Sums::kBounded) unit = bounded_unit(x, unit);
      const int sum = round_group<Sums>(x, unit, inverse_of(unit), *own).of[0];
      if (Sums::kBiased) store(&own->sum, sum * unit);
    }
  }

  template <int R>
  struct Totals {
    Floats totals[R][2];
    Ints dots[R][2];

    [[gnu::always_inline]] void start(const Tile& tile) {
      FORERUN_EACH_SUM(r, half) totals[r][half] = tile.totals[r][half];
    }
    [[gnu::always_inline]] void add(const Tile& tile, int group, int quad, const Ints (&sums)[R][2]) {
      const auto& numbers = reinterpret_cast<const Scales*>(tile.panel.scales)->numbers[group];
      FORERUN_EACH_SUM(r, half) dots[r][half] = Sums::total(sums[r][half]) + (quad ? dots[r][half] : Ints{});
      if (quad + Sums::kRun < kStripes) return;
      FORERUN_EACH_SUM(r, half) {
        const auto& input = group_input<Sums>(tile, r, group);
        if constexpr (Sums::kBiased)
          totals[r][half] = fma(numbers[1][half], Floats(splat_word(&input.sum)), totals[r][half]);
        totals[r][half] = fma(to_floats(dots[r][half]) * input.unit, numbers[0][half], totals[r][half]);
      }
    }
    [[gnu::always_inline]] void finish(const Tile& tile) {
      FORERUN_EACH_SUM(r, half) tile.totals[r][half] = totals[r][half];
    }
  };
};

// As `Flat`, but a group's scale is one byte e for each output, and stands for 2^(e - 128). A half could hold
// only a sixth of that range.
template <class Sums>
struct PowersOfTwo : Flat<Sums> {
  static constexpr int kGroupBytes = kPanel;

  static Floats powers(const char* span, int group, int half) {
    const Ints e = from_bytes(span + group * kGroupBytes + half * kLanes) & 0xff;
    return Floats(at_least((e - 1) * (1 << 23), (e + 1) << 21));  // the latter for the two subnormal ones
  }

  static void write(char* span, int group, int output, const StoredGroup& stored) {
    store(span + group * kGroupBytes + output, uint8_t(stored.halves[0]));
  }

  static Line line(const char* span, int group, int, int output) {
    return {powers(span, group, output / kLanes)[output % kLanes], 0};
  }

  static void read(const char* span, int groups, typename Flat<Sums>::Scales& scales) {
    prefetch(span + kScalesAhead, kSpanGroups * kGroupBytes);
    for (int group = 0; group < groups; ++group)
      FORERUN_UNROLL for (int half = 0; half < 2; ++half) scales.numbers[group][0][half] =
          powers(span, group, half);
  }
};

}  // namespace
}  // namespace forerun
