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

void read_q8_0(const uint8_t* block, int, StoredGroup& group) {
  group.halves[0] = field<uint16_t>(block), std::memcpy(group.levels, block + 2, kGroup);
}

// A scale, perhaps a bias, perhaps each level's fifth bit, and the nibbles.
template <int kBits, bool kHasBias>
void read_small_block(const uint8_t* block, int, StoredGroup& group) {
  std::memcpy(group.halves, block, kHasBias ? 4 : 2);
  block += kHasBias ? 4 : 2;
  read_nibbles(kBits == 5 ? block + 4 : block, group);
  if (kBits == 5)
    for (uint32_t bits = field<uint32_t>(block), i = 0; i < kGroup; ++i)
      group.levels[i] |= (bits >> i & 1) << 4;
}

// A factor and a bias's factor for every 16 weights, the levels, and the two scales.
void read_q2_k(const uint8_t* block, int index, StoredGroup& group) {
  std::memcpy(group.factors, block + 2 * index, 2);
  add_bits(block + 16 + index / 4 * kGroup, index % 4 * 2, 3, 0, group);
  group.halves[0] = field<uint16_t>(block + 80), group.halves[1] = field<uint16_t>(block + 82) ^ kSign;
}

// The third bits, the lower two, the nibbles and then the upper bits of 16 factors, and the scale.
void read_q3_k(const uint8_t* block, int index, StoredGroup& group) {
  add_bits(block, index, 1, 2, group);
  add_bits(block + 32 + index / 4 * kGroup, index % 4 * 2, 3, 0, group);
  for (int part = 0, i = 2 * index; part < 2; ++part, ++i)
    group.factors[part] =
        ((block[96 + i % 8] >> i / 8 * 4 & 15) | (block[104 + i % 4] >> i / 4 * 2 & 3) << 4) - 32;
  group.halves[0] = group.halves[1] = field<uint16_t>(block + 108);
}

// Two scales, twelve bytes for 16 factors of six bits, perhaps the fifth bits, and the nibbles.
template <int kBits>
void read_k_block(const uint8_t* block, int index, StoredGroup& group) {
  group.halves[0] = field<uint16_t>(block), group.halves[1] = field<uint16_t>(block + 2) ^ kSign;
  for (int which = 0; which < 2; ++which) {
    const int shared = block[4 + 4 * which + index % 4], low = block[12 + index % 4] >> 4 * which & 15;
    group.factors[which] = index < 4 ? shared & 63 : low | shared >> 6 << 4;
  }
  add_bits(block + (kBits == 5 ? 48 : 16) + index / 2 * kGroup, index % 2 * 4, 15, 0, group);
  if (kBits == 5) add_bits(block + 16, index, 1, 4, group);
}

// The nibbles, the upper two bits, a factor for every 16 weights, and the scale.
void read_q6_k(const uint8_t* block, int index, StoredGroup& group) {
  add_bits(block + index / 4 * 64 + index % 2 * kGroup, index % 4 / 2 * 4, 15, 0, group);
  add_bits(block + 128 + index / 4 * kGroup, index % 4 * 2, 3, 4, group);
  std::memcpy(group.factors, block + 192 + 2 * index, 2);
  group.halves[0] = group.halves[1] = field<uint16_t>(block + 208);
}

// Eight weights of a type with a grid. An entry of IQ3 has only four, so it takes a second.
void set_octet(StoredGroup& group, int octet, int signs, int entry, int second = 0) {
  const uint16_t shorts[] = {uint16_t(entry), uint16_t(signs & 15), uint16_t(second), uint16_t(signs >> 4)};
  std::memcpy(group.levels + 8 * octet, shorts, sizeof shorts);
}

// Seven signs, and an eighth that makes their count even.
int even_signs(uint32_t bits) { return (bits & 127) | __builtin_parity(bits & 127) << 7; }

void set_factors(StoredGroup& group, int nibbles) {
  group.factors[0] = nibbles & 15, group.factors[1] = nibbles >> 4;
}

// The scale, the entries' low bytes, and for each group their upper bits, its factor and its shift's sign.
// That sign goes above the entry's eleven bits.
void read_iq1_s(const uint8_t* block, int index, StoredGroup& group) {
  const int upper = field<uint16_t>(block + 34 + 2 * index);
  group.halves[0] = field<uint16_t>(block), group.factors[0] = upper >> 12 & 7;
  for (int i = 0; i < 4; ++i)
    set_octet(group, i, 0, block[2 + 4 * index + i] | (upper >> 3 * i & 7) << 8 | upper >> 15 << 11);
}

// The entries' low bytes, their upper bits with the shifts' signs, and four shorts. Each of those has four
// factors of three bits, and a nibble of the scale.
void read_iq1_m(const uint8_t* block, int index, StoredGroup& group) {
  const int upper = field<uint16_t>(block + 32 + 2 * index);
  const int factors = field<uint16_t>(block + 48 + index / 2 * 2) >> index % 2 * 6;
  group.factors[0] = factors & 7, group.factors[1] = factors >> 3 & 7;
  for (int i = 0; i < 4; ++i) {
    group.halves[0] |= block[49 + 2 * i] >> 4 << 4 * i;
    set_octet(group, i, 0, block[4 * index + i] | (upper >> 4 * i & 15) << 8);
  }
}

// The scale, and for each group its entries and a word with its signs and its factor.
void read_iq2_xxs(const uint8_t* block, int index, StoredGroup& group) {
  const uint32_t word = field<uint32_t>(block + 6 + 8 * index);
  group.halves[0] = field<uint16_t>(block), group.factors[0] = word >> 28;
  for (int i = 0; i < 4; ++i) set_octet(group, i, even_signs(word >> 7 * i), block[2 + 8 * index + i]);
}

// The scale, a short for each entry and its signs, and the factors.
void read_iq2_xs(const uint8_t* block, int index, StoredGroup& group) {
  group.halves[0] = field<uint16_t>(block), set_factors(group, block[66 + index]);
  for (int i = 0; i < 4; ++i) {
    const int both = field<uint16_t>(block + 2 + 8 * index + 2 * i);
    set_octet(group, i, even_signs(both >> 9), both & 511);
  }
}

// The scale, the entries' low bytes, the signs, the entries' upper bits, and the factors.
void read_iq2_s(const uint8_t* block, int index, StoredGroup& group) {
  group.halves[0] = field<uint16_t>(block), set_factors(group, block[74 + index]);
  for (int i = 0, at = 4 * index; i < 4; ++i, ++at)
    set_octet(group, i, block[34 + at], block[2 + at] | (block[66 + index] >> 2 * i & 3) << 8);
}

// The scale, the entries, and for each group a word with its signs and its factor.
void read_iq3_xxs(const uint8_t* block, int index, StoredGroup& group) {
  const uint32_t word = field<uint32_t>(block + 66 + 4 * index);
  group.halves[0] = field<uint16_t>(block), group.factors[0] = word >> 28;
  for (int i = 0, at = 2 + 8 * index; i < 4; ++i, at += 2)
    set_octet(group, i, even_signs(word >> 7 * i), block[at], block[at + 1]);
}

// The scale, the entries' low bytes, their ninth bits, the signs, and the factors.
void read_iq3_s(const uint8_t* block, int index, StoredGroup& group) {
  const auto entry = [&](int q) { return block[2 + 8 * index + q] | (block[66 + index] >> q & 1) << 8; };
  group.halves[0] = field<uint16_t>(block), group.factors[0] = block[106 + index / 2] >> index % 2 * 4 & 15;
  for (int i = 0; i < 4; ++i) set_octet(group, i, block[74 + 4 * index + i], entry(2 * i), entry(2 * i + 1));
}

// The scale, the factors' upper two bits, their nibbles, and the levels' nibbles.
void read_iq4_xs(const uint8_t* block, int index, StoredGroup& group) {
  const int upper = field<uint16_t>(block + 2) >> 2 * index & 3;
  group.halves[0] = field<uint16_t>(block);
  group.factors[0] = (upper << 4 | (block[4 + index / 2] >> index % 2 * 4 & 15)) - 32;
  read_nibbles(block + 8 + index * kHalfGroup, group);
}

void read_mxfp4(const uint8_t* block, int, StoredGroup& group) {
  group.halves[0] = block[0], read_nibbles(block + 1, group);
}

struct Layout {
  const char* name;
  BlockSize size;
  void (*read_group)(const uint8_t* block, int index, StoredGroup& group);
};

#define FORERUN_ROW(name, weights, bytes, reader, ...) {#name, {weights, bytes}, reader},
constexpr Layout kLayouts[] = {FORERUN_FORMATS(FORERUN_ROW)};
#undef FORERUN_ROW

}  // namespace

BlockSize block_size(Format format) { return kLayouts[int(format)].size; }
const char* format_name(Format format) { return kLayouts[int(format)].name; }

void read_groups(Format format, const char* blocks, int count, StoredGroup* groups) {
  const BlockSize size = block_size(format);
  const int each = size.weights / kGroup;
  const uint8_t* block = reinterpret_cast<const uint8_t*>(blocks);
  for (int done = 0, index = 0; done < count; ++done) {
    kLayouts[int(format)].read_group(block, index, groups[done] = {});
    if (++index == each) index = 0, block += size.bytes;
  }
}

}  // namespace forerun
