// The product of weights that are small integers times a scale.
#pragma once

#include "kernels/levels.h"
#include "kernels/scales.h"

namespace forerun {
namespace {

template <class Levels, class Sums, template <class> class Scaling>
struct Quantized {
  using Scaled = Scaling<Sums>;
  using Scales = typename Scaled::Scales;
  static constexpr int kQuadBytes = Levels::kQuadBytes, kInputBytes = kQuantizedInputBytes;
  static constexpr int kTileRows = kQuantizedTileRows;
  static constexpr auto pack_span = Scaled::round_span;
  static constexpr auto read_scales = Scaled::read;

  static void read_output(Panel panel, int output, int inputs, float* out) {
    for (int group = 0; group < whole_groups(inputs); ++group, panel.weights += panel.step) {
      const char* scales = panel.scales + group / kSpanGroups * panel.scale_step;
      for (int q = 0; q < kStripes; ++q) {
        const uint32_t quad = read(panel.weights, panel.weights + q * panel.stripe, panel.stripe, q,
                                   output / kLanes)[output % kLanes];
        const Line line = Scaled::line(scales, group % kSpanGroups, q * Sums::kParts / kStripes, output);
        for (int i = 0, k = group * kGroup + q * kQuad; i < kQuad && k < inputs; ++i, ++k)
          out[k] = line.scale * int8_t((quad >> 8 * i) - Sums::kZero) + line.bias;
      }
    }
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
      prefetch_planes(fetch, fetch_stripe);
      if (kQuadBytes > kVectorBytes)
        prefetch_next_input<R, kTileRows, kInputBytes>(tile.input, group * kGroup, kGroup);
      FORERUN_UNROLL for (int first = 0; first < kStripes; first += Sums::kRun) {
        const int offset =
            offsetof(QuantizedGroup, starts) + first * Sums::kParts / kStripes * sizeof(int32_t);
        Ints sums[R][2];
        FORERUN_EACH_SUM(r, half)
          sums[r][half] = Sums::kZero ? Ints(splat_word(group_input(tile, r, group) + offset)) : Ints{};
        FORERUN_UNROLL for (int q = first; q < first + Sums::kRun;
                            ++q, weights += stripe, fetch += fetch_stripe) {
          hide(weights, fetch);
          prefetch(fetch, kQuadBytes);
          const Words left = read(start, weights, stripe, q, 0), right = read(start, weights, stripe, q, 1);
          FORERUN_UNROLL for (int r = 0; r < R; ++r)
              Sums::add(q == first && !Sums::kZero, sums[r], left, right,
                        splat_word(group_input(tile, r, group) + q * kQuad));
          if (R > 3 && Levels::kPlanes)
            asm volatile("" ::: "memory");  // load the planes again: no register is free
        }
        totals.add(tile, group, first, sums);
      }
    }
    totals.finish(tile);
  }

 protected:
  [[gnu::always_inline]] static Words read(const char* group, const char* own, ptrdiff_t stripe, int quad,
                                           int half) {
    const char* plane = group + (kStripes + quad * Levels::kPlanes / kStripes) * stripe;
    return Levels::read({own, quad ? own - stripe : own, plane}, quad, half);
  }
  static void prefetch_planes(const char* group, ptrdiff_t stripe) {
    FORERUN_UNROLL for (int i = 0; i < Levels::kPlanes; ++i)
        prefetch(group + (kStripes + i) * stripe, kVectorBytes);
  }
};

// Levels of less than a byte, which several tiles had better unpack only once.
template <class Levels, class Sums, template <class> class Scaling>
struct Narrow : Quantized<Levels, Sums, Scaling> {
  using Unpacked = Quantized<ByteLevels, Sums, Scaling>;
  static constexpr int kPackedTiles = Levels::kPlanes ? 1 : 2;

  static void unpack(const Tile& span, char* to) {
    const Panel panel = span.panel;
    for (int group = 0; group < span.groups; ++group) {
      const char *const start = panel.weights + group * panel.step, *weights = start;
      Narrow::prefetch_planes(span.fetch.at + group * span.fetch.step, span.fetch.stripe);
      FORERUN_UNROLL for (int q = 0; q < kStripes; ++q, weights += panel.stripe, to += 2 * kVectorBytes) {
        const Words left = Narrow::read(start, weights, panel.stripe, q, 0),
                    right = Narrow::read(start, weights, panel.stripe, q, 1);
        store(to, left), store(to + kVectorBytes, right);
      }
    }
  }
};

}  // namespace
}  // namespace forerun
