// Tree attention, as two f16 matrix products with a softmax between them.
//
// A query's result must not depend on which slots its ancestors lie in. A score is a sum over the
// head's own elements. The values are one running sum in slot order, where ancestors come in the
// order of their positions and every other slot adds an exact 0. The softmax's total alone is
// summed in lanes, and there a slot takes the lane of its position. A slot behind the window is one
// more exact 0, so it does not matter how many of them are still there.
#pragma once

#include "kernels/product.h"
#include "kernels/rowwise.h"

namespace forerun {
namespace {

static_assert(kFloatTileRows <= kMaxTileRows);

inline int padded_size(Head head) { return whole_groups(head.size) * kGroup; }

// [slot / panel][element][slot % panel]
inline uint16_t* key_at(Head head, int slot) {
  const int within = slot % kPageSlots;
  return reinterpret_cast<uint16_t*>(head.pages[slot / kPageSlots] + head.offset) +
         within / kPanel * kPanel * padded_size(head) + within % kPanel;
}

// [element / panel][slot][element % panel]
inline uint16_t* value_at(Head head, int slot, int element) {
  return reinterpret_cast<uint16_t*>(head.pages[slot / kPageSlots] + head.offset) +
         (padded_size(head) + element / kPanel * kPanel) * kPageSlots + slot % kPageSlots * kPanel +
         element % kPanel;
}

void remember(Head head, int slot, const float* key, const float* value) {
  constexpr float kLargestHalf = 65504;
  uint16_t* keys = key_at(head, slot);
  for (int first = 0; first < head.size; first += kLanes) {
    const int count = at_most(head.size - first, kLanes);
    Floats k{}, v{};
    for (int i = 0; i < count; ++i) k[i] = key[first + i], v[i] = value[first + i];
    // 0 times NaN would reach rows that are no descendants. So the key, which they mask, carries it.
    const Floats damage = (k - k) + (v - v);  // 0, or NaN where either is not finite
    const Halves halves = to_halves(clamp(k, -kLargestHalf, kLargestHalf) + damage);
    store(value_at(head, slot, first),
          to_halves(damage == 0 ? clamp(v, -kLargestHalf, kLargestHalf) : Floats{}));
    for (int i = 0; i < count; ++i) keys[(first + i) * kPanel] = halves[i];
  }
}

void move_slot(Head head, int from, int to) {
  const uint16_t* source = key_at(head, from);
  uint16_t* destination = key_at(head, to);
  for (int i = 0; i < head.size; ++i) destination[i * kPanel] = source[i * kPanel];
  for (int i = 0; i < head.size; i += kLanes)
    store(value_at(head, to, i), load<Halves>(value_at(head, from, i)));
}

// A matrix in the layout of a tile's input: [column / group][row][column % group].
struct Packed {
  float* data;
  int rows;
  float* at(int row, int column) const {
    return data + (column / kGroup * rows + row) * kGroup + column % kGroup;
  }
};

inline void multiply_cached(uint16_t* weights, const uint16_t* next, int groups, const float* input, int rows,
                            float* out, bool resume) {
  constexpr int kStep = kStripes * F16::kQuadBytes;
  multiply<F16>(rows, {{reinterpret_cast<char*>(weights), F16::kQuadBytes, kStep, nullptr, {}},
                       groups,
                       reinterpret_cast<const char*>(input),
                       out,
                       kGroup,
                       resume,
                       reinterpret_cast<const char*>(next),
                       kStep});
}

void score(const Attention& task, int first, int end, float* work) {
  const Head head = task.head;
  const int size = padded_size(head), count = task.count;
  const Packed queries{work, count}, scores{task.scores, count};
  for (int q = 0; q < count; ++q)
    for (int element = 0; element < size; element += kGroup) {
      float* group = queries.at(q, element);
      for (int i = 0; i < kGroup; ++i)
        group[i] = element + i < head.size ? task.queries[q][element + i] * task.scale : 0;
    }
  for (int slot = first; slot < end; slot += kPanel) {
    const uint16_t* next = slot + kPanel < end ? key_at(head, slot + kPanel) : value_at(head, 0, 0);
    multiply_cached(key_at(head, slot), next, size / kGroup, queries.data, count, scores.at(0, slot), false);
  }
}

// Turns one query's scores into weights that are not yet normalized, and notes their total.
void soften(Attention& task, int query) {
  const Packed scores{task.scores, task.count};
  const int padded = whole_groups(task.slots) * kGroup;
  const int oldest = task.positions[task.rows[query]] - task.window + 1;
  for (int slot = 0; slot < at_most(oldest - task.start, task.kept); ++slot)
    *scores.at(query, slot) = -kInfinity;
  for (int row = padded - task.kept - 1, ancestor = task.rows[query]; row >= 0; --row) {
    if (row == ancestor && task.positions[row] >= oldest)
      ancestor = task.parents[row];
    else
      *scores.at(query, task.kept + row) = -kInfinity;
  }
  Floats peaks = splat(-kInfinity), sums{};
  for (int slot = 0; slot < padded; slot += kLanes)
    peaks = at_least(peaks, load<Floats>(scores.at(query, slot)));
  const float peak = largest(peaks);
  const int in_place = task.kept / kLanes * kLanes;
  for (int slot = 0; slot < padded; slot += kLanes) {
    const Floats weights = exponential(load<Floats>(scores.at(query, slot)) - peak);
    store(scores.at(query, slot), weights);
    if (slot < in_place) sums += weights;
  }
  float lanes[kLanes];
  store(lanes, sums);
  for (int slot = in_place; slot < task.slots; ++slot)
    lanes[unsigned(slot < task.kept ? slot : task.positions[slot - task.kept]) % kLanes] +=
        *scores.at(query, slot);
  task.totals[query] = total(load<Floats>(lanes));
}

void blend(const Attention& task, int first, int end, float* work) {
  const Head head = task.head;
  const int count = task.count, slots = task.slots;
  const Packed outs{work, count}, scores{task.scores, count};
  for (int slot = 0; slot < slots; slot += kPageSlots)
    for (int element = first; element < end; element += kPanel) {
      const uint16_t* next = element + kPanel < end ? value_at(head, slot, element + kPanel)
                             : slot + kPageSlots < slots
                                 ? value_at(head, slot + kPageSlots, first)
                                 : value_at(head, 0, padded_size(head));  // the next head
      multiply_cached(value_at(head, slot, element), next, whole_groups(at_most(slots - slot, kPageSlots)),
                      scores.at(0, slot), count, outs.at(0, element), slot > 0);
    }
  for (int q = 0; q < count; ++q)
    for (int element = first; element < end; element += kPanel) {
      const float* sums = outs.at(q, element);
      for (int i = 0; i < at_most(end - element, kPanel); ++i)
        task.outs[q][element + i] = sums[i] / task.totals[q];
    }
}

}  // namespace
}  // namespace forerun
