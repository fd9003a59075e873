// Weights that are integers times a scale. The input is rounded to 8 bits with a scale for each
// row and group, never for a pass, so these are invariant too.
#pragma once

#include "kernels/floating.h"
#include "kernels/levels.h"

namespace forerun {
namespace {

// Walks along a panel's scales. A group has one or two halves for each output; nested, it has two
// factors of a byte, and the first of each eight groups is preceded by their two halves.
struct Scales {
  Scaling scaling;
  char* next;
  char* halves = nullptr;

  // Returns where the factors lie.
  [[gnu::always_inline]] char* advance(int group) {
    if (!scaling.nested || group % kNest == 0)
      halves = next, next += (scaling.nested || scaling.biased ? 2 : 1) * kVectorBytes;
    char* factors = next;
    if (scaling.nested) next += kVectorBytes;
    return factors;
  }

  // Number 0 is the scale, and number 1 the bias or the later span's scale.
  [[gnu::always_inline]] Floats read(const char* factors, int number, int half) const {
    const Floats outer = from_halves(load<Halves>(halves + (2 * number + half) * sizeof(Halves)));
    if (!scaling.nested) return outer;
    const Ints factor = Ints(load<Words>(factors) << 8 * (3 - 2 * number - half)) >> 24;
    return outer * __builtin_convertvector(factor, Floats);
  }
};

struct QuantizedInput {
  int8_t values[kGroup];
  float scale;
  // Each span's sum of the input: for the bias, or else times what takes the levels' zero out.
  float sums[2];
};

template <int kZero, int kSpan>
void round_input(const float* x, char* packed) {
  // Compared as integers, a NaN is the largest magnitude, and so reaches the logits through the scale.
  const auto larger = [](Floats a, Floats b) { return Floats(at_least(Ints(a), Ints(b))); };
  Floats peaks{}, sums[2] = {};
  for (int i = 0; i < kGroup; i += kLanes) peaks = larger(magnitude(load<Floats>(x + i)), peaks);
  QuantizedInput input{};
  input.scale = reduce(peaks, larger) / 127;
  const float inverse = input.scale > 0x1p-126f ? 1 / input.scale : 0;
  for (int i = 0; i < kGroup; i += kLanes) {
    const Floats rounded = load<Floats>(x + i) * inverse + kRounder;
    store(input.values + i, __builtin_convertvector(Ints(rounded), Bytes));
    sums[i / kQuad / kSpan] += rounded - kRounder;
  }
  for (int span = 0; span < kStripes / kSpan; ++span)
    input.sums[span] = -kZero * total(sums[span]) * input.scale;
  store(packed, input);
}

template <class Levels>
struct Quantized {
  static constexpr int kInputBytes = sizeof(QuantizedInput), kTileRows = kIntegerTileRows;

  static void read_output(Panel panel, int output, int inputs, float* out) {
    Scales scales{panel.scaling, panel.scales};
    const int half = output / kLanes, lane = output % kLanes, zero = panel.scaling.biased ? 0 : Levels::kZero;
    for (int group = 0; group < whole_groups(inputs); ++group, panel.weights += panel.step) {
      const char* factors = scales.advance(group);
      const float bias = panel.scaling.biased ? scales.read(factors, 1, half)[lane] : 0;
      Words planes[Levels::kPlanes + 1];
      for (int i = 0; i < Levels::kPlanes; ++i)
        planes[i] = load<Words>(panel.weights + (kStripes + i) * panel.stripe);
      for (int q = 0; q < kStripes; ++q) {
        const uint32_t quad = Levels::read(panel.weights + q * panel.stripe, planes, q, half)[lane];
        const float scale = scales.read(factors, q / Levels::kSpan, half)[lane];
        for (int i = 0, k = group * kGroup + q * kQuad; i < kQuad && k < inputs; ++i, ++k)
          out[k] = scale * int8_t((quad >> 8 * i) - zero) + bias;
      }
    }
  }

  template <int R>
  [[gnu::always_inline]] static void add_groups(Floats (&sums)[R][2], const Tile& tile) {
    Scales scales{tile.panel.scaling, tile.panel.scales};
    const ptrdiff_t stripe = tile.panel.stripe;
    const char* input = tile.input;
    for (int group = 0; group < tile.groups; ++group, input += R * kInputBytes) {
      const char *weights = tile.panel.weights + group * tile.panel.step,
                 *fetch = tile.fetch + group * tile.fetch_step, *factors = scales.advance(group);
      prefetch(factors + kScalesAhead, 2 * kVectorBytes);
      Words planes[Levels::kPlanes + 1];
      FORERUN_UNROLL for (int i = 0; i < Levels::kPlanes; ++i) {
        planes[i] = load<Words>(weights + (kStripes + i) * stripe);
        prefetch(fetch + (kStripes + i) * stripe, kVectorBytes);
      }
      FORERUN_UNROLL for (int first = 0; first < kStripes; first += Levels::kRun) {
        Ints exact[R][2] = {};
        FORERUN_UNROLL for (int q = first; q < first + Levels::kRun;
                            ++q, weights += stripe, fetch += stripe) {
          hide(weights, fetch);
          prefetch(fetch, Levels::kQuadBytes);
          const Words left = Levels::read(weights, planes, q, 0), right = Levels::read(weights, planes, q, 1);
          FORERUN_UNROLL for (int r = 0; r < R; ++r) {
            const Words x = Words{} + load<uint32_t>(input + r * kInputBytes + q * kQuad);
            exact[r][0] = Levels::dot(q == first, exact[r][0], left, x);
            exact[r][1] = Levels::dot(q == first, exact[r][1], right, x);
          }
        }
        const int span = first / Levels::kSpan;
        const Floats scale[] = {scales.read(factors, span, 0), scales.read(factors, span, 1)};
        const bool opens = first % Levels::kSpan == 0;
        if (Levels::kZero == 0 || !opens) {
          rescale<Sum::unused>(sums, exact, scale, nullptr, input, span);
        } else if (kMayBeBiased && scales.scaling.biased) {
          const Floats bias[] = {scales.read(factors, 1, 0), scales.read(factors, 1, 1)};
          rescale<Sum::times_bias>(sums, exact, scale, bias, input, span);
        } else {
          rescale<Sum::added>(sums, exact, scale, nullptr, input, span);
        }
      }
    }
  }

 private:
  static constexpr int kScalesAhead = 1024;
  static constexpr bool kMayBeBiased = Levels::kZero == 8 || Levels::kZero == 16;
  enum class Sum { unused, added, times_bias };

  template <Sum kSum, int R>
  [[gnu::always_inline]] static void rescale(Floats (&sums)[R][2], const Ints (&exact)[R][2],
                                             const Floats* scale, const Floats* bias, const char* input,
                                             int span) {
    FORERUN_UNROLL for (int r = 0; r < R; ++r) {
      const char* row = input + r * kInputBytes;
      const Floats unit = splat(load<float>(row + offsetof(QuantizedInput, scale)));
      const Floats sum = splat(load<float>(row + offsetof(QuantizedInput, sums) + span * sizeof(float)));
      FORERUN_UNROLL for (int half = 0; half < 2; ++half) {
        const Floats dot = __builtin_convertvector(Levels::total(exact[r][half]), Floats);
        if constexpr (kSum == Sum::times_bias) sums[r][half] = fma(bias[half], sum, sums[r][half]);
        sums[r][half] =
            fma(kSum == Sum::added ? fma(dot, unit, sum) : dot * unit, scale[half], sums[r][half]);
      }
    }
  }
};

}  // namespace
}  // namespace forerun
