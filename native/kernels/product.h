// The matrix product for any format. The weights are vectors over outputs and the input is
// broadcast, so there is no sum across lanes and an extra row costs only its arithmetic.
//
// A format gives `multiply<R>` for R rows and one span. It may also give `read_scales`, and
// `unpack` with the format `Unpacked` that this leaves, for more tiles than `kPackedTiles`. If that is 0, it
// needs no `multiply`.
#pragma once

#include "kernels/vector.h"

namespace forerun {
namespace {

#define FORERUN_EACH_SUM(r, half) \
  FORERUN_UNROLL for (int r = 0; r < R; ++r) FORERUN_UNROLL for (int half = 0; half < 2; ++half)

// One group of a panel, as floats: [input][half of the panel].
using Block = Floats[kGroup][2];

inline void prefetch(const char* from, int bytes) {
  FORERUN_UNROLL for (int i = 0; i < bytes; i += kCacheLine) __builtin_prefetch(from + i);
}

// From the compiler, which would else keep, and spill, a pointer for every stripe.
inline void hide(const char*& weights, const char*& fetch) { asm("" : "+r"(weights), "+r"(fetch)); }

// A few rows times one span of a panel. The products are added to `totals`.
struct Tile {
  Panel panel;
  int groups;
  const char* input;
  Floats (*totals)[2];
  Fetch fetch;
};

// A tile that is nearly full probably has another after it, whose input lies right behind its own.
// This prefetches that input's share for so many of the span's inputs, from `first` on.
template <int R, int kTileRows, int kRowBytes>
[[gnu::always_inline]] inline void prefetch_next_input(const char* input, ptrdiff_t first, int count) {
  constexpr int kEach = (R * kRowBytes + kSpan - 1) / kSpan;
  if (R + 1 >= kTileRows) prefetch(input + R * kRowBytes + first * kEach, count * kEach);
}

// Calls work(weights, first input) for each quad of a span. Unrolled further, the quads would crowd
// the decoded-instruction cache.
template <int kQuadBytes, class Work>
[[gnu::always_inline]] inline void for_each_quad(const Tile& tile, Work work) {
  const ptrdiff_t stripe = tile.panel.stripe, fetch_stripe = tile.fetch.stripe, end = tile.groups * kGroup;
  const char *start = tile.panel.weights, *ahead = tile.fetch.at;
  for (ptrdiff_t first = 0; first < end; start += tile.panel.step, ahead += tile.fetch.step) {
    const char *weights = start, *fetch = ahead;
    do {
      FORERUN_UNROLL for (int i = 0; i < kQuadsUnrolled; ++i, weights += stripe, fetch += fetch_stripe) {
        hide(weights, fetch);
        prefetch(fetch, kQuadBytes);
        work(weights, first + i * kQuad);
      }
      first += kQuadsUnrolled * kQuad;
      asm("" : "+r"(first));
    } while (first % kGroup);
  }
}

template <class Weights, int R = Weights::kTileRows>
[[gnu::always_inline]] inline void multiply_tile(int rows, const Tile& tile) {
  if constexpr (R > 1)
    if (rows < R) return multiply_tile<Weights, R - 1>(rows, tile);
  Weights::template multiply<R>(tile);
}

// The rows are dealt evenly into the fewest tiles. All but the first find the span in the first-level
// cache, and each takes its share of the prefetching.
template <class Weights>
void multiply_span(int rows, Tile tile) {
  const int tiles = (rows + Weights::kTileRows - 1) / Weights::kTileRows;
  const int size = rows / tiles, larger = rows % tiles;
  tile.fetch.step = (int(tile.fetch.step) + tiles - 1) / tiles;
  for (int index = 0; index < tiles; ++index) {
    const int own = size + (index < larger);
    multiply_tile<Weights>(own, tile);
    tile.input += own * Weights::kInputBytes, tile.totals += own;
    tile.fetch.at += tile.groups * tile.fetch.step;
  }
}

// False if the span had better be unpacked first.
template <class Weights>
[[gnu::always_inline]] inline bool multiply_as_stored(int rows, const Tile& span) {
  if constexpr (requires { requires Weights::kPackedTiles == 0; }) {
    return false;
  } else {
    if constexpr (requires { Weights::kPackedTiles; })
      if (rows > Weights::kPackedTiles * Weights::kTileRows) return false;
    rows <= Weights::kTileRows ? multiply_tile<Weights>(rows, span) : multiply_span<Weights>(rows, span);
    return true;
  }
}

// Adds the products of `rows` of the task's `all_rows`, a span at a time.
template <class Weights>
[[gnu::always_inline]] inline void add_spans(int rows, int all_rows, Tile rest) {
  for (; rest.groups > 0; rest.groups -= kSpanGroups) {
    Tile span = rest;
    span.groups = at_most(rest.groups, kSpanGroups);
    [[maybe_unused]] typename Weights::Scales scales;
    if constexpr (requires { Weights::read_scales; }) {
      Weights::read_scales(span.panel.scales, span.groups, scales);
      span.panel.scales = reinterpret_cast<char*>(&scales);
    }
    if (!multiply_as_stored<Weights>(rows, span)) {
      if constexpr (requires { typename Weights::Unpacked; }) {
        constexpr int kBytes = Weights::Unpacked::kQuadBytes;
        alignas(kCacheLine) char unpacked[kSpanGroups * kStripes * kBytes];
        Weights::unpack(span, unpacked);
        span.panel.weights = unpacked, span.panel.stripe = kBytes, span.panel.step = kStripes * kBytes;
        multiply_span<typename Weights::Unpacked>(rows, span);
      }
    }
    rest.panel.weights += kSpanGroups * rest.panel.step, rest.panel.scales += rest.panel.scale_step;
    rest.input += all_rows * Weights::kInputBytes, rest.fetch.at += kSpanGroups * rest.fetch.step;
  }
}

// The totals lie side by side until the end, so that they stay in the first-level cache.
template <class Weights>
void multiply(int rows, const Multiplication& task) {
  constexpr int kMostRows = 192;
  const ptrdiff_t stride = task.out_stride;
  for (int first = 0; first < rows; first += kMostRows) {
    const int count = at_most(rows - first, kMostRows);
    float* const out = task.out + first * stride;
    Floats totals[kMostRows][2];
    for (int r = 0; r < count; ++r) FORERUN_UNROLL for (int half = 0; half < 2; ++half) {
        __builtin_prefetch(out + r * stride + half * kLanes, 1, 2);
        totals[r][half] = task.resume ? load<Floats>(out + r * stride + half * kLanes) : Floats{};
      }
    add_spans<Weights>(
        count, rows,
        {task.panel, task.groups, task.input + first * Weights::kInputBytes, totals, task.fetch});
    for (int r = 0; r < count; ++r)
      FORERUN_UNROLL for (int half = 0; half < 2; ++half)
          store(out + r * stride + half * kLanes, totals[r][half]);
  }
}

// The row is padded to whole groups.
template <auto pack_span>
void pack_input(const float* x, int inputs, char* packed, ptrdiff_t span_stride) {
  for (int k = 0; k < inputs; k += kSpan, packed += span_stride)
    pack_span(x + k, at_most(whole_groups(inputs - k) * kGroup, kSpan), packed);
}

}  // namespace
}  // namespace forerun
