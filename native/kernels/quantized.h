// Weights of 8 and 4 bits with a bf16 scale for each output and group. The input is rounded to
// 8 bits with a scale for each row and group, never for a pass, so these are invariant too.
#pragma once

#include "kernels/floating.h"

namespace forerun {
namespace {

struct QuantizedInput {
  int8_t values[kGroup];
  float scale;
  float correction;  // takes the weights' offset out again
};

// The weight of the largest magnitude, with its sign, for each output.
inline Floats extreme(const Block& block, int half) {
  Floats found{};
  for (const auto& input : block) found = magnitude(input[half]) > magnitude(found) ? input[half] : found;
  return found;
}

inline Floats reciprocal(Floats x) { return magnitude(x) > 0x1p-126f ? 1 / x : Floats{}; }

// `Levels` says how the integers are stored. A lane holds one output's quad, a byte for each input.
template <class Levels>
struct Quantized {
  static constexpr int kQuadBytes = Levels::kQuadBytes, kScaleBytes = kVectorBytes;
  static constexpr int kInputBytes = sizeof(QuantizedInput), kTileRows = kIntegerTileRows;
  static constexpr decltype(FormatKernels::read_output) read_output = nullptr;

  static void encode(const Block& block, const Panel& panel) {
    Words quads[kStripes][2] = {};
    for (int half = 0; half < 2; ++half) {
      const Floats scale = round_to_bf16(Levels::scale(block, half)), inverse = reciprocal(scale);
      Bf16Layout::write(panel.scales, half, 0, scale);
      for (int k = 0; k < kGroup; ++k) {
        const Words level = Words(Levels::level(block[k][half] * inverse) + (kRounder + Levels::kOffset));
        quads[k / kQuad][half] |= (level & 0xff) << k % kQuad * 8;
      }
    }
    for (int q = 0; q < kStripes; ++q) Levels::write(panel.weights + q * panel.stripe, quads[q]);
  }

  static void pack_input(const float* x, char* packed) {
    Floats peaks{}, sums{};
    for (int i = 0; i < kGroup; i += kLanes) peaks = at_least(magnitude(load<Floats>(x + i)), peaks);
    QuantizedInput input;
    input.scale = largest(peaks) / 127;
    const float inverse = input.scale > 0x1p-126f ? 1 / input.scale : 0;
    for (int i = 0; i < kGroup; i += kLanes) {
      const Floats rounded = load<Floats>(x + i) * inverse + kRounder;
      store(input.values + i, __builtin_convertvector(Ints(rounded), Bytes));
      sums += rounded - kRounder;
    }
    input.correction = -Levels::kOffset * total(sums) * input.scale;
    store(packed, input);
  }

  template <int R>
  static void quad(Ints (&sums)[R][2], const char* weights, const char* input, ptrdiff_t first) {
    const Words left = Levels::read(weights, 0), right = Levels::read(weights, 1);
    FORERUN_UNROLL for (int r = 0; r < R; ++r) {
      const Words x = Words{} + load<uint32_t>(input + r * kInputBytes + first);
      sums[r][0] = Levels::dot(sums[r][0], left, x);
      sums[r][1] = Levels::dot(sums[r][1], right, x);
    }
  }

  template <int R>
  static void rescale(Floats (&sums)[R][2], const Ints (&exact)[R][2], const char* scales,
                      const char* input) {
    FORERUN_UNROLL for (int r = 0; r < R; ++r) {
      const char* row = input + r * kInputBytes;
      const Floats scale = splat(load<float>(row + offsetof(QuantizedInput, scale)));
      const Floats correction = splat(load<float>(row + offsetof(QuantizedInput, correction)));
      FORERUN_UNROLL for (int half = 0; half < 2; ++half) {
        const Floats dot =
            fma(__builtin_convertvector(Levels::total(exact[r][half]), Floats), scale, correction);
        sums[r][half] = fma(dot, Bf16Layout::read(scales, half, 0), sums[r][half]);
      }
    }
  }
};

struct ByteLevels {
  static constexpr int kQuadBytes = 2 * kVectorBytes, kOffset = kByteOffset;
  static Floats level(Floats x) { return nearest(clamp(x, -127, 127)); }
  static Floats scale(const Block& block, int half) { return extreme(block, half) / 127; }
  static void write(char* quad, const Words (&halves)[2]) { __builtin_memcpy(quad, halves, kQuadBytes); }
  static Words read(const char* quad, int half) { return load<Words>(quad + half * kVectorBytes); }
  static Ints dot(Ints sum, Words weights, Words x) { return dot_bytes(sum, weights, x); }
  static Ints total(Ints sum) { return sum; }
};

// The low nibbles are the panel's left half, and the high nibbles its right half.
struct NibbleLevels {
  static constexpr int kQuadBytes = kVectorBytes, kOffset = 8;
  static Floats level(Floats x) { return nearest(clamp(x, -8, 7)); }

  // Tries several grids, fits each one's scale by least squares, and takes the best fit.
  static Floats scale(const Block& block, int half) {
    const Floats inverse = reciprocal(extreme(block, half));
    Floats best{}, most_explained{};
    for (float reach = -7; reach > -9.5f; reach -= 0.25f) {
      Floats products{}, squares{};
      for (const auto& input : block) {
        const Floats q = level(input[half] * (inverse * reach));
        products = fma(q, input[half], products);
        squares = fma(q, q, squares);
      }
      const Floats fit = products * reciprocal(squares), explained = fit * products;
      best = explained > most_explained ? fit : best;
      most_explained = at_least(most_explained, explained);
    }
    return best;
  }

  static void write(char* quad, const Words (&halves)[2]) {
    store(quad, (halves[0] & 0x0f0f0f0f) | halves[1] << 4);
  }
  static Words read(const char* quad, int half) { return load<Words>(quad) >> 4 * half & 0x0f0f0f0f; }
  static Ints dot(Ints sum, Words weights, Words x) { return dot_nibbles(sum, weights, x); }
  static Ints total(Ints sum) { return nibble_total(sum); }
};

using Q8 = Quantized<ByteLevels>;
using Q4 = Quantized<NibbleLevels>;

}  // namespace
}  // namespace forerun
