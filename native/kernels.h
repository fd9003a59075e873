// What every instruction set provides. This header is compiled with each one's flags, so it holds
// no function: the linker could pick a copy that the CPU cannot run.
#pragma once

#include <cstddef>
#include <cstdint>

#include "formats.h"

namespace forerun {

constexpr int kCacheLine = 64;

// A matrix is cut into panels of outputs, and a panel into groups of 32 inputs. A group is eight
// quads of four inputs, and each quad lies in another stripe of memory: a core that reads eight
// streams at once keeps more requests in flight than one that reads a single stream. On a machine
// that is not `striped`, the quads lie side by side.
constexpr int kGroup = 32, kQuad = 4, kStripes = kGroup / kQuad;

// Eight groups are a span. It is what a kernel takes at once, and what one 16-bit scale covers.
constexpr int kSpanGroups = 8, kSpan = kSpanGroups * kGroup;

// Where one group of a panel lies. The next group is `step` bytes on.
struct Panel {
  char* weights;
  ptrdiff_t stripe;  // bytes from one quad of the group to the next
  ptrdiff_t step;
  char* scales;
  ptrdiff_t scale_step;            // bytes from one span's scales to the next
  const uint32_t* grid = nullptr;  // the matrix's, if its format has one: see kernels/grids.h
};

// What to prefetch beside each quad, in the terms of `Panel`.
struct Fetch {
  const char* at;
  ptrdiff_t stripe, step;
};

// Some rows times `groups` groups of one panel.
struct Multiplication {
  Panel panel;
  int groups;
  const char* input;  // packed as [span][row]
  float* out;
  ptrdiff_t out_stride;
  bool resume;  // go on from the sums in `out`
  Fetch fetch;
};

// Rows of a checkpoint's tensor.
struct StoredMatrix {
  const char* data;
  Format format;
  size_t stride;
  int outputs, inputs;
};

struct FormatKernels {
  int stripes;  // the quads', and then those of their levels' upper bits
  int quad_bytes;
  int group_scale_bytes, span_scale_bytes;  // a span's scales take the latter, and the former for each group
  int input_bytes;                          // of one row's span
  void (*pack_weights)(const StoredMatrix& stored, Panel panel);
  void (*round_weights)(const StoredMatrix& floats, Panel panel);  // null for most formats
  void (*read_output)(Panel panel, int output, int inputs, float* out);
  void (*pack_input)(const float* x, int inputs, char* packed, ptrdiff_t span_stride);
  void (*multiply)(int rows, const Multiplication& task);
  size_t grid_entries = 0;
};

// A page of the KV cache holds this many slots of every head. A head's share is its keys and its
// values, each as a matrix of 16-bit integers, and then their scales. Head sizes are padded to whole groups.
constexpr int kPageSlots = 128;

struct Head {
  char* const* pages;
  size_t offset;  // of this head in each page
  int size;
};

constexpr int kMaxQueries = 24;

// Some queries that share one head. Slot `kept + i` holds row i of those run since the last keep.
struct Attention {
  Head head;
  int kept, slots;
  bool block;  // every query sees the later slots too, which count as kept. Else it sees only its ancestors
  int window;  // the positions that a query sees up to its own, and with it
  const int* parents;
  const int* positions;
  float scale;
  int reach;  // of the biases by distance, in both directions
  int count;
  int rows[kMaxQueries];
  // Null, or a query's bias for a key at its own position. The last ones repeat for a page beyond the reach.
  const float* biases[kMaxQueries];
  float sinks[kMaxQueries];  // the score of one more key, whose value is zero; minus infinity for none
  const float* queries[kMaxQueries];
  float* outs[kMaxQueries];
  int first_page, end_page;  // of the positions that any of them sees
  const Attention* next;     // the tile that its thread will probably take next, or itself
};

// Attention over some pages of positions, before the softmax's division. `sums` has a padded head for
// each query, and it and `totals` are relative to the exponential of `peaks`.
struct Partial {
  float peaks[kMaxQueries], totals[kMaxQueries];
  float* sums;
};

enum class Activation { silu, gelu, gelu_erf, relu, sigmoid, tanh };

struct Kernels {
  const char* name;
  int panel_width;
  FormatKernels formats[kFormats];
  FormatKernels packed_bf16;  // 12-bit packing, or no kernels where the set cannot unpack them quickly
  void (*norm)(const float* x, const float* gain, int size, float epsilon, bool centered, float* out);
  // These rows are padded to whole groups. `times` may be null.
  void (*activate)(Activation function, const float* x, const float* times, int size, float* out);
  void (*apply_rope)(float* x, int size, int head_size, const float* table, int pairs);
  float (*total_of_exponentials)(const float* logits, int size, float largest);

  void (*write_slot)(Head head, int slot, const float* key, const float* value);
  void (*move_slot)(Head head, int from, int to);
  // In a form that is the same for every instruction set: see `AttentionLayer::exported_bytes`.
  void (*export_slot)(Head head, int slot, char* exported);
  void (*import_slot)(Head head, int slot, const char* exported);
  // `work` has `attention_bytes`, and keeps the rounded queries from `round_queries` on.
  size_t (*attention_bytes)(const Attention& tile);
  void (*round_queries)(const Attention& tile, char* work);
  void (*attend_page)(const Attention& tile, int page, char* work, Partial& partial);
  // The pages must come in their order. The last one writes the tile's outputs.
  void (*merge_page)(const Attention& tile, int page, const Partial& partial, Partial& all);

  // What a panel of a delta rule's state holds for a key and for a query.
  void (*recall)(const float* state, int size, const float* key, const float* query, float* by_key,
                 float* by_query);
  // next = state * decay + the outer product of key and change
  void (*learn)(const float* state, int size, float decay, const float* key, const float* change,
                float* next);
};

extern const Kernels kPortable, kAvx2, kAvxVnni, kAvx512Bw, kAvx512, kNeon, kNeonDot;

}  // namespace forerun
