// The formats of weights. The enum, the sizes, the readers and each instruction set's kernels follow from
// this one table.
#pragma once

// Each row has GGUF's name, a block's weights and bytes, the block's reader (blocks.cpp), and the kernels
// (kernels/table.h). Q8_B is ours, and in no file: Q8_0 with bounds on its groups (kernels/levels.h).
// So are F16_F32 and BF16_F32, whose weights are widened to multiply activations in f32.
// The blocks of FP8 are ours too (kernels/e4m3.h).
#define FORERUN_FORMATS(ROW)                                                                      \
  ROW(F32, 1, 4, nullptr, unquantized<Floating<AsF32>>())                                         \
  ROW(F16_F32, 1, 2, nullptr, widened<AsF16>())                                                   \
  ROW(BF16_F32, 1, 2, nullptr, widened<AsBF16>())                                                 \
  ROW(F16, 1, 2, nullptr, unquantized<Wide<SixteenBits>>())                                       \
  ROW(BF16, 1, 2, nullptr, unquantized<Wide<SixteenBits>>())                                      \
  ROW(FP8, 128, 132, nullptr, fp8())                                                              \
  ROW(Q8_0, 32, 34, read_q8_0, quantized<ByteLevels, ByteSums, Flat>())                           \
  ROW(Q8_B, 32, 34, nullptr,                                                                      \
      quantized<ByteLevels, BoundedSums, Flat>(pack_rounded<ByteLevels, ToBoundedBytes>))         \
  ROW(Q4_0, 32, 18, (read_small_block<4, kCentered>),                                             \
      small<4, kCentered, Flat>(pack_rounded<SmallLevels<4>, ToSmall<4>>))                        \
  ROW(Q4_1, 32, 20, (read_small_block<4, kBiased>), small<4, kBiased, Flat>())                    \
  ROW(Q5_0, 32, 22, (read_small_block<5, kCentered>),                                             \
      small<5, kCentered, Flat>(pack_rounded<SmallLevels<5>, ToSmall<5>>))                        \
  ROW(Q5_1, 32, 24, (read_small_block<5, kBiased>), small<5, kBiased, Flat>())                    \
  ROW(Q4_K, 256, 144, read_k_block<4>, small<4, kBiased, Nested>())                               \
  ROW(Q5_K, 256, 176, read_k_block<5>, small<5, kBiased, Nested>())                               \
  ROW(Q6_K, 256, 210, read_q6_k, small<6, kCentered, Nested>())                                   \
  ROW(IQ4_NL, 32, 18, (read_small_block<4, kCentered>), quantized<TableLevels, ByteSums, Flat>()) \
  ROW(IQ4_XS, 256, 136, read_iq4_xs, quantized<TableLevels, ByteSums, Nested>())                  \
  ROW(MXFP4, 32, 17, read_mxfp4, quantized<Fp4Levels, Fp4Sums, PowersOfTwo>())

namespace forerun {

constexpr bool kCentered = false, kBiased = true;

#define FORERUN_ROW(name, ...) name,
enum class Format { FORERUN_FORMATS(FORERUN_ROW) count };
#undef FORERUN_ROW
constexpr int kFormats = int(Format::count);

}  // namespace forerun
