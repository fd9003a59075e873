// From a checkpoint's rows to one panel.
#pragma once

#include "blocks.h"
#include "kernels/e4m3.h"
#include "kernels/quantized.h"
#include "kernels/rounding.h"

namespace forerun {
namespace {

// A vector of one output's weights from input `k` on, with zeros past either edge.
inline Floats read_floats(const StoredMatrix& stored, int output, int k) {
  if (stored.format == Format::FP8) return read_codes(stored, output, k) * read_fp8_scale(stored, output, k);
  const int size = stored.format == Format::F32 ? 4 : 2;
  if (output >= stored.outputs || k >= stored.inputs) return Floats{};
  const char* from = stored.data + output * stored.stride + size_t(k) * size;
  __builtin_prefetch(from + 4 * kCacheLine);
  Floats edge{};
  if (k + kLanes > stored.inputs)
    from = static_cast<const char*>(__builtin_memcpy(&edge, from, (stored.inputs - k) * size));
  if (stored.format == Format::F32) return load<Floats>(from);
  if (stored.format == Format::F16) return from_halves(load<Halves>(from));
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

template <auto read = read_floats>
[[gnu::noinline]] void read_block(const StoredMatrix& stored, int first, Block& block) {
  for (int half = 0; half < 2; ++half)
    for (int k = 0; k < kGroup; k += kLanes) {
      Floats square[kLanes];
      for (int i = 0; i < kLanes; ++i) square[i] = read(stored, half * kLanes + i, first + k);
      transpose(square);
      for (int i = 0; i < kLanes; ++i) block[k + i][half] = square[i];
    }
}

template <class Weights>
void pack_floats(const StoredMatrix& stored, Panel panel) {
  for (int first = 0; first < stored.inputs; first += kSpan) {
    Block span[kSpanGroups];
    const int groups = at_most(whole_groups(stored.inputs - first), kSpanGroups);
    for (int group = 0; group < groups; ++group) read_block(stored, first + group * kGroup, span[group]);
    Weights::encode(span, groups, panel);
    panel.weights += kSpanGroups * panel.step, panel.scales += panel.scale_step;
  }
}

template <class Levels, class Rounding>
void pack_rounded(const StoredMatrix& stored, Panel panel) {
  for (int group = 0; group < whole_groups(stored.inputs); ++group, panel.weights += panel.step) {
    Block block;
    read_block(stored, group * kGroup, block);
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
    Levels::write(quads, panel);
  }
}

// Only moves bits, so that every weight keeps its value.
template <class Levels, class Scaled>
void pack_blocks(const StoredMatrix& stored, Panel panel) {
  const BlockSize size = block_size(stored.format);
  const int span_bytes = kSpan / size.weights * size.bytes, groups = stored.inputs / kGroup;
  const uint32_t offset = stored.format == Format::Q8_0 ? kByteOffset * kEachByte : 0;
  StoredGroup read[kPanel][kSpanGroups] = {};
  for (int group = 0; group < groups; ++group, panel.weights += panel.step) {
    for (int output = 0; group % kSpanGroups == 0 && output < at_most(stored.outputs, kPanel); ++output) {
      const char* blocks = stored.data + output * stored.stride + group / kSpanGroups * span_bytes;
      prefetch(blocks + span_bytes, span_bytes);
      read_groups(stored.format, blocks, at_most(groups - group, kSpanGroups), read[output]);
    }
    Quads quads;
    for (int output = 0; output < kPanel; ++output) {
      const StoredGroup& own = read[output][group % kSpanGroups];
      for (int q = 0; q < kStripes; ++q)
        store(reinterpret_cast<char*>(quads[q]) + output * kQuad,
              load<uint32_t>(own.levels + q * kQuad) ^ offset);
      Scaled::write(panel.scales + group / kSpanGroups * panel.scale_step, group % kSpanGroups, output, own);
    }
    Levels::write(quads, panel);
  }
}

}  // namespace
}  // namespace forerun
