// How checkpoints store their weights: as floats, or in GGUF's quantized blocks.
#pragma once

#include "kernels.h"

namespace forerun {

struct BlockSize {
  int weights, bytes;
};
BlockSize block_size(Format format);
const char* format_name(Format format);

// One output's group of a quantized format, in the terms of kernels/scales.h.
struct StoredGroup {
  // Signed in Q8_0, and indices into a table in the IQ4 types and MXFP4. In a type with a grid, each quad has
  // two shorts: the entry that starts there, and a bit for each negative weight.
  uint8_t levels[kGroup];
  uint16_t halves[2];  // in MXFP4, the first is an exponent
  int8_t factors[2];   // in Q2_K, the upper nibbles are the biases'
};

// The first `count` groups of a row's blocks.
void read_groups(Format format, const char* blocks, int count, StoredGroup* groups);

}  // namespace forerun
