// AVX2 with FMA and F16C: 16 registers of 8 floats.
#include <immintrin.h>

#define FORERUN_LANES 8
#include "kernels/vector.h"

namespace forerun {
namespace {

constexpr int kFloatTileRows = 6, kIntegerTileRows = 4;
constexpr int kByteOffset = 0;

inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats accumulate(Floats sum, Floats a, Floats b) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
inline Floats from_halves(Halves halves) { return _mm256_cvtph_ps(__m128i(halves)); }
inline Halves to_halves(Floats x) { return Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

inline Ints nibble_total(Ints sum) { return Ints(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi16(1))); }

// A whole group fits 16-bit sums: 16 * 15 * 127 < 2^15.
inline Ints dot_nibbles(Ints sum, Words weights, Words x) {
  asm volatile("vpaddw %1, %0, %0" : "+v"(sum) : "v"(_mm256_maddubs_epi16(__m256i(weights), __m256i(x))));
  return sum;
}

// Offset weights would saturate the 16-bit products, so their signs move over to the input.
inline Ints dot_bytes(Ints sum, Words weights, Words x) {
  const __m256i w = __m256i(weights);
  const Ints pairs = Ints(_mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(__m256i(x), w)));
  asm volatile("vpaddd %1, %0, %0" : "+v"(sum) : "v"(nibble_total(pairs)));
  return sum;
}

}  // namespace
}  // namespace forerun

#include "kernels/table.h"

constinit const forerun::Kernels forerun::kAvx2 = table<Bf16>("avx2");
