// Takes the place of native/isa/x86/instructions.h in the build of .ci/emulate. Each instruction is
// done in software as Intel's manual defines it, saturation included, on vectors of any width.
#pragma once

#include <immintrin.h>

#include "kernels/vector.h"

namespace forerun {
namespace {

template <class Element>
Element element(const auto& vector, int i) {
  return load<Element>(reinterpret_cast<const char*>(&vector) + i * sizeof(Element));
}

template <class Vector, class Element>
[[gnu::always_inline]] inline Vector each(auto find) {
  Element found[sizeof(Vector) / sizeof(Element)];
  for (int i = 0; i < int(sizeof found / sizeof(Element)); ++i) found[i] = find(i);
  return load<Vector>(found);
}

[[gnu::noinline]] Floats fma(Floats a, Floats b, Floats c) {
  return each<Floats, float>([&](int i) { return __builtin_fmaf(a[i], b[i], c[i]); });
}
[[gnu::noinline]] Floats from_halves(Halves halves) {
  return each<Floats, float>([&](int i) { return _cvtsh_ss(halves[i]); });
}
[[gnu::noinline]] Halves to_halves(Floats x) {
  return each<Halves, uint16_t>([&](int i) { return _cvtss_sh(x[i], _MM_FROUND_TO_NEAREST_INT); });
}
inline Ints from_bytes(const char* from) { return __builtin_convertvector(load<Bytes>(from), Ints); }
inline Bytes to_bytes(Ints x) { return __builtin_convertvector(x, Bytes); }

[[gnu::noinline]] Words look_up(Table table, Words indices) {
  return each<Words, int8_t>(
      [&](int i) { return element<int8_t>(indices, i) < 0 ? 0 : table[element<int8_t>(indices, i) % 16]; });
}
[[gnu::noinline]] Words byte_pairs(Words unsigned_bytes, Words bytes) {
  const auto product = [&](int i) { return element<uint8_t>(unsigned_bytes, i) * element<int8_t>(bytes, i); };
  return each<Words, int16_t>(
      [&](int i) { return at_most(at_least(product(2 * i) + product(2 * i + 1), -32768), 32767); });
}
[[gnu::noinline]] Ints short_pairs(Words a, Words b) {
  const auto product = [&](int i) { return uint32_t(element<int16_t>(a, i) * element<int16_t>(b, i)); };
  return each<Ints, uint32_t>([&](int i) { return product(2 * i) + product(2 * i + 1); });
}
[[gnu::noinline]] Words with_signs(Words x, Words signs) {
  return each<Words, int8_t>(
      [&](int i) { return element<int8_t>(x, i) * (element<int8_t>(signs, i) < 0 ? -1 : 1); });
}
inline Ints low_short_twice(Ints x) { return Ints((Words(x) & 0xffff) | Words(x) << 16); }
inline Words byte_magnitudes(Words x) { return with_signs(x, x); }

inline Floats accumulate(Floats sum, Floats a, Floats b) { return fma(a, b, sum); }
inline void compute_now(auto&, auto&) {}
[[gnu::noinline]] Ints add_shorts(Ints sum, Words more) { return Ints(Shorts(sum) + Shorts(more)); }
[[gnu::noinline]] Ints add_ints(Ints sum, Ints more) { return Ints(Words(sum) + Words(more)); }

[[gnu::noinline]] Ints add_short_pairs(Ints sum, Words a, Words b) {
  return add_ints(sum, short_pairs(a, b));
}
[[gnu::noinline]] Ints add_byte_quads(Ints sum, Words unsigned_bytes, Words bytes) {
  const auto product = [&](int i) { return element<uint8_t>(unsigned_bytes, i) * element<int8_t>(bytes, i); };
  return add_ints(sum, each<Ints, int32_t>([&](int i) {
                    return product(4 * i) + product(4 * i + 1) + product(4 * i + 2) + product(4 * i + 3);
                  }));
}

}  // namespace
}  // namespace forerun
