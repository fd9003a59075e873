// FP8 as it is handed to us. A row is a run of blocks, each a float's scale and 128 codes in E4M3.
// The last block may have fewer codes.
#pragma once

#include "kernels/vector.h"

namespace forerun {
namespace {

constexpr int kFp8Block = 128, kFp8BlockBytes = sizeof(float) + kFp8Block;

inline const char* fp8_block(const StoredMatrix& stored, int output, int k) {
  return stored.data + output * stored.stride + k / kFp8Block * kFp8BlockBytes;
}

// The values of one output's codes from input `k` on, without their scale, and with zeros past either edge.
inline Floats read_codes(const StoredMatrix& stored, int output, int k) {
  if (output >= stored.outputs || k >= stored.inputs) return Floats{};
  const char* from = fp8_block(stored, output, k) + sizeof(float) + k % kFp8Block;
  __builtin_prefetch(from + 4 * kCacheLine);
  Bytes edge{};
  if (k + kLanes > stored.inputs)
    from = static_cast<const char*>(__builtin_memcpy(&edge, from, stored.inputs - k));
  const Ints codes = from_bytes(from), size = codes & 127;
  const Floats normal = size == 127 ? splat(__builtin_nanf("")) : Floats((size + (120 << 3)) << 20);
  return Floats(Words(size < 8 ? to_floats(size) * 0x1p-9f : normal) | (Words(codes) & 1u << 31));
}

inline float read_fp8_scale(const StoredMatrix& stored, int output, int k) {
  return output < stored.outputs && k < stored.inputs ? load<float>(fp8_block(stored, output, k)) : 0;
}

}  // namespace
}  // namespace forerun
