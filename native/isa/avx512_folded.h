// bf16 weights in twelve bits, with no loss. A weight's upper byte is its sign and all but the last bit
// of its exponent, and nearly all of a matrix's lie in a narrow range. So that byte becomes a nibble,
// and the few weights outside the range are stored as zeros and listed as strays.
#pragma once

#include "kernels/bf16_dot.h"
#include "kernels/packing.h"
#include "kernels/product.h"

namespace forerun {
namespace {

// A quad is the lower bytes of its first two inputs, those of its last two, and the nibbles of both.
// A nibble is a sign and three bits of the range. Zero takes the place of the smallest negative weights.
struct Folded : Bf16Dot {
  static constexpr int kQuadBytes = 3 * kVectorBytes, kZero = kFoldedRange;

  static Table upper_bytes(int least) {
    constexpr Table kSteps = {0, 1, 2, 3, 4, 5, 6, 7, -128, -127, -126, -125, -124, -123, -122, -121};
    constexpr Table kAllButZero = {-1, -1, -1, -1, -1, -1, -1, -1, 0, -1, -1, -1, -1, -1, -1, -1};
    return (kSteps + int8_t(least)) & kAllButZero;
  }

  // Gives what `Bf16Layout` holds for inputs k and k + 1, in each half of the panel.
  [[gnu::always_inline]] static void unfold(const char* quad, int k, Table upper, Words (&pairs)[2]) {
    const Words nibbles = load<Words>(quad + 2 * kVectorBytes) >> 2 * k & 15 * kEachByte;
    const __m512i low = load<__m512i>(quad + k / 2 * kVectorBytes), high = __m512i(look_up(upper, nibbles));
    pairs[0] = Words(_mm512_unpacklo_epi8(low, high)), pairs[1] = Words(_mm512_unpackhi_epi8(low, high));
  }

  template <int R>
  [[gnu::always_inline]] static void quad(Floats (&sums)[R][2], const char* weights, const char* input,
                                          ptrdiff_t first, Table upper) {
    FORERUN_UNROLL for (int k = 0; k < kQuad; k += 2) {
      Words pairs[2];
      unfold(weights, k, upper, pairs);
      add_pairs(sums, pairs[0], pairs[1], input + 2 * (first + k));
    }
  }

  template <int R>
  [[gnu::always_inline]] static void add_groups(Floats (&sums)[R][2], const Tile& tile) {
    add_float_groups<Folded>(sums, tile, upper_bytes(tile.panel.folding.least));
  }

  static void multiply(int rows, const Tile& tile) {
    const Folding& folding = tile.panel.folding;
    prefetch(reinterpret_cast<const char*>(folding.strays), 3 * kCacheLine);
    forerun::multiply<Folded>(rows, tile);
    for (const Stray* stray = folding.strays; stray < folding.strays + folding.count; ++stray) {
      const char* x = tile.input + stray->input / kGroup * rows * kInputBytes + stray->input % kGroup * 2;
      for (int r = 0; r < rows; ++r, x += kInputBytes)
        tile.out[r * tile.out_stride + stray->output] +=
            stray->weight * __builtin_bit_cast(float, uint32_t(load<uint16_t>(x)) << 16);
    }
  }

  static void read_output(Panel panel, int output, int inputs, float* out) {
    const Folding& folding = panel.folding;
    for (int k = 0; k < inputs; ++k) {
      Words pairs[2];
      unfold(panel.weights + k / kGroup * panel.step + k % kGroup / kQuad * panel.stripe, k & 2,
             upper_bytes(folding.least), pairs);
      out[k] = Bf16Layout::read(reinterpret_cast<char*>(pairs), k % 2, output / kLanes)[output % kLanes];
    }
    for (const Stray* stray = folding.strays; stray < folding.strays + folding.count; ++stray)
      if (stray->output == output) out[stray->input] = stray->weight;
  }

  static int fold(const Source& source, Panel panel) {
    panel.folding.count = 0;
    for (int first = 0; first < source.inputs; first += kGroup, panel.weights += panel.step) {
      Block block;
      read_block(source, first, block);
      Words nibbles{};
      for (int k = 0; k < kGroup; k += 2) {
        __m512i low[2], high[2];
        for (int half = 0; half < 2; ++half) {
          const Words pair = twelve_bits(block[k][half], first + k, half, panel.folding) |
                             twelve_bits(block[k + 1][half], first + k + 1, half, panel.folding) << 16;
          low[half] = __m512i(pair & 0x00ff00ff), high[half] = __m512i(pair >> 8 & 0x00ff00ff);
        }
        char* quad = panel.weights + k / kQuad * panel.stripe;
        store(quad + k % kQuad / 2 * kVectorBytes, _mm512_packus_epi16(low[0], low[1]));
        const Words own = Words(_mm512_packus_epi16(high[0], high[1]));
        nibbles = k % kQuad ? nibbles | own << 4 : own;
        store(quad + 2 * kVectorBytes, nibbles);
      }
    }
    return panel.folding.count;
  }

 private:
  static Words twelve_bits(Floats weights, int input, int half, Folding& folding) {
    const Words bits = Words(weights) >> 16, step = (bits >> 8 & 127) - folding.least;
    const Words nibble = step | bits >> 15 << 3;
    const Ints fits = (step < kFoldedRange) & (nibble != kZero);
    const __m512i strays = __m512i(~fits & (bits << 17 != 0));
    for (unsigned lanes = _mm512_movepi32_mask(strays); lanes; lanes &= lanes - 1) {
      const int lane = __builtin_ctz(lanes);
      folding.strays[folding.count++] = {uint16_t(input), uint16_t(half * kLanes + lane), weights[lane]};
    }
    return fits ? nibble << 8 | (bits & 255) : Words{} + (kZero << 8);
  }
};

constexpr FormatKernels kFolded = {.stripes = kStripes,
                                   .quad_bytes = Folded::kQuadBytes,
                                   .scale_bytes = 0,
                                   .scaling = {},
                                   .input_bytes = Folded::kInputBytes,
                                   .tile_rows = Folded::kTileRows,
                                   .pack_weights = nullptr,
                                   .round_weights = nullptr,
                                   .fold_weights = Folded::fold,
                                   .read_output = Folded::read_output,
                                   .pack_input = pack_input<Folded::pack_input>,
                                   .multiply = Folded::multiply};

}  // namespace
}  // namespace forerun
