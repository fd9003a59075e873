// Whether a matrix's bf16 weights can be folded into twelve bits, and for which range of exponents.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>

#include "kernels.h"

namespace forerun {

// From a sample of every row. A stray costs as much time as dozens of weights, so they must be rare.
inline std::optional<int> folding_range(const Source& source) {
  constexpr int kSampled = 32, kWeightsForAStray = 400;
  std::array<long, 256> counts{};  // by the upper byte, without zeros
  long total = 0, sampled = 0;
  for (int output = 0; output < source.outputs; ++output)
    for (int i = 0; i < std::min(kSampled, source.inputs); ++i, ++sampled) {
      uint16_t bits;
      std::memcpy(
          &bits, source.data + output * source.stride + (long(output) * kSampled + i) % source.inputs * 2, 2);
      if (bits & 0x7fff) ++counts[bits >> 8], ++total;
    }
  int best = 0;
  long fewest = total;
  for (int least = 0; least + kFoldedRange <= 128; ++least) {
    long strays = total + counts[128 + least];
    for (int byte = least; byte < least + kFoldedRange; ++byte) strays -= counts[byte] + counts[128 + byte];
    if (strays < fewest) best = least, fewest = strays;
  }
  return fewest * kWeightsForAStray <= sampled ? std::optional(best) : std::nullopt;
}

}  // namespace forerun
