// AVX2 with FMA and F16C: 16 registers of 8 floats.
#include <immintrin.h>

#define FORERUN_LANES 8
#include "kernels/vector.h"

namespace forerun {
namespace {

constexpr int kFloatTileRows = 6, kIntegerTileRows = 4;
constexpr int kByteOffset = 0;
constexpr bool kShortSums = true;

inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats accumulate(Floats sum, Floats a, Floats b) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
inline Floats from_halves(Halves halves) { return _mm256_cvtph_ps(__m128i(halves)); }
inline Halves to_halves(Floats x) { return Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

inline Words look_up(Table table, Words indices) {
  return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(__m128i(table)), __m256i(indices)));
}

inline Ints small_total(Ints sum) { return Ints(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi16(1))); }

// A whole group of nibbles fits 16-bit sums: 16 * 15 * 127 < 2^15. Each further bit halves the run.
inline Ints dot_small(bool first, Ints sum, Words weights, Words x) {
  const Ints pairs = Ints(_mm256_maddubs_epi16(__m256i(weights), __m256i(x)));
  if (first) return pairs;
  asm volatile("vpaddw %1, %0, %0" : "+v"(sum) : "v"(pairs));
  return sum;
}

// Offset weights would saturate the 16-bit products, so their signs move over to the input.
inline Ints dot_bytes(bool first, Ints sum, Words weights, Words x) {
  const __m256i w = __m256i(weights);
  const Ints quads =
      small_total(Ints(_mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(__m256i(x), w))));
  if (first) return quads;
  asm volatile("vpaddd %1, %0, %0" : "+v"(sum) : "v"(quads));
  return sum;
}

}  // namespace
}  // namespace forerun

#include "kernels/table.h"

constinit const forerun::Kernels forerun::kAvx2 = table<Bf16>("avx2");
