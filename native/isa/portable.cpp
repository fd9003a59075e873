// Any CPU: the compiler's generic 128-bit vectors, and no fused multiply-add.
#define FORERUN_LANES 4
#include "kernels/vector.h"

namespace forerun {
namespace {

constexpr int kFloatTileRows = 4, kIntegerTileRows = 2;
constexpr int kByteOffset = 0;
constexpr bool kShortSums = false;

inline Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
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

[[gnu::noinline]] Words look_up(Table table, Words indices) {
  Table found = Table(indices);
  for (int i = 0; i < kVectorBytes; ++i) found[i] = table[found[i]];
  return Words(found);
}

inline Ints dot_bytes(bool, Ints sum, Words weights, Words x) {
  for (int shift = 0; shift < 32; shift += 8)
    sum += (Ints(weights << shift) >> 24) * (Ints(x << shift) >> 24);
  return sum;
}
constexpr auto dot_small = dot_bytes;
inline Ints small_total(Ints sum) { return sum; }

}  // namespace
}  // namespace forerun

#include "kernels/table.h"

constinit const forerun::Kernels forerun::kPortable = table<Bf16>("portable");
