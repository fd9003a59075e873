// From a checkpoint's rows to one panel.
#pragma once

#include "kernels/floating.h"

namespace forerun {
namespace {

// A vector of one output's weights from input `k` on, with zeros past either edge.
inline Floats read_source(const Source& source, int output, int k) {
  const int size = source.format == Format::f32 ? 4 : 2;
  if (output >= source.outputs || k >= source.inputs) return Floats{};
  const char* from = source.data + output * source.stride + size_t(k) * size;
  __builtin_prefetch(from + 4 * kCacheLine);
  Floats edge{};
  if (k + kLanes > source.inputs)
    from = static_cast<const char*>(__builtin_memcpy(&edge, from, (source.inputs - k) * size));
  if (source.format == Format::f32) return load<Floats>(from);
  if (source.format == Format::f16) return from_halves(load<Halves>(from));
  return Floats(__builtin_convertvector(load<Halves>(from), Words) << 16);
}

// Interleaving the upper half of the rows with the lower, log2(lanes) times, transposes them.
inline void transpose(Floats (&rows)[kLanes]) {
  constexpr int kHalf = kLanes / 2;
  FORERUN_UNROLL for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    Floats mixed[kLanes];
    FORERUN_UNROLL for (int r = 0; r < kLanes; ++r) mixed[r] = shuffle(
        rows[r / 2], rows[r / 2 + kHalf], [=](int i) { return r % 2 * kHalf + i / 2 + i % 2 * kLanes; });
    FORERUN_UNROLL for (int r = 0; r < kLanes; ++r) rows[r] = mixed[r];
  }
}

[[gnu::noinline]] void read_block(const Source& source, int first, Block& block) {
  for (int half = 0; half < 2; ++half)
    for (int k = 0; k < kGroup; k += kLanes) {
      Floats square[kLanes];
      for (int i = 0; i < kLanes; ++i) square[i] = read_source(source, half * kLanes + i, first + k);
      transpose(square);
      for (int i = 0; i < kLanes; ++i) block[k + i][half] = square[i];
    }
}

template <class Weights>
void pack_weights(const Source& source, Panel panel) {
  for (int k = 0; k < source.inputs; k += kGroup) {
    Block block;
    read_block(source, k, block);
    Weights::encode(block, panel);
    panel.weights += panel.step, panel.scales += Weights::kScaleBytes;
  }
}

}  // namespace
}  // namespace forerun
