// Any CPU: the compiler's generic 128-bit vectors. The other sets must give these kernels' bits.
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#define FORERUN_LANES 4
#include "kernels/vector.h"

namespace forerun {
namespace {

constexpr int kWideTileRows = 4, kQuantizedTileRows = 2, kQuadsUnrolled = 1;
constexpr int kByteOffset = 0;

[[gnu::noinline]] Floats fma_by_lane(Floats a, Floats b, Floats c) {
  for (int i = 0; i < kLanes; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

#ifdef __SSE2__
// With no instruction for it. In doubles the product is exact, and rounding the sum twice errs only
// where the first rounding lands midway between two floats, or among the subnormal ones.
inline Floats fma(Floats a, Floats b, Floats c) {
  const auto sum = [](Floats a, Floats b, Floats c) {
    return _mm_cvtps_pd(a) * _mm_cvtps_pd(b) + _mm_cvtps_pd(c);
  };
  const __m128d low = sum(a, b, c), high = sum(_mm_movehl_ps(a, a), _mm_movehl_ps(b, b), _mm_movehl_ps(c, c));
  const Floats rounded = _mm_movelh_ps(_mm_cvtpd_ps(low), _mm_cvtpd_ps(high));
  const Words tails = Words(_mm_shuffle_ps(Floats(low), Floats(high), 0x88));
  const Ints exponents = Ints(_mm_shuffle_ps(Floats(low), Floats(high), 0xdd)) & 0x7ff00000;
  const Ints doubtful = (tails << 3 == 1u << 31) | ((exponents > 0) & (exponents < (1023 - 126) << 20));
  return _mm_movemask_ps(Floats(doubtful)) ? fma_by_lane(a, b, c) : rounded;
}
inline Words short_pairs(Words a, Words b) { return Words(_mm_madd_epi16(__m128i(a), __m128i(b))); }
#else
constexpr auto fma = fma_by_lane;
inline Words short_pairs(Words a, Words b) {
  return Words((Ints(a) >> 16) * (Ints(b) >> 16)) + Words((Ints(a << 16) >> 16) * (Ints(b << 16) >> 16));
}
#endif

inline Floats accumulate(Floats sum, Floats a, Floats b) { return fma(a, b, sum); }

// No step passes through a subnormal float, which a thread may be set to flush to zero.
inline Floats from_halves(Halves halves) {
  const Words bits = __builtin_convertvector(halves, Words), magnitude = (bits & 0x7fff) << 13;
  const Words subnormal = Words(Floats(magnitude + (113u << 23)) - 0x1p-14f);
  const Words normal = magnitude < 31u << 23 ? magnitude + (112u << 23) : magnitude | 0x7f800000;
  return Floats((magnitude < 1u << 23 ? subnormal : normal) | (bits & 0x8000) << 16);
}

inline Halves to_halves(Floats x) {
  const Words magnitude = Words(x) & 0x7fffffff;
  const Words normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Words subnormal = Words(Floats(magnitude) + 0.5f) - 0x3f000000;  // 0.5 has a last place of 2^-24
  const Words beyond = magnitude > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
  const Words half = magnitude < 113u << 23 ? subnormal : magnitude < 143u << 23 ? normal : beyond;
  return __builtin_convertvector(half | (Words(x) >> 16 & 0x8000), Halves);
}

inline Ints from_bytes(const char* from) { return __builtin_convertvector(load<Bytes>(from), Ints); }
inline Bytes to_bytes(Ints x) { return __builtin_convertvector(x, Bytes); }

[[gnu::noinline]] Words look_up(Table table, Words indices) {
  Table found = Table(indices);
  for (int i = 0; i < kVectorBytes; ++i) found[i] = table[found[i]];
  return Words(found);
}

inline void add_pairs(Ints (&sums)[2], Words left, Words right, Words x) {
  sums[0] = Ints(Words(sums[0]) + short_pairs(left, x)),
  sums[1] = Ints(Words(sums[1]) + short_pairs(right, x));
}

inline Ints dot_bytes(Ints sum, Words weights, Words x) {
  using Signed = int16_t __attribute__((vector_size(kVectorBytes)));
  const auto upper = [](Words bytes) { return Words(Signed(bytes) >> 8); };
  return sum + Ints(short_pairs(upper(weights), upper(x)) + short_pairs(upper(weights << 8), upper(x << 8)));
}
inline void add_quads(bool, Ints (&sums)[2], Words left, Words right, Words x) {
  sums[0] = dot_bytes(sums[0], left, x), sums[1] = dot_bytes(sums[1], right, x);
}

}  // namespace
}  // namespace forerun

#include "kernels/table.h"

constinit const forerun::Kernels forerun::kPortable = table("portable");
