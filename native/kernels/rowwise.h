// Kernels that see one row at a time, and so are invariant by construction.
#pragma once

#include "kernels/vector.h"

namespace forerun {
namespace {

// Good to about two units in the last place. Exactly 0 below -60, which keeps slow subnormals
// out of the sums that follow.
inline Floats exponential(Floats x) {
  const Floats bounded = clamp(x, -60, 87);
  const Floats rounded = fma(bounded, splat(1.44269504f), splat(kRounder)), n = rounded - kRounder;
  // ln 2 in two parts, of which the first has so few bits that n times it is exact.
  const Floats r = fma(n, splat(-1.42860682e-6f), fma(n, splat(-0x1.62e4p-1f), bounded));
  constexpr float kSeries[] = {1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
  Floats sum = splat(1 / 720.f);
  FORERUN_UNROLL for (float term : kSeries) sum = fma(sum, r, splat(term));
  return x < -60 ? Floats{} : sum * Floats((Words(rounded) + 127) << 23);
}

void rms_norm(const float* x, const float* gain, int size, float epsilon, float* out) {
  Floats squares{};
  for (int i = 0; i < size; i += kLanes) squares = fma(load<Floats>(x + i), load<Floats>(x + i), squares);
  const float scale = 1 / __builtin_sqrtf(total(squares) / size + epsilon);
  for (int i = 0; i < size; i += kLanes) store(out + i, load<Floats>(x + i) * scale * load<Floats>(gain + i));
}

void silu_gate(const float* gate, const float* up, int size, float* out) {
  for (int i = 0; i < size; i += kLanes) {
    const Floats x = load<Floats>(gate + i);
    store(out + i, x / (1 + exponential(-x)) * load<Floats>(up + i));
  }
}

void rotate(float* x, int size, const float* angles, int head_size) {
  const int half = head_size / 2;
  for (float* head = x; head < x + size; head += head_size)
    for (int i = 0; i < half; ++i) {
      const float a = head[i], b = head[half + i], cosine = angles[i], sine = angles[half + i];
      head[i] = a * cosine - b * sine;
      head[half + i] = b * cosine + a * sine;
    }
}

float log_total(const float* logits, int size, float largest) {
  Floats sums{}, tail = splat(-kInfinity);
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) sums += exponential(load<Floats>(logits + i) - largest);
  __builtin_memcpy(&tail, logits + i, (size - i) * sizeof(float));
  return largest + __builtin_logf(total(sums + exponential(tail - largest)));
}

}  // namespace
}  // namespace forerun
