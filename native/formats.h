// The formats of weights. The enum, the sizes, the readers and each instruction set's kernels follow from
// this one table.
#pragma once

// Each row has GGUF's name, a block's weights and bytes, the block's reader (blocks.cpp), and the kernels
// (kernels/table.h). Q8_B is ours, and in no file: Q8_0 with bounds on its groups (kernels/levels.h).
// So are F16_F32 and BF16_F32, whose weights are widened to multiply activations in f32.
// The blocks of FP8 are ours too (kernels/e4m3.h).
#define FORERUN_FORMATS(ROW)                                                                        \
  ROW(F32, 1, 4, nullptr, unquantized<Floating<AsF32>>())                                           \
  ROW(F16_F32, 1, 2, nullptr, widened<AsF16>())                                                     \
  ROW(BF16_F32, 1, 2, nullptr, widened<AsBF16>())                                                   \
  ROW(F16, 1, 2, nullptr, unquantized<Wide<SixteenBits>>())                                         \
  ROW(BF16, 1, 2, nullptr, unquantized<Wide<SixteenBits>>())                                        \
  ROW(FP8, 128, 132, nullptr, fp8())                                                                \
  ROW(Q8_0, 32, 34, read_q8_0, quantized<ByteLevels, ByteSums<>, Flat>())                           \
  ROW(Q8_B, 32, 34, nullptr,                                                                        \
      quantized<ByteLevels, BoundedSums, Flat>(pack_rounded<ByteLevels, ToBoundedBytes>))           \
  ROW(Q4_0, 32, 18, (read_small_block<4, kCentered>),                                               \
      small<4, kCentered, Flat>(pack_rounded<SmallLevels<4>, ToSmall<4>>))                          \
  ROW(Q4_1, 32, 20, (read_small_block<4, kBiased>), small<4, kBiased, Flat>())                      \
  ROW(Q5_0, 32, 22, (read_small_block<5, kCentered>),                                               \
      small<5, kCentered, Flat>(pack_rounded<SmallLevels<5>, ToSmall<5>>))                          \
  ROW(Q5_1, 32, 24, (read_small_block<5, kBiased>), small<5, kBiased, Flat>())                      \
  ROW(Q2_K, 256, 84, read_q2_k, quantized<TinyLevels<2>, SmallSums<2, kBiased>, NestedNibbles>())   \
  ROW(Q3_K, 256, 110, read_q3_k, quantized<TinyLevels<3>, SmallSums<3, kCentered>, Nested>())       \
  ROW(Q4_K, 256, 144, read_k_block<4>, small<4, kBiased, Nested>())                                 \
  ROW(Q5_K, 256, 176, read_k_block<5>, small<5, kBiased, Nested>())                                 \
  ROW(Q6_K, 256, 210, read_q6_k, small<6, kCentered, Nested>())                                     \
  ROW(IQ1_S, 256, 50, read_iq1_s, in_grid<GridLevels<Iq1, 2048>, 1>())                              \
  ROW(IQ1_M, 256, 56, read_iq1_m, in_grid<GridLevels<Iq1, 2048>, 2>())                              \
  ROW(IQ2_XXS, 256, 66, read_iq2_xxs, in_grid<GridLevels<Iq2, 256>, 1>())                           \
  ROW(IQ2_XS, 256, 74, read_iq2_xs, in_grid<GridLevels<Iq2, 512>, 2>())                             \
  ROW(IQ2_S, 256, 82, read_iq2_s, in_grid<GridLevels<Iq2, 1024>, 2>())                              \
  ROW(IQ3_XXS, 256, 98, read_iq3_xxs, in_grid<GridLevels<Iq3, 256>, 1>())                           \
  ROW(IQ3_S, 256, 110, read_iq3_s, quantized<OddLevels, SmallSums<5, kCentered>, OddFactors>())     \
  ROW(IQ4_NL, 32, 18, (read_small_block<4, kCentered>), quantized<TableLevels, ByteSums<>, Flat>()) \
  ROW(IQ4_XS, 256, 136, read_iq4_xs, quantized<TableLevels, ByteSums<>, Nested>())                  \
  ROW(MXFP4, 32, 17, read_mxfp4, quantized<Fp4Levels, Fp4Sums, PowersOfTwo>())

namespace forerun {

constexpr bool kCentered = false, kBiased = true;

#define FORERUN_ROW(name, ...) name,
enum class Format { FORERUN_FORMATS(FORERUN_ROW) count };
#undef FORERUN_ROW
constexpr int kFormats = int(Format::count);

}  // namespace forerun
