// From a checkpoint's rows to one panel.
#pragma once

#include "blocks.h"
#include "kernels/quantized.h"
#include "kernels/rounding.h"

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
void pack_floats(const Source& source, Panel panel) {
  for (int first = 0; first < source.inputs; first += kSpan) {
    Block span[kSpanGroups];
    const int groups = at_most(whole_groups(source.inputs - first), kSpanGroups);
    for (int group = 0; group < groups; ++group) read_block(source, first + group * kGroup, span[group]);
    Weights::encode(span, groups, panel);
    panel.weights += kSpanGroups * panel.step, panel.scales += panel.scale_step;
  }
}

template <class Levels, class Rounding>
void pack_rounded(const Source& source, Panel panel) {
  for (int group = 0; group < whole_groups(source.inputs); ++group, panel.weights += panel.step) {
    Block block;
    read_block(source, group * kGroup, block);
    Quads quads = {};
    for (int half = 0; half < 2; ++half) {
      const Halves scale = to_halves(Rounding::scale(block, half));
      store(panel.scales + group * kVectorBytes + half * sizeof(Halves), scale);
      const Floats inverse = reciprocal(from_halves(scale));
      for (int k = 0; k < kGroup; ++k) {
        const Words level = Words(Rounding::level(block[k][half] * inverse) + (kRounder + Rounding::kZero));
        quads[k / kQuad][half] |= (level & 0xff) << k % kQuad * 8;
      }
    }
    Levels::write(quads, panel.weights, panel.stripe);
  }
}

// Only moves bits, so that every weight keeps its value.
template <class Levels, class Scaled>
void pack_blocks(const Source& source, Panel panel) {
  const BlockSize size = block_size(source.format);
  const int span_bytes = kSpan / size.weights * size.bytes, groups = source.inputs / kGroup;
  const uint32_t offset = source.format == Format::q8_0 ? kByteOffset * kEachByte : 0;
  StoredGroup stored[kPanel][kSpanGroups] = {};
  for (int group = 0; group < groups; ++group, panel.weights += panel.step) {
    for (int output = 0; group % kSpanGroups == 0 && output < at_most(source.outputs, kPanel); ++output) {
      const char* blocks = source.data + output * source.stride + group / kSpanGroups * span_bytes;
      prefetch(blocks + span_bytes, span_bytes);
      read_groups(source.format, blocks, at_most(groups - group, kSpanGroups), stored[output]);
    }
    Quads quads;
    for (int output = 0; output < kPanel; ++output) {
      const StoredGroup& own = stored[output][group % kSpanGroups];
      for (int q = 0; q < kStripes; ++q)
        store(reinterpret_cast<char*>(quads[q]) + output * kQuad,
              load<uint32_t>(own.levels + q * kQuad) ^ offset);
      Scaled::write(panel.scales + group / kSpanGroups * panel.scale_step, group % kSpanGroups, output, own);
    }
    Levels::write(quads, panel.weights, panel.stripe);
  }
}

}  // namespace
}  // namespace forerun
