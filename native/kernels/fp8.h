// FP8 in the 16-bit product. Each block of 128 codes becomes integers as a span of bf16 weights does, and
// its scale is their power of two times the checkpoint's scale. So a span is two blocks, each with its own
// sum.
#pragma once

#include "kernels/packing.h"
#include "kernels/wide.h"

namespace forerun {
namespace {

// An integer below 2^14 with four significant bits is the product of a factor and a signed power of two,
// and a nibble picks each. Below 128 the factor is its odd part, and from there on its leading bits times 16.
// A quad is the bytes of its first two inputs and those of its last two, in the order of `TwelveBits`.
struct EightBits {
  static constexpr int kQuadBytes = 2 * kVectorBytes;
#ifdef FORERUN_VNNI  // which every x86 set defines
  static constexpr bool kRightHasLeft = true;
#else
  static constexpr bool kRightHasLeft = false;
#endif

  static Words code(Floats weight) {
    const Ints whole = Ints(Words(magnitude(weight) + kRounder) & 0xffff), bits = Ints(magnitude(weight));
    const Floats lowest_bit = to_floats(whole & -whole);
    const Ints odd = Ints(Words(magnitude(weight) * Floats((254u << 23) - Words(lowest_bit)) + kRounder));
    const Ints factor = whole < 128 ? odd >> 1 & 7 : (bits >> 20 & 7) + 8;
    const Ints power = whole < 128 ? (Ints(lowest_bit) >> 23) - 127 : (bits >> 23) - 134;
    return Words(factor | ((whole == 0 ? Ints{} + 7 : power & 7) << 4)) | (Words(weight) >> 24 & 128);
  }

  static void write(char* quad, const Floats (&weights)[kQuad][2]) {
    for (int k = 0; k < kQuad; k += 2) {
      Words bytes{};
      for (int i = 0; i < 4; ++i) bytes |= code(weights[k + i / 2][i % 2]) << 8 * i;
      store(quad + k / 2 * kVectorBytes, bytes);
    }
  }

  [[gnu::always_inline]] static void read(const char* quad, int k, Words& left, Words& right) {
    constexpr Table kFactors = {1,    3,    5,   7,   9,   11,  13,  15,
                                -128, -112, -96, -80, -64, -48, -32, -16};  // unsigned
    constexpr Table kPowers = {1, 2, 4, 8, 16, 32, 64, 0, -1, -2, -4, -8, -16, -32, -64, 0};
    const Words bytes = load<Words>(quad + k / 2 * kVectorBytes);
    const Words factors = look_up(kFactors, bytes & 0x0f0f0f0f);
    const Words powers = look_up(kPowers, bytes >> 4 & 0x0f0f0f0f);
#ifdef FORERUN_VNNI
    left = byte_pairs(factors, powers & 0x00ff00ff), right = byte_pairs(factors, powers);
#else
    left = Words((Shorts(factors) & 255) * Shorts(SignedShorts(Shorts(powers) << 8) >> 8));
    right = Words((Shorts(factors) >> 8) * Shorts(SignedShorts(powers) >> 8));
#endif
  }
};

template <class Storage>
struct InBlocks : Wide<Storage> {
  using OneBlock = Wide<Storage>;
  static constexpr int kBlockGroups = kFp8Block / kGroup, kScaleBytes = 2 * OneBlock::kScaleBytes;

  // Of the block that starts at this group of a panel.
  static Panel from_group(Panel panel, int group) {
    panel.weights += group * panel.step;
    panel.scales += group / kBlockGroups * OneBlock::kScaleBytes;
    return panel;
  }

  template <int R>
  [[gnu::noinline]] static void multiply(const Tile& span) {
    prefetch(span.panel.scales + 8 * kScaleBytes, kScaleBytes);
    _Pragma("GCC unroll 1") for (int group = 0; group < span.groups; group += kBlockGroups) {
      const Tile block{from_group(span.panel, group),
                       at_most(span.groups - group, kBlockGroups),
                       span.input + group * kGroup * sizeof(int16_t),
                       span.totals,
                       {span.fetch.at + group * span.fetch.step, span.fetch.stripe, span.fetch.step}};
      Ints sums[R][2] = {};
      add_span<Storage, sizeof(WideInput)>(sums, block);
      OneBlock::add_to_totals(sums, block.panel.scales, span);
    }
  }
};

struct Fp8 : InBlocks<EightBits> {
  using Unpacked = InBlocks<SixteenBits>;
  static constexpr int kPackedTiles = 1;
  static constexpr auto unpack = to_sixteen_bits;

  static void pack(const StoredMatrix& stored, Panel panel) {
    for (int first = 0; first < stored.inputs; first += kFp8Block) {
      Block block[kBlockGroups];
      const int groups = at_most(whole_groups(stored.inputs - first), kBlockGroups);
      for (int group = 0; group < groups; ++group)
        read_block<read_codes>(stored, first + group * kGroup, block[group]);
      const Panel own = from_group(panel, first / kGroup);
      encode(block, groups, own);
      for (int output = 0; output < kPanel; ++output) {
        char* const scale = own.scales + output * sizeof(float);
        // Only a block of zeros has a smaller power, which could make its scale subnormal.
        store(scale, at_least(load<float>(scale), 0x1p-22f) * read_fp8_scale(stored, output, first));
      }
    }
  }

  static void read_output(Panel panel, int output, int inputs, float* out) {
    for (int k = 0; k < inputs; k += kFp8Block)
      OneBlock::read_output(from_group(panel, k / kGroup), output, at_most(inputs - k, kFp8Block), out + k);
  }
};

constexpr FormatKernels fp8() {
  return {.stripes = kStripes,
          .quad_bytes = Fp8::kQuadBytes,
          .group_scale_bytes = 0,
          .span_scale_bytes = Fp8::kScaleBytes,
          .input_bytes = Fp8::kInputBytes,
          .pack_weights = Fp8::pack,
          .round_weights = nullptr,
          .read_output = Fp8::read_output,
          .pack_input = pack_input<Fp8::pack_span>,
          .multiply = multiply<Fp8>};
}

}  // namespace
}  // namespace forerun
