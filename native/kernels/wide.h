// The product of 16-bit integers, for bf16 and fp16 weights and for the KV cache.
//
// A span of an output's weights has a Euclidean length of at most 2^16, and a span of a row's inputs
// one below 2^15. By Cauchy-Schwarz their dot product fits 32 bits, so it is exact in any order.
#pragma once

#include "kernels/product.h"

namespace forerun {
namespace {

// Rounding a span adds at most 8 to its length, and measuring it in floats errs by less than 2.
constexpr float kWeightsLength = 0x1p16f - 16, kInputLength = 0x1p15f - 16;

struct WideInput {
  int16_t values[kSpan];
  float unit;
  char padding[12];
};

// The power of two that takes a magnitude into [2, 4), so that no square leaves the range of floats.
// Magnitudes below 2^-100 stay smaller. What is not finite gives NaN.
inline Floats normalizer(Floats peak) {
  const Words exponent = at_least(Words(peak) >> 23, Words{} + 27);
  return Floats((255 - exponent) << 23) + (peak - peak);
}

inline Halves to_shorts(Floats x) { return __builtin_convertvector(Words(x + kRounder), Halves); }

// `size` is in whole groups.
void round_span(const float* x, int size, char* packed) {
  const float up = normalizer(splat(peak_of(x, size)))[0];
  const float squares = sum_over(size, [&](int i, int) {
    const Floats element = load<Floats>(x + i) * up;
    return element * element;
  });
  const float length = __builtin_sqrtf(at_least(squares, 4.f)), factor = kInputLength / length;
  for (int i = 0; i < size; i += kLanes) store(packed + 2 * i, to_shorts(load<Floats>(x + i) * up * factor));
  store(packed + offsetof(WideInput, unit), length / kInputLength / up);
}

// For each output, the largest power of two that keeps the length in bounds and every weight below 2^14.
inline Floats weights_factor(const Block* span, int groups, int half) {
  Floats peaks{}, squares{};
  for (int group = 0; group < groups; ++group)
    for (const auto& input : span[group]) peaks = larger_magnitude(magnitude(input[half]), peaks);
  const Floats up = normalizer(peaks);
  for (int group = 0; group < groups; ++group)
    for (const auto& input : span[group]) squares += (input[half] * up) * (input[half] * up);
  Floats factor = splat(0x1p12f);
  for (int halving = 0; halving < 3; ++halving)
    factor = squares * factor * factor > kWeightsLength * kWeightsLength ? factor / 2 : factor;
  return up * factor;
}

// A lane holds one output's weights for two neighbouring inputs. A quad is two such pairs of vectors.
struct SixteenBits {
  static constexpr int kQuadBytes = 4 * kVectorBytes;
  static constexpr bool kRightHasLeft = false;

  // Of whole numbers, as [input][half].
  static void write(char* quad, const Floats (&weights)[kQuad][2]) {
    FORERUN_UNROLL for (int k = 0; k < kQuad; k += 2) FORERUN_UNROLL for (int half = 0; half < 2; ++half)
        store(quad + (k + half) * kVectorBytes,
              (Words(weights[k][half] + kRounder) & 0xffff) | Words(weights[k + 1][half] + kRounder) << 16);
  }
  [[gnu::always_inline]] static void read(const char* quad, int k, Words& left, Words& right) {
    left = load<Words>(quad + k * kVectorBytes), right = load<Words>(quad + (k + 1) * kVectorBytes);
  }
};

// Adds the products of R rows with one span. A row's integers lie `kRowBytes` after the last one's.
template <class Storage, int kRowBytes, int R>
[[gnu::always_inline]] inline void add_span(Ints (&sums)[R][2], const Tile& tile) {
  const char* input = tile.input;
  for_each_quad<Storage::kQuadBytes>(tile, [&](const char* quad, ptrdiff_t first) FORERUN_INLINE {
    if (kRowBytes == sizeof(WideInput)) prefetch_next_input<R, kWideTileRows, kRowBytes>(input, first, kQuad);
    FORERUN_UNROLL for (int k = 0; k < kQuad; k += 2) {
      Words left, right;
      Storage::read(quad, k, left, right);
      FORERUN_UNROLL for (int r = 0; r < R; ++r)
          add_pairs(sums[r], left, right, splat_word(input + r * kRowBytes + 2 * (first + k)));
    }
  });
}

template <class Storage>
struct Wide {
  struct Scales {};  // they are used as they lie
  static constexpr int kQuadBytes = Storage::kQuadBytes, kScaleBytes = 2 * kVectorBytes;
  static constexpr int kInputBytes = sizeof(WideInput), kTileRows = kWideTileRows;
  static constexpr auto pack_span = round_span;

  static void encode(const Block* span, int groups, const Panel& panel) {
    const Floats factors[] = {weights_factor(span, groups, 0), weights_factor(span, groups, 1)};
    for (int half = 0; half < 2; ++half) store(panel.scales + half * kVectorBytes, 1 / factors[half]);
    for (int group = 0; group < groups; ++group)
      for (int q = 0; q < kStripes; ++q) {
        Floats quad[kQuad][2];
        FORERUN_UNROLL for (int i = 0; i < 2 * kQuad; ++i) quad[i / 2][i % 2] =
            nearest(span[group][q * kQuad + i / 2][i % 2] * factors[i % 2]);
        Storage::write(panel.weights + group * panel.step + q * panel.stripe, quad);
      }
  }

  static void read_output(Panel panel, int output, int inputs, float* out) {
    for (int k = 0; k < inputs; k += 2) {
      Words halves[2];
      read_apart(panel.weights + k / kGroup * panel.step + k % kGroup / kQuad * panel.stripe, k % kQuad,
                 halves);
      const uint32_t pair = halves[output / kLanes][output % kLanes];
      const float scale = load<float>(panel.scales + k / kSpan * panel.scale_step + output * sizeof(float));
      out[k] = int16_t(pair) * scale;
      if (k + 1 < inputs) out[k + 1] = int16_t(pair >> 16) * scale;
    }
  }

  template <int R>
  [[gnu::noinline]] static void multiply(const Tile& tile) {
    Ints sums[R][2] = {};
    prefetch(tile.panel.scales + 8 * kScaleBytes, kScaleBytes);
    add_span<Storage, kInputBytes>(sums, tile);
    add_to_totals(sums, tile.panel.scales, tile);
  }

 protected:
  template <int R>
  [[gnu::always_inline]] static void add_to_totals(Ints (&sums)[R][2], const char* stored, const Tile& tile) {
    const Floats scales[] = {load<Floats>(stored), load<Floats>(stored + kVectorBytes)};
    FORERUN_UNROLL for (int r = 0; r < R; ++r) {
      if (Storage::kRightHasLeft) sums[r][1] = Ints(Words(sums[r][1]) - Words(sums[r][0]));
      const float unit = load<float>(tile.input + r * kInputBytes + offsetof(WideInput, unit));
      FORERUN_UNROLL for (int half = 0; half < 2; ++half) tile.totals[r][half] =
          fma(to_floats(sums[r][half]) * unit, scales[half], tile.totals[r][half]);
    }
  }

  static void to_sixteen_bits(const Tile& span, char* to) {
    const Panel panel = span.panel;
    for (int group = 0; group < span.groups; ++group)
      for (int q = 0; q < kStripes; ++q)
        FORERUN_UNROLL for (int k = 0; k < kQuad; k += 2, to += 2 * kVectorBytes) {
          Words halves[2];
          read_apart(panel.weights + group * panel.step + q * panel.stripe, k, halves);
          store(to, halves[0]), store(to + kVectorBytes, halves[1]);
        }
  }

  [[gnu::always_inline]] static void read_apart(const char* quad, int k, Words (&halves)[2]) {
    Storage::read(quad, k, halves[0], halves[1]);
    if (Storage::kRightHasLeft) halves[1] = Words(Shorts(halves[1]) - Shorts(halves[0]));
  }
};

}  // namespace
}  // namespace forerun
