#include "blocks.h"

#include <cstring>

namespace forerun {
namespace {

constexpr int kHalfGroup = kGroup / 2;
constexpr uint16_t kSign = 0x8000;

template <class T>
T field(const uint8_t* at) {
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

// The low nibbles of 16 bytes, and then their high nibbles.
void read_nibbles(const uint8_t* __restrict bytes, StoredGroup& group) {
  for (int i = 0; i < kHalfGroup; ++i)
    group.levels[i] = bytes[i] & 15, group.levels[kHalfGroup + i] = bytes[i] >> 4;
}

// Some bits of each of 32 bytes, to their place in the levels.
void add_bits(const uint8_t* __restrict bytes, int shift, int mask, int place, StoredGroup& group) {
  for (int i = 0; i < kGroup; ++i) group.levels[i] |= (bytes[i] >> shift & mask) << place;
}

// A scale, perhaps a bias, perhaps each level's fifth bit, and the nibbles.
void read_small_block(const uint8_t* block, bool biased, bool five, StoredGroup& group) {
  std::memcpy(group.halves, block, biased ? 4 : 2);
  block += biased ? 4 : 2;
  read_nibbles(five ? block + 4 : block, group);
  if (five)
    for (uint32_t bits = field<uint32_t>(block), i = 0; i < kGroup; ++i)
      group.levels[i] |= (bits >> i & 1) << 4;
}

// Two scales, twelve bytes for 16 factors of six bits, perhaps the fifth bits, and the nibbles.
void read_k_block(const uint8_t* block, int index, bool five, StoredGroup& group) {
  group.halves[0] = field<uint16_t>(block), group.halves[1] = field<uint16_t>(block + 2) ^ kSign;
  for (int which = 0; which < 2; ++which) {
    const int shared = block[4 + 4 * which + index % 4], low = block[12 + index % 4] >> 4 * which & 15;
    group.factors[which] = index < 4 ? shared & 63 : low | shared >> 6 << 4;
  }
  add_bits(block + (five ? 48 : 16) + index / 2 * kGroup, index % 2 * 4, 15, 0, group);
  if (five) add_bits(block + 16, index, 1, 4, group);
}

// The nibbles, the upper two bits, a factor for every 16 weights, and the scale.
void read_q6_k(const uint8_t* block, int index, StoredGroup& group) {
  add_bits(block + index / 4 * 64 + index % 2 * kGroup, index % 4 / 2 * 4, 15, 0, group);
  add_bits(block + 128 + index / 4 * kGroup, index % 4 * 2, 3, 4, group);
  std::memcpy(group.factors, block + 192 + 2 * index, 2);
  group.halves[0] = group.halves[1] = field<uint16_t>(block + 208);
}

// The scale, the factors' upper two bits, their nibbles, and the levels' nibbles.
void read_iq4_xs(const uint8_t* block, int index, StoredGroup& group) {
  const int upper = field<uint16_t>(block + 2) >> 2 * index & 3;
  group.halves[0] = field<uint16_t>(block);
  group.factors[0] = (upper << 4 | (block[4 + index / 2] >> index % 2 * 4 & 15)) - 32;
  read_nibbles(block + 8 + index * kHalfGroup, group);
}

}  // namespace

BlockSize block_size(Format format) {
  constexpr BlockSize kSizes[kFormats] = {{1, 4},     {1, 2},   {1, 2},    {32, 34},   {32, 18},
                                          {32, 20},   {32, 22}, {32, 24},  {256, 144}, {256, 176},
                                          {256, 210}, {32, 18}, {256, 136}};
  return kSizes[int(format)];
}

void read_groups(Format format, const char* blocks, int count, StoredGroup* groups) {
  const BlockSize size = block_size(format);
  const int each = size.weights / kGroup;
  const uint8_t* block = reinterpret_cast<const uint8_t*>(blocks);
  for (int done = 0, index = 0; done < count; ++done) {
    StoredGroup& group = groups[done] = {};
    if (format == Format::q8_0)
      group.halves[0] = field<uint16_t>(block), std::memcpy(group.levels, block + 2, kGroup);
    else if (format == Format::q4_k || format == Format::q5_k)
      read_k_block(block, index, format == Format::q5_k, group);
    else if (format == Format::q6_k)
      read_q6_k(block, index, group);
    else if (format == Format::iq4_xs)
      read_iq4_xs(block, index, group);
    else
      read_small_block(block, format == Format::q4_1 || format == Format::q5_1,
                       format == Format::q5_0 || format == Format::q5_1, group);
    if (++index == each) index = 0, block += size.bytes;
  }
}

}  // namespace forerun
