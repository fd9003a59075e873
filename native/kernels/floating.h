// Weights in f32, f16 and bf16. Every output of every row is one running sum over the inputs
// in their order, so no result depends on the tile that it was computed in.
#pragma once

#include "kernels/vector.h"

namespace forerun {
namespace {

// One group of a panel, unpacked: [input][half of the panel].
using Block = Floats[kGroup][2];

inline void prefetch(const char* from, int bytes) {
  FORERUN_UNROLL for (int i = 0; i < bytes; i += kCacheLine) __builtin_prefetch(from + i);
}

// From the compiler, which would else keep, and spill, a pointer for every stripe.
inline void hide(const char*& weights, const char*& fetch) { asm("" : "+r"(weights), "+r"(fetch)); }

// `Layout` says how input k of a quad is stored, for one half of the panel.
template <class Layout>
struct Floating {
  static constexpr int kQuadBytes = kQuad * kPanel * Layout::kWeightBytes;
  static constexpr int kInputBytes = kGroup * sizeof(float), kTileRows = kFloatTileRows;

  static void encode(const Block& block, const Panel& panel) {
    for (int k = 0; k < kGroup; ++k)
      for (int half = 0; half < 2; ++half)
        Layout::write(panel.weights + k / kQuad * panel.stripe, k % kQuad, half, block[k][half]);
  }

  static void read_output(Panel panel, int output, int inputs, float* out) {
    for (int k = 0; k < inputs; ++k) {
      const char* quad = panel.weights + k / kGroup * panel.step + k % kGroup / kQuad * panel.stripe;
      out[k] = Layout::read(quad, k % kQuad, output / kLanes)[output % kLanes];
    }
  }

  static void pack_input(const float* x, char* packed) { __builtin_memcpy(packed, x, kInputBytes); }

  template <int R>
  static void quad(Floats (&sums)[R][2], const char* weights, const char* input, ptrdiff_t first) {
    FORERUN_UNROLL for (int k = 0; k < kQuad; ++k) {
      const Floats left = Layout::read(weights, k, 0), right = Layout::read(weights, k, 1);
      FORERUN_UNROLL for (int r = 0; r < R; ++r) {
        const Floats x = splat(load<float>(input + r * kInputBytes + (first + k) * sizeof(float)));
        sums[r][0] = accumulate(sums[r][0], left, x);
        sums[r][1] = accumulate(sums[r][1], right, x);
      }
      asm volatile("" ::: "memory");  // load a bf16 pair twice: there is no register to hold it in
    }
  }
};

struct F32Layout {
  static constexpr int kWeightBytes = 4;
  static Floats read(const char* quad, int k, int half) {
    return load<Floats>(quad + (2 * k + half) * sizeof(Floats));
  }
  static void write(char* quad, int k, int half, Floats x) {
    store(quad + (2 * k + half) * sizeof(Floats), x);
  }
};

struct F16Layout {
  static constexpr int kWeightBytes = 2;
  static Floats read(const char* quad, int k, int half) {
    return from_halves(load<Halves>(quad + (2 * k + half) * sizeof(Halves)));
  }
  static void write(char* quad, int k, int half, Floats x) {
    store(quad + (2 * k + half) * sizeof(Halves), to_halves(x));
  }
};

// A lane holds one output's weights for two neighbouring inputs. A shift or a mask makes either
// a float, and the bf16 dot product takes both as they are.
struct Bf16Layout {
  static constexpr int kWeightBytes = 2;
  static Floats read(const char* quad, int k, int half) {
    const Words pair = load<Words>(quad + (k / 2 * 2 + half) * sizeof(Words));
    return Floats(k % 2 ? pair & 0xffff0000 : pair << 16);
  }
  static void write(char* quad, int k, int half, Floats x) {
    char* pair = quad + (k / 2 * 2 + half) * sizeof(Words);
    store(pair, k % 2 ? load<Words>(pair) | (Words(x) & 0xffff0000) : Words(x) >> 16);
  }
};

using F32 = Floating<F32Layout>;
using F16 = Floating<F16Layout>;
using Bf16 = Floating<Bf16Layout>;

}  // namespace
}  // namespace forerun
