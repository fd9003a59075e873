// The matrix product for any format. The weights are vectors over outputs and the input is
// broadcast, so there is no sum across lanes and an extra row costs only its arithmetic.
#pragma once

#include "kernels/floating.h"

namespace forerun {
namespace {

// The quads stay a loop, since unrolled they would crowd the decoded-instruction cache.
template <class Weights, int R>
[[gnu::always_inline]] inline void add_float_groups(Floats (&sums)[R][2], const Tile& tile, auto... more) {
  const char *start = tile.panel.weights, *input = tile.input, *ahead = tile.fetch;
  for (int group = 0; group < tile.groups; ++group) {
    const char *weights = start, *fetch = ahead;
    for (ptrdiff_t first = 0; first < kGroup;) {
      hide(weights, fetch);
      prefetch(fetch, Weights::kQuadBytes);
      Weights::quad(sums, weights, input, first, more...);
      first += kQuad, weights += tile.panel.stripe, fetch += tile.panel.stripe;
      asm("" : "+r"(first));
    }
    start += tile.panel.step, ahead += tile.fetch_step, input += R * Weights::kInputBytes;
  }
}

template <class Weights, int R>
[[gnu::noinline]] void multiply_rows(const Tile& given) {
  const Tile tile = given;
  Floats sums[R][2];
  FORERUN_UNROLL for (int r = 0; r < R; ++r) FORERUN_UNROLL for (int half = 0; half < 2; ++half)
      sums[r][half] = tile.resume ? load<Floats>(tile.out + r * tile.out_stride + half * kLanes) : Floats{};

  if constexpr (requires { Weights::add_groups(sums, tile); })
    Weights::add_groups(sums, tile);
  else
    add_float_groups<Weights>(sums, tile);

  FORERUN_UNROLL for (int r = 0; r < R; ++r) FORERUN_UNROLL for (int half = 0; half < 2; ++half)
      store(tile.out + r * tile.out_stride + half * kLanes, sums[r][half]);
}

template <class Weights, int R = Weights::kTileRows>
void multiply(int rows, const Tile& tile) {
  if constexpr (R > 1)
    if (rows < R) return multiply<Weights, R - 1>(rows, tile);
  multiply_rows<Weights, R>(tile);
}

template <auto pack_group>
void pack_input(const float* x, int inputs, char* packed, ptrdiff_t group_stride) {
  for (int k = 0; k < inputs; k += kGroup, packed += group_stride) pack_group(x + k, packed);
}

}  // namespace
}  // namespace forerun
