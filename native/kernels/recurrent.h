// One panel of a delta rule's state: [key element][column].
#pragma once

#include "kernels/vector.h"

namespace forerun {
namespace {

void recall(const float* state, int size, const float* key, const float* query, float* by_key,
            float* by_query) {
  Floats sums[2][2] = {};
  for (int i = 0; i < size; ++i, state += kPanel) {
    __builtin_prefetch(state + 32 * kPanel), __builtin_prefetch(state + 32 * kPanel + kLanes);
    FORERUN_UNROLL for (int half = 0; half < 2; ++half) {
      const Floats held = load<Floats>(state + half * kLanes);
      sums[0][half] = fma(held, splat(key[i]), sums[0][half]);
      sums[1][half] = fma(held, splat(query[i]), sums[1][half]);
    }
  }
  for (int half = 0; half < 2; ++half)
    store(by_key + half * kLanes, sums[0][half]), store(by_query + half * kLanes, sums[1][half]);
}

void learn(const float* state, int size, float decay, const float* key, const float* change, float* next) {
  const Floats changes[] = {load<Floats>(change), load<Floats>(change + kLanes)};
  for (int i = 0; i < size; ++i, state += kPanel, next += kPanel) {
    __builtin_prefetch(state + 32 * kPanel), __builtin_prefetch(state + 32 * kPanel + kLanes);
    FORERUN_UNROLL for (int half = 0; half < 2; ++half) store(
        next + half * kLanes, fma(changes[half], splat(key[i]), load<Floats>(state + half * kLanes) * decay));
  }
}

}  // namespace
}  // namespace forerun
