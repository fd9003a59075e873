#include "matrix.h"

#include <algorithm>
#include <atomic>

#include "blocks.h"
#include "check.h"
#include "folding.h"

namespace forerun {
namespace {

constexpr int kBlockGroups = 64;
constexpr int kSetsSpan = 4096;  // bytes, after which the first-level cache's sets repeat
// For each stripe. Eight times this is in flight, and must fit the first-level cache. Many rows
// take longer over each byte, and need that cache for their input.
constexpr int kFetchAhead = 1024, kFetchAheadOfMany = 512;

// Rows dealt evenly into the fewest tiles.
struct Tiling {
  int rows, tiles;
  int first(int tile) const { return int(long(rows) * tile / tiles); }
  int size(int tile) const { return first(tile + 1) - first(tile); }
  int holding(int row) const { return int((long(row + 1) * tiles - 1) / rows); }
};

}  // namespace

Matrix::Matrix(std::shared_ptr<Machine> owner, const Source& source, Format format)
    : machine(std::move(owner)),
      format(format),
      outputs(source.outputs),
      inputs(source.inputs),
      least_(machine->kernels.folded && format == Format::bf16 && format == source.format
                 ? folding_range(source)
                 : std::nullopt),
      kernels_(least_ ? *machine->kernels.folded : machine->kernels.formats[int(format)]),
      panels_(divide_up(outputs, machine->kernels.panel_width)),
      groups_(divide_up(inputs, kGroup)),
      blocks_(divide_up(groups_, kBlockGroups)) {
  require(format == source.format || (kernels_.round_weights && block_size(source.format).weights == 1),
          "weights are either kept as they are or rounded from floats");
  const auto lock = machine->use();
  const size_t count = size_t(panels_) * groups_;
  // The stripes start evenly spread over the sets of the first-level cache.
  stripe_ = round_up(count * kernels_.quad_bytes, kSetsSpan) + kSetsSpan / kStripes;
  memory_ = machine->arena.take(kernels_.stripes * stripe_ + count * kernels_.scale_bytes);
  if (least_) {
    fold(source);
    return;
  }
  const auto pack = format == source.format ? kernels_.pack_weights : kernels_.round_weights;
  machine->pool.each(panels_, [&](int index, int) {
    for (int block = 0; block < blocks_; ++block) pack(part(source, block, index), panel(block, index));
  });
}

void Matrix::fold(const Source& source) {
  const size_t most = size_t(machine->kernels.panel_width) * (kBlockGroups + kNest) * kGroup;
  const auto room = std::make_unique_for_overwrite<Stray[]>(machine->pool.threads() * most);
  strays_.resize(size_t(blocks_) * panels_);
  std::atomic<bool> failed = false;
  machine->pool.each(panels_, [&](int index, int thread) {
    for (int block = 0; block < blocks_; ++block) {
      Panel to = panel(block, index);
      Stray* strays = to.folding.strays = &room[thread * most];
      const int count = kernels_.fold_weights(part(source, block, index), to);
      try {
        strays_[size_t(block) * panels_ + index].assign(strays, strays + count);
      } catch (const std::bad_alloc&) {
        failed = true;
      }
    }
  });
  if (failed) throw std::bad_alloc();
}

Source Matrix::part(const Source& source, int block, int index) const {
  const BlockSize size = block_size(source.format);
  const int skipped = index * machine->kernels.panel_width, first = first_group(block) * kGroup;
  return {source.data + skipped * source.stride + size_t(first) / size.weights * size.bytes, source.format,
          source.stride, outputs - skipped, std::min(inputs - first, block_groups(block) * kGroup)};
}

Panel Matrix::panel(int block, int index) const {
  Folding folding{};
  if (least_) {
    const auto& strays = strays_[size_t(block) * panels_ + index];
    folding = {*least_, int(strays.size()), const_cast<Stray*>(strays.data())};
  }
  const size_t before = size_t(first_group(block)) * panels_ + size_t(index) * block_groups(block);
  return {memory_.get() + before * kernels_.quad_bytes,
          ptrdiff_t(stripe_),
          kernels_.quad_bytes,
          memory_.get() + kernels_.stripes * stripe_ + before * kernels_.scale_bytes,
          kernels_.scaling,
          folding};
}

void Matrix::read_output(int output, float* out) const {
  const int width = machine->kernels.panel_width;
  for (int block = 0; block < blocks_; ++block) {
    const int first = first_group(block) * kGroup;
    kernels_.read_output(panel(block, output / width), output % width,
                         std::min(inputs - first, block_groups(block) * kGroup), out + first);
  }
}

size_t Matrix::read() const {
  constexpr size_t kShare = 16384;
  const size_t count = size_t(panels_) * groups_, bytes = count * kernels_.quad_bytes;
  const auto touch = [](const char* line) {
    __builtin_prefetch(line + kFetchAhead);
    (void)*static_cast<const volatile char*>(line);
  };
  const char* scales = memory_.get() + kernels_.stripes * stripe_;
  machine->pool.each(divide_up(bytes, kShare), [&](int task, int) {
    size_t scale = task * kShare / kernels_.quad_bytes * kernels_.scale_bytes;
    for (size_t at = task * kShare; at < std::min(bytes, (task + 1) * kShare); at += kCacheLine) {
      for (int stripe = 0; stripe < kernels_.stripes; ++stripe) touch(memory_.get() + stripe * stripe_ + at);
      for (; scale * kernels_.quad_bytes < at * kernels_.scale_bytes; scale += kCacheLine)
        touch(scales + scale);
    }
  });
  return kernels_.stripes * bytes + count * kernels_.scale_bytes;
}

void Matrix::multiply(std::span<const float* const> x, std::span<const int> starts,
                      std::span<const Product> products, Scratch& packed) {
  const Matrix& shape = *products[0].matrix;
  const FormatKernels& kernels = shape.kernels_;
  Pool& pool = shape.machine->pool;
  const auto tiling_of = [&](int batch) {
    const int rows = starts[batch + 1] - starts[batch];
    return Tiling{rows, int(divide_up(rows, kernels.tile_rows))};
  };
  const size_t row_bytes = size_t(shape.groups_) * kernels.input_bytes;
  packed.reserve(x.size() * row_bytes);
  pool.each(x.size(), [&](int row, int) {
    const int batch = std::ranges::upper_bound(starts, row) - starts.begin() - 1;
    const Tiling tiling = tiling_of(batch);
    const int tile = tiling.holding(row - starts[batch]), first = starts[batch] + tiling.first(tile);
    kernels.pack_input(x[row], shape.inputs,
                       packed.bytes() + first * row_bytes + (row - first) * kernels.input_bytes,
                       tiling.size(tile) * kernels.input_bytes);
  });

  int panels = 0;
  for (const Product& product : products) panels += product.matrix->panels_;
  for (int block = 0; block < shape.blocks_; ++block) {
    const int groups = shape.block_groups(block), skipped = shape.first_group(block);
    pool.each(panels, [&](int index, int) {
      const Product* product = products.data();
      while (index >= product->matrix->panels_) index -= product++->matrix->panels_;
      const Panel panel = product->matrix->panel(block, index);
      const Tiling tiling = tiling_of(product->batch);
      const char* input = packed.bytes() + starts[product->batch] * row_bytes;
      // Several tiles read the panel from the cache, and each fetches its share of the next one.
      const ptrdiff_t ahead = tiling.tiles > 1  ? groups * panel.step
                              : tiling.rows > 4 ? kFetchAheadOfMany
                                                : kFetchAhead;
      const ptrdiff_t fetch_step = divide_up(panel.step, tiling.tiles);
      for (int tile = 0, first = 0; tile < tiling.tiles; ++tile) {
        const int size = tiling.size(tile);
        product->matrix->kernels_.multiply(
            size,
            {panel, groups, input + first * row_bytes + size_t(skipped) * size * kernels.input_bytes,
             product->out[first] + index * shape.machine->kernels.panel_width, product->out.stride,
             product->add || block > 0, panel.weights + ahead + tile * groups * fetch_step, fetch_step});
        first += size;
      }
    });
  }
}

}  // namespace forerun
