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
constexpr FormatKernels format_kernels() {
  return {Weights::kQuadBytes,   Weights::kScaleBytes, Weights::kInputBytes, Weights::kTileRows,
          pack_weights<Weights>, Weights::read_output, pack_input<Weights>,  multiply<Weights>};
}

template <class Bf16Weights>
constexpr Kernels table(const char* name) {
  return {.name = name,
          .panel_width = kPanel,
          .formats = {format_kernels<F32>(), format_kernels<F16>(), format_kernels<Bf16Weights>(),
                      format_kernels<Q8>(), format_kernels<Q4>()},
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
