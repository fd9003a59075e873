// Gathers the kernels of the instruction set that includes this.
#pragma once

#include "kernels/attention.h"
#include "kernels/packing.h"
#include "kernels/product.h"
#include "kernels/quantized.h"
#include "kernels/recurrent.h"
#include "kernels/rowwise.h"

namespace forerun {
namespace {

template <class Weights>
constexpr FormatKernels floating() {
  return {.stripes = kStripes,
          .quad_bytes = Weights::kQuadBytes,
          .scale_bytes = 0,
          .scaling = {},
          .input_bytes = Weights::kInputBytes,
          .tile_rows = Weights::kTileRows,
          .pack_weights = pack_floats<Weights>,
          .round_weights = nullptr,
          .read_output = Weights::read_output,
          .pack_input = pack_input<Weights::pack_input>,
          .multiply = multiply<Weights>};
}

template <class Levels, bool kNested, bool kBiased>
constexpr FormatKernels quantized(decltype(FormatKernels::round_weights) round_weights = nullptr) {
  using Weights = Quantized<Levels>;
  return {.stripes = kStripes + Levels::kPlanes,
          .quad_bytes = Levels::kQuadBytes,
          .scale_bytes = kNested ? kVectorBytes + 2 * kVectorBytes / kNest : (1 + kBiased) * kVectorBytes,
          .scaling = {kNested, kBiased},
          .input_bytes = Weights::kInputBytes,
          .tile_rows = Weights::kTileRows,
          .pack_weights = pack_blocks<Levels>,
          .round_weights = round_weights,
          .read_output = Weights::read_output,
          .pack_input = pack_input<round_input<(kBiased ? -1 : Levels::kZero), Levels::kSpan>>,
          .multiply = multiply<Weights>};
}

template <class Bf16Weights>
constexpr Kernels table(const char* name, const FormatKernels* folded = nullptr) {
  constexpr bool kFlat = false, kNested = true, kCentered = false, kBiased = true;
  return {
      .name = name,
      .panel_width = kPanel,
      .formats =
          {
              floating<F32>(),
              floating<F16>(),
              floating<Bf16Weights>(),
              quantized<ByteLevels, kFlat, kCentered>(pack_rounded<ByteLevels, ToBytes>),             // Q8_0
              quantized<SmallLevels<4>, kFlat, kCentered>(pack_rounded<SmallLevels<4>, ToSmall<4>>),  // Q4_0
              quantized<SmallLevels<4>, kFlat, kBiased>(),                                            // Q4_1
              quantized<SmallLevels<5>, kFlat, kCentered>(pack_rounded<SmallLevels<5>, ToSmall<5>>),  // Q5_0
              quantized<SmallLevels<5>, kFlat, kBiased>(),                                            // Q5_1
              quantized<SmallLevels<4>, kNested, kBiased>(),                                          // Q4_K
              quantized<SmallLevels<5>, kNested, kBiased>(),                                          // Q5_K
              quantized<SmallLevels<6>, kNested, kCentered>(),                                        // Q6_K
              quantized<TableLevels, kFlat, kCentered>(),    // IQ4_NL
              quantized<TableLevels, kNested, kCentered>(),  // IQ4_XS
          },
      .folded = folded,
      .norm = norm,
      .activate = activate,
      .rotate = rotate,
      .log_total = log_total,
      .remember = remember,
      .move_slot = move_slot,
      .score = score,
      .soften = soften,
      .blend = blend,
      .recall = recall,
      .learn = learn};
}

}  // namespace
}  // namespace forerun
