// Gathers the kernels of the instruction set that includes this.
#pragma once

#include "kernels/attention.h"
#include "kernels/floating.h"
#include "kernels/packing.h"
#include "kernels/quantized.h"
#include "kernels/recurrent.h"
#include "kernels/rowwise.h"

namespace forerun {
namespace {

template <class Weights>
constexpr FormatKernels unquantized() {
  return {.stripes = kStripes,
          .quad_bytes = Weights::kQuadBytes,
          .group_scale_bytes = 0,
          .span_scale_bytes = Weights::kScaleBytes,
          .input_bytes = Weights::kInputBytes,
          .pack_weights = pack_floats<Weights>,
          .round_weights = nullptr,
          .read_output = Weights::read_output,
          .pack_input = pack_input<Weights::pack_span>,
          .multiply = multiply<Weights>};
}

template <template <class, class, template <class> class> class Kind, class Levels, class Sums,
          template <class> class Scaling>
constexpr FormatKernels quantized(decltype(FormatKernels::round_weights) round_weights = nullptr) {
  using Weights = Kind<Levels, Sums, Scaling>;
  return {.stripes = kStripes + Levels::kPlanes,
          .quad_bytes = Levels::kQuadBytes,
          .group_scale_bytes = Scaling<Sums>::kGroupBytes,
          .span_scale_bytes = Scaling<Sums>::kSpanBytes,
          .input_bytes = Weights::kInputBytes,
          .pack_weights = pack_blocks<Levels, Scaling<Sums>>,
          .round_weights = round_weights,
          .read_output = Weights::read_output,
          .pack_input = pack_input<Weights::pack_span>,
          .multiply = multiply<Weights>};
}

template <int kBits, bool kBiased, template <class> class Scaling>
constexpr FormatKernels small(decltype(FormatKernels::round_weights) round_weights = nullptr) {
  return quantized<Narrow, SmallLevels<kBits>, SmallSums<kBits, kBiased>, Scaling>(round_weights);
}

constexpr Kernels table(const char* name, FormatKernels packed_bf16 = {}) {
  constexpr bool kCentered = false, kBiased = true;
  return {
      .name = name,
      .panel_width = kPanel,
      .formats =
          {
              unquantized<F32>(),
              unquantized<Wide<SixteenBits>>(),                                                     // F16
              unquantized<Wide<SixteenBits>>(),                                                     // BF16
              quantized<Quantized, ByteLevels, ByteSums, Flat>(pack_rounded<ByteLevels, ToBytes>),  // Q8_0
              small<4, kCentered, Flat>(pack_rounded<SmallLevels<4>, ToSmall<4>>),                  // Q4_0
              small<4, kBiased, Flat>(),                                                            // Q4_1
              small<5, kCentered, Flat>(pack_rounded<SmallLevels<5>, ToSmall<5>>),                  // Q5_0
              small<5, kBiased, Flat>(),                                                            // Q5_1
              small<4, kBiased, Nested>(),                                                          // Q4_K
              small<5, kBiased, Nested>(),                                                          // Q5_K
              small<6, kCentered, Nested>(),                                                        // Q6_K
              quantized<Narrow, TableLevels, ByteSums, Flat>(),                                     // IQ4_NL
              quantized<Narrow, TableLevels, ByteSums, Nested>(),                                   // IQ4_XS
          },
      .packed_bf16 = packed_bf16,
      .norm = norm,
      .activate = activate,
      .rotate = rotate,
      .total_of_exponentials = total_of_exponentials,
      .write_slot = write_slot,
      .move_slot = move_slot,
      .attention_bytes = attention_bytes,
      .round_queries = round_queries,
      .attend_page = attend_page,
      .merge_page = merge_page,
      .recall = recall,
      .learn = learn};
}

}  // namespace
}  // namespace forerun
