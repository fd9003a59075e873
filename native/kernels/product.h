// The matrix product for any format. The weights are vectors over outputs and the input is
// broadcast, so there is no sum across lanes and an extra row costs only its arithmetic.
#pragma once

#include "kernels/floating.h"

namespace forerun {
namespace {

template <class Weights, int R, class Sum>
[[gnu::always_inline]] inline void add_group(Sum (&sums)[R][2], const char* weights, const char* fetch,
                                             ptrdiff_t stripe, const char* input) {
  // Integer quads are too short to pay for a loop. Unrolled float quads would crowd the decoded-
  // instruction cache.
  constexpr int kTogether = Weights::kScaleBytes ? kStripes : 1;
  for (ptrdiff_t first = 0; first < kGroup;) {
    FORERUN_UNROLL for (int q = 0; q < kTogether; ++q, first += kQuad, weights += stripe, fetch += stripe) {
      // Hidden from the compiler, which would else keep, and spill, a pointer for every stripe.
      asm("" : "+r"(weights), "+r"(fetch));
      prefetch(fetch, Weights::kQuadBytes);
      Weights::quad(sums, weights, input, first);
    }
    if constexpr (kTogether == 1) asm("" : "+r"(first));
  }
}

template <class Weights, int R>
[[gnu::noinline]] void multiply_rows(const Tile& given) {
  const Tile tile = given;
  Floats sums[R][2];
  FORERUN_UNROLL for (int r = 0; r < R; ++r) FORERUN_UNROLL for (int half = 0; half < 2; ++half)
      sums[r][half] = tile.resume ? load<Floats>(tile.out + r * tile.out_stride + half * kLanes) : Floats{};

  const char *weights = tile.panel.weights, *scales = tile.panel.scales, *input = tile.input,
             *fetch = tile.fetch;
  for (int group = 0; group < tile.groups; ++group) {
    if constexpr (Weights::kScaleBytes == 0) {
      add_group<Weights>(sums, weights, fetch, tile.panel.stripe, input);
    } else {
      Ints exact[R][2] = {};
      prefetch(scales + 16 * Weights::kScaleBytes, Weights::kScaleBytes);
      add_group<Weights>(exact, weights, fetch, tile.panel.stripe, input);
      Weights::rescale(sums, exact, scales, input);
      scales += Weights::kScaleBytes;
    }
    weights += tile.panel.step, fetch += tile.fetch_step, input += R * Weights::kInputBytes;
  }

  FORERUN_UNROLL for (int r = 0; r < R; ++r) FORERUN_UNROLL for (int half = 0; half < 2; ++half)
      store(tile.out + r * tile.out_stride + half * kLanes, sums[r][half]);
}

template <class Weights, int R = Weights::kTileRows>
void multiply(int rows, const Tile& tile) {
  if constexpr (R > 1)
    if (rows < R) return multiply<Weights, R - 1>(rows, tile);
  multiply_rows<Weights, R>(tile);
}

template <class Weights>
void pack_input(const float* x, int inputs, char* packed, ptrdiff_t group_stride) {
  for (int k = 0; k < inputs; k += kGroup, packed += group_stride) Weights::pack_input(x + k, packed);
}

}  // namespace
}  // namespace forerun
