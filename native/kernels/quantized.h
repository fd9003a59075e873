// The product of weights that are small integers times a scale.
#pragma once

#include "kernels/levels.h"
#include "kernels/nested.h"

namespace forerun {
namespace {

template <class Levels, class Sums, template <class> class Scaling>
struct Quantized {
  using Scaled = Scaling<Sums>;
  using Scales = typename Scaled::Scales;
  static constexpr int kQuadBytes = Levels::kQuadBytes,
                       kInputBytes = kSpanGroups * sizeof(QuantizedGroup<Sums>);
  static constexpr int kTileRows = kQuantizedTileRows;
  static constexpr int kSharing = kStripes / Levels::kOwnStripes;  // quads in a stripe
  static constexpr auto pack_span = Scaled::round_span;
  static constexpr auto read_scales = Scaled::read;

  static void read_output(Panel panel, int output, int inputs, float* out) {
    for (int group = 0; group < whole_groups(inputs); ++group, panel.weights += panel.step)
      for (int q = 0; q < kStripes; ++q) {
        const char* own = panel.weights + q / kSharing * panel.stripe;
        dequantize(panel, output, group, q, read(panel.weights, own, panel.stripe, q, output / kLanes),
                   inputs, out);
      }
  }

  // One output's weights in a quad of the panel's `group`, from the levels of its half.
  static void dequantize(const Panel& panel, int output, int group, int quad, Words levels, int inputs,
                         float* out) {
    const Line line = Scaled::line(panel.scales + group / kSpanGroups * panel.scale_step, group % kSpanGroups,
                                   quad * Sums::kParts / kStripes, output);
    for (int i = 0, k = group * kGroup + quad * kQuad; i < kQuad && k < inputs; ++i, ++k)
      out[k] = line.scale * int8_t((levels[output % kLanes] >> 8 * i) - Sums::kZero) + line.bias;
  }

  // The tile's scales have been read.
  template <int R>
  [[gnu::noinline]] static void multiply(const Tile& given) {
    const Tile tile = given;
    typename Scaled::template Totals<R> totals;
    totals.start(tile);
    const ptrdiff_t stripe = tile.panel.stripe, fetch_stripe = tile.fetch.stripe;
    for (int group = 0; group < tile.groups; ++group) {
      const char *const start = tile.panel.weights + group * tile.panel.step, *weights = start,
                        *fetch = tile.fetch.at + group * tile.fetch.step;
      prefetch_stripes(Levels::kOwnStripes, fetch, fetch_stripe);
      if (kQuadBytes > kVectorBytes)
        prefetch_next_input<R, kTileRows, kInputBytes>(tile.input, group * kGroup, kGroup);
      FORERUN_UNROLL for (int first = 0; first < kStripes; first += Sums::kRun) {
        const int part = first * Sums::kParts / kStripes;
        Ints sums[R][2];
        FORERUN_EACH_SUM(r, half)
          sums[r][half] =
              Sums::kZero ? Ints(splat_word(&group_input<Sums>(tile, r, group).starts[part])) : Ints{};
        FORERUN_UNROLL for (int q = first; q < first + Sums::kRun; ++q) {
          hide(weights, fetch);
          if (q % kSharing == 0) prefetch(fetch, at_most(kQuadBytes, 2 * kVectorBytes));
          FORERUN_UNROLL for (int step = 0; step < Sums::kSteps; ++step) {
            if (step && R > 3) asm volatile("" : "+r"(weights));  // load the quad again: no register is free
            const Words left = operand(start, weights, stripe, q, step, 0),
                        right = operand(start, weights, stripe, q, step, 1);
            FORERUN_UNROLL for (int r = 0; r < R; ++r) Sums::add(
                q == first && step == 0 && !Sums::kZero, sums[r], left, right,
                splat_word(group_input<Sums>(tile, r, group).values + (q * Sums::kSteps + step) * kQuad));
          }
          if (R > 3 && Levels::kPlanes)
            asm volatile("" ::: "memory");  // load the planes again: no register is free
          if ((q + 1) % kSharing == 0) weights += stripe, fetch += fetch_stripe;
        }
        totals.add(tile, group, first, sums);
      }
    }
    totals.finish(tile);
  }

 protected:
  [[gnu::always_inline]] static Words read(const char* group, const char* own, ptrdiff_t stripe, int quad,
                                           int half) {
    const char* plane = group + (Levels::kOwnStripes + quad * Levels::kPlanes / kStripes) * stripe;
    return Levels::read({own, quad ? own - stripe : own, plane}, quad, half);
  }
  [[gnu::always_inline]] static Words operand(const char* group, const char* own, ptrdiff_t stripe, int quad,
                                              int step, int half) {
    if constexpr (requires { Levels::operand; })
      return Levels::operand(own, step, half);
    else
      return Sums::step(read(group, own, stripe, quad, half), step);
  }
  static void prefetch_stripes(int first, const char* group, ptrdiff_t stripe) {
    FORERUN_UNROLL for (int i = first; i < Levels::kOwnStripes + Levels::kPlanes; ++i)
        prefetch(group + i * stripe, kVectorBytes);
  }
};

// Levels that take work to read, which several tiles had better unpack only once.
template <class Levels, class Sums, template <class> class Scaling>
struct Unpacking : Quantized<Levels, Sums, Scaling> {
  using Unpacked = Quantized<UnpackedLevels<Sums::kSteps>, Sums, Scaling>;
  // Bytes that multiply as they lie are never unpacked.
  static constexpr int kPackedTiles = Levels::kQuadBytes == Unpacked::kQuadBytes ? 1 << 20
                                      : Levels::kPlanes                          ? 1
                                                                                 : 2;

  // The tiles prefetch eight stripes, and leave the planes to this. Of fewer stripes, they leave all.
  static void unpack(Tile& span, char* to) {
    constexpr int kLeftToTiles = Levels::kOwnStripes == kStripes ? kStripes : 0;
    const Panel panel = span.panel;
    for (int group = 0; group < span.groups; ++group) {
      const char *const start = panel.weights + group * panel.step, *weights = start;
      Unpacking::prefetch_stripes(kLeftToTiles, span.fetch.at + group * span.fetch.step, span.fetch.stripe);
      FORERUN_UNROLL for (int q = 0; q < kStripes; ++q, to += Unpacked::kQuadBytes) {
        Words operands[2 * Sums::kSteps];
        FORERUN_UNROLL for (int i = 0; i < 2 * Sums::kSteps; ++i) operands[i] =
            Unpacking::operand(start, weights, panel.stripe, q, i / 2, i % 2);
        FORERUN_UNROLL for (int i = 0; i < 2 * Sums::kSteps; ++i) store(to + i * kVectorBytes, operands[i]);
        if ((q + 1) % Unpacking::kSharing == 0) weights += panel.stripe;
      }
    }
    if (!kLeftToTiles) span.fetch.stripe = 0;
  }
};

}  // namespace
}  // namespace forerun
