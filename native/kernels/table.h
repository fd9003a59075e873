// Gathers the kernels of the instruction set that includes this.
#pragma once

#include "kernels/attention.h"
#include "kernels/floating.h"
#include "kernels/fp8.h"
#include "kernels/grids.h"
#include "kernels/packing.h"
#include "kernels/quantized.h"
#include "kernels/recurrent.h"
#include "kernels/rowwise.h"

namespace forerun {
namespace {

template <class Weights>
constexpr FormatKernels unquantized(decltype(FormatKernels::round_weights) round_weights = nullptr) {
  return {.stripes = kStripes,
          .quad_bytes = Weights::kQuadBytes,
          .group_scale_bytes = 0,
          .span_scale_bytes = Weights::kScaleBytes,
          .input_bytes = Weights::kInputBytes,
          .pack_weights = pack_floats<Weights>,
          .round_weights = round_weights,
          .read_output = Weights::read_output,
          .pack_input = pack_input<Weights::pack_span>,
          .multiply = multiply<Weights>};
}

template <class Storage>
constexpr FormatKernels widened() {
  return unquantized<Floating<Storage>>(pack_floats<Floating<Storage>>);
}

template <class Levels, class Sums, template <class> class Scaling,
          class Weights = Unpacking<Levels, Sums, Scaling>>
constexpr FormatKernels quantized(decltype(FormatKernels::round_weights) round_weights = nullptr) {
  return {.stripes = Levels::kOwnStripes + Levels::kPlanes,
          .quad_bytes = Levels::kQuadBytes,
          .group_scale_bytes = Scaling<Sums>::kGroupBytes,
          .span_scale_bytes = Scaling<Sums>::kSpanBytes,
          .input_bytes = Weights::kInputBytes,
          .pack_weights = pack_blocks<Levels, Scaling<Sums>>,
          .round_weights = round_weights,
          .read_output = Weights::read_output,
          .pack_input = pack_input<Weights::pack_span>,
          .multiply = multiply<Weights>,
          .grid_entries = Levels::kGridEntries};
}

template <class Levels, int kParts>
constexpr FormatKernels in_grid() {
  return quantized<Levels, ByteSums<kParts>, OddEighths, InGrid<Levels, ByteSums<kParts>>>();
}

template <int kBits, bool kBiased, template <class> class Scaling>
constexpr FormatKernels small(decltype(FormatKernels::round_weights) round_weights = nullptr) {
  return quantized<SmallLevels<kBits>, SmallSums<kBits, kBiased>, Scaling>(round_weights);
}

constexpr Kernels table(const char* name, FormatKernels packed_bf16 = {}) {
#define FORERUN_ROW(name, weights, bytes, reader, ...) __VA_ARGS__,
  return {.name = name,
          .panel_width = kPanel,
          .formats = {FORERUN_FORMATS(FORERUN_ROW)},
          .packed_bf16 = packed_bf16,
          .norm = norm,
          .activate = activate,
          .apply_rope = apply_rope,
          .total_of_exponentials = total_of_exponentials,
          .write_slot = write_slot,
          .move_slot = move_slot,
          .export_slot = export_slot,
          .import_slot = import_slot,
          .attention_bytes = attention_bytes,
          .round_queries = round_queries,
          .attend_page = attend_page,
          .merge_page = merge_page,
          .recall = recall,
          .learn = learn};
#undef FORERUN_ROW
}

}  // namespace
}  // namespace forerun
