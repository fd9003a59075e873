// What every instruction set provides. This header is compiled with each one's flags, so it holds
// no function: the linker could pick a copy that the CPU cannot run.
#pragma once

#include <cstddef>
#include <cstdint>

namespace forerun {

enum class Format { f32, f16, bf16, q8_0, q4_0, q4_1, q5_0, q5_1, q4_k, q5_k, q6_k, iq4_nl, iq4_xs };
constexpr int kFormats = 13;
constexpr int kCacheLine = 64;

// A matrix is cut into panels of outputs, and a panel into groups of 32 inputs. A group is eight
// quads of four inputs, and each quad lies in another stripe of memory: a core that reads eight
// streams at once keeps more requests in flight than one that reads a single stream. On a machine
// that is not `striped`, the quads lie side by side.
constexpr int kGroup = 32, kQuad = 4, kStripes = kGroup / kQuad;

// A quantized weight is its group's scale times its level, perhaps plus the group's bias. Each of
// those is an fp16. Nested, it is an fp16 that `kNest` groups share, times a byte of the group's own.
struct Scaling {
  bool nested, biased;
};
constexpr int kNest = 8;

// Folded bf16 weights have upper bytes from `least` on, but for their signs. The others are strays.
constexpr int kFoldedRange = 8;
struct Stray {
  uint16_t input, output;
  float weight;
};
struct Folding {
  int least, count;
  Stray* strays;
};

// Where one group of a panel lies. The next group is `step` bytes on.
struct Panel {
  char* weights;
  ptrdiff_t stripe;  // bytes from one quad of the group to the next
  ptrdiff_t step;
  char* scales;  // quantized formats only
  Scaling scaling;
  Folding folding = {};
};

// Up to `tile_rows` rows times `groups` groups of one panel.
struct Tile {
  Panel panel;
  int groups;
  const char* input;  // packed as [group][row]
  float* out;
  ptrdiff_t out_stride;
  bool resume;        // go on from the sums in `out`
  const char* fetch;  // what to prefetch, laid out like the weights
  ptrdiff_t fetch_step;
};

// Rows of a checkpoint's tensor.
struct Source {
  const char* data;
  Format format;
  size_t stride;
  int outputs, inputs;
};

struct FormatKernels {
  int stripes;  // the quads', and then those of their levels' upper bits
  int quad_bytes, scale_bytes;
  Scaling scaling;
  int input_bytes;  // of one row's group
  int tile_rows;
  void (*pack_weights)(const Source& source, Panel panel);
  void (*round_weights)(const Source& floats, Panel panel);        // only to Q8_0, Q5_0 and Q4_0
  int (*fold_weights)(const Source& bf16, Panel panel) = nullptr;  // lists the strays, and counts them
  void (*read_output)(Panel panel, int output, int inputs, float* out);
  void (*pack_input)(const float* x, int inputs, char* packed, ptrdiff_t group_stride);
  void (*multiply)(int rows, const Tile& tile);
};

// A page holds this many slots of every head. A head's share is its keys and then its values,
// in fp16, each as a matrix of panels; head sizes are padded to whole groups.
constexpr int kPageSlots = 128;

struct Head {
  char* const* pages;
  size_t offset;  // of this head in each page
  int size;
};

constexpr int kMaxTileRows = 12;

// Some queries that share one head. Slot `kept + i` holds row i of those run since the last keep.
struct Attention {
  Head head;
  int start;  // the position of slot 0, in whole pages
  int kept, slots;
  int window;  // the positions that a query sees, its own among them
  const int* parents;
  const int* positions;
  float scale;
  int count;
  int rows[kMaxTileRows];
  const float* queries[kMaxTileRows];
  float* outs[kMaxTileRows];
  float* scores;  // room for count * slots in whole groups
  float totals[kMaxTileRows];
};

enum class Activation { silu, gelu, sigmoid, tanh };

struct Kernels {
  const char* name;
  int panel_width;
  FormatKernels formats[kFormats];
  const FormatKernels* folded;  // for bf16, if unfolding is quicker than memory. It takes the same input.
  void (*norm)(const float* x, const float* gain, int size, float epsilon, bool centered, float* out);
  // These rows are padded to whole groups. `times` may be null.
  void (*activate)(Activation function, const float* x, const float* times, int size, float* out);
  void (*rotate)(float* x, int size, int head_size, const float* angles, int pairs);
  float (*log_total)(const float* logits, int size, float largest);

  void (*remember)(Head head, int slot, const float* key, const float* value);
  void (*move_slot)(Head head, int from, int to);
  // Attention's three stages, for some slots, one query and some elements of the head. A range
  // starts at a whole panel. `work` holds count * head size in whole groups.
  void (*score)(const Attention& tile, int first, int end, float* work);
  void (*soften)(Attention& tile, int query);
  void (*blend)(const Attention& tile, int first, int end, float* work);

  // What a panel of a delta rule's state holds for a key and for a query.
  void (*recall)(const float* state, int size, const float* key, const float* query, float* by_key,
                 float* by_query);
  // next = state * decay + the outer product of key and change
  void (*learn)(const float* state, int size, float decay, const float* key, const float* change,
                float* next);
};

extern const Kernels kPortable, kAvx2, kAvx512Bw, kAvx512, kAvx512Bf16, kNeon, kNeonDot, kNeonBf16;

}  // namespace forerun
