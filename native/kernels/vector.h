// The vector types, for an instruction set that has defined FORERUN_LANES. That file then adds
// fma, accumulate, the fp16 conversions, look_up and the byte dot products, and includes table.h.
// Where a tile's sums grow, x86 names the instruction in volatile assembly: given intrinsics, GCC
// reorders the unrolled tile until its sums spill, and gathers its prefetches into bursts.
//
// Everything in this folder has internal linkage and uses no template of the standard library,
// so that code compiled for one instruction set is never shared with another.
#pragma once

#include "kernels.h"

#define FORERUN_UNROLL _Pragma("GCC unroll 16")

namespace forerun {
namespace {

constexpr int kLanes = FORERUN_LANES, kVectorBytes = 4 * kLanes;
constexpr int kPanel = 2 * kLanes;
constexpr float kInfinity = __builtin_inff();

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Ints = int32_t __attribute__((vector_size(kVectorBytes)));
using Words = uint32_t __attribute__((vector_size(kVectorBytes)));
using Halves = uint16_t __attribute__((vector_size(kVectorBytes / 2)));
using Bytes = int8_t __attribute__((vector_size(kVectorBytes / 4)));
using Table = int8_t __attribute__((vector_size(16)));

// Through memcpy, GCC would hold a float vector as an integer, and spill the copies that this takes.
template <class T>
struct [[gnu::packed, gnu::may_alias]] Unaligned {
  T value;
};

template <class T>
inline T load(const void* from) {
  return static_cast<const Unaligned<T>*>(from)->value;
}

template <class T>
inline void store(void* to, T value) {
  static_cast<Unaligned<T>*>(to)->value = value;
}

inline Floats splat(float x) { return x - Floats{}; }
inline Floats magnitude(Floats x) { return Floats(Words(x) & 0x7fffffff); }

// These let a NaN in `x` through.
template <class T>
inline T at_least(T x, T floor) {
  return x < floor ? floor : x;
}
template <class T>
inline T at_most(T x, T ceiling) {
  return x > ceiling ? ceiling : x;
}

inline Floats clamp(Floats x, float low, float high) { return at_most(at_least(x, splat(low)), splat(high)); }

// Past 2^23 a float has no fraction, so the addition rounds to the nearest integer.
constexpr float kRounder = 0x1.8p23f;
inline Floats nearest(Floats x) { return x + kRounder - kRounder; }

// Lane i is lane pick(i) of `a` followed by `b`.
template <class Pick>
[[gnu::always_inline]] inline Floats shuffle(Floats a, Floats b, Pick pick) {
#if __has_builtin(__builtin_shuffle)
  Ints picks{};
  FORERUN_UNROLL for (int i = 0; i < kLanes; ++i) picks[i] = pick(i);
  return __builtin_shuffle(a, b, picks);
#else
  Floats mixed{};
  FORERUN_UNROLL for (int i = 0; i < kLanes; ++i) mixed[i] = (pick(i) < kLanes ? a : b)[pick(i) % kLanes];
  return mixed;
#endif
}

// Folds the lanes in pairs, in an order that depends on nothing but their number.
template <class Combine>
inline float reduce(Floats x, Combine combine) {
  FORERUN_UNROLL for (int step = 0; step < __builtin_ctz(kLanes); ++step) x =
      combine(x, shuffle(x, x, [=](int i) { return i ^ 1 << step; }));
  return x[0];
}
inline float total(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return a + b; });
}
inline float largest(Floats x) { return reduce(x, at_least<Floats>); }

constexpr int whole_groups(int count) { return (count + kGroup - 1) / kGroup; }

}  // namespace
}  // namespace forerun
