// What every instruction set provides. This header is compiled with each one's flags, so it holds
// no function: the linker could pick a copy that the CPU cannot run.
#pragma once

#include <cstddef>
#include <cstdint>

namespace forerun {

enum class Format { f32, f16, bf16, q8, q4 };
constexpr int kFormats = 5;

// A matrix is cut into panels of outputs, and a panel into groups of 32 inputs. A group is eight
// quads of four inputs, and each quad lies in another stripe of memory: a core that reads eight
// streams at once keeps more requests in flight than one that reads a single stream.
constexpr int kGroup = 32, kQuad = 4, kStripes = kGroup / kQuad;

// Where one group of a panel lies. The next group is `step` bytes on.
struct Panel {
  char* weights;
  ptrdiff_t stripe;  // bytes from one quad of the group to the next
  ptrdiff_t step;
  char* scales;  // quantized formats only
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

// Rows of a checkpoint's tensor, in f32, f16 or bf16.
struct Source {
  const char* data;
  Format format;
  size_t stride;
  int outputs, inputs;
};

struct FormatKernels {
  int quad_bytes, scale_bytes;
  int input_bytes;  // of one row's group
  int tile_rows;
  void (*pack_weights)(const Source& source, Panel panel);
  void (*read_output)(Panel panel, int output, int inputs, float* out);  // null if quantized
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
  int kept;
  const int* parents;
  const int* positions;
  float scale;
  int count;
  int rows[kMaxTileRows];
  const float* queries[kMaxTileRows];
  float* outs[kMaxTileRows];
};

// Whole rows handed to these are padded with zeros to whole groups.
struct Kernels {
  const char* name;
  int panel_width;
  FormatKernels formats[kFormats];
  void (*rms_norm)(const float* x, const float* gain, int size, float epsilon, float* out);
  void (*silu_gate)(const float* gate, const float* up, int size, float* out);
  void (*rotate)(float* x, int size, const float* angles, int head_size);
  void (*remember)(Head head, int slot, const float* key, const float* value);
  void (*move_slot)(Head head, int from, int to);
  // `scratch` holds count * (2 * padded head size + padded slots) floats.
  void (*attend)(const Attention& attention, float* scratch);
  float (*log_total)(const float* logits, int size, float largest);  // needs no padding
};

extern const Kernels kPortable, kAvx2, kAvx512, kAvx512Bf16;

}  // namespace forerun
