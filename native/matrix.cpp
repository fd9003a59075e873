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
constexpr int kFetchAheadOfStream = 8192;

// Rows dealt evenly into the fewest tiles.
struct Tiling {
  int rows, tiles;
  int first(int tile) const { return int(long(rows) * tile / tiles); }
  int size(int tile) const { return first(tile + 1) - first(tile); }
  int holding(int row) const { return int((long(row + 1) * tiles - 1) / rows); }
};

// What a panel's first tile prefetches, and how far on each further tile and each further group does.
struct Fetching {
  ptrdiff_t ahead, share, step;
};

Fetching fetching(bool striped, Tiling tiling, int groups, ptrdiff_t step) {
  if (!striped) return {kFetchAheadOfStream, 0, step};
  if (tiling.tiles == 1) return {tiling.rows > 4 ? kFetchAheadOfMany : kFetchAhead, 0, step};
  // Several tiles read the panel from the cache, and each fetches its share of the next one.
  const ptrdiff_t part = divide_up(step, tiling.tiles);
  return {groups * step, groups * part, part};
}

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
  const size_t apart = round_up(count * kernels_.quad_bytes, kSetsSpan) + kSetsSpan / kStripes;
  stripe_ = machine->striped ? apart : kernels_.quad_bytes;
  step_ = machine->striped ? kernels_.quad_bytes : kernels_.stripes * kernels_.quad_bytes;
  memory_ = machine->arena.take(kernels_.stripes * apart + count * kernels_.scale_bytes);
  scales_ = memory_.get() + kernels_.stripes * apart;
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
  char *weights = memory_.get() + before * step_, *scales = scales_ + before * kernels_.scale_bytes;
  return {weights, stripe_, step_, scales, kernels_.scaling, folding};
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
  const int streams = machine->striped ? kernels_.stripes : 1;
  const ptrdiff_t ahead = fetching(machine->striped, {1, 1}, groups_, step_).ahead;
  const size_t count = size_t(panels_) * groups_, bytes = count * step_, share = 16 * ahead;
  const auto touch = [&](const char* line) {
    __builtin_prefetch(line + ahead);
    (void)*static_cast<const volatile char*>(line);
  };
  machine->pool.each(divide_up(bytes, share), [&](int task, int) {
    size_t scale = task * share / step_ * kernels_.scale_bytes;
    for (size_t at = task * share; at < std::min(bytes, (task + 1) * share); at += kCacheLine) {
      for (int stream = 0; stream < streams; ++stream) touch(memory_.get() + stream * stripe_ + at);
      for (; scale * step_ < at * kernels_.scale_bytes; scale += kCacheLine) touch(scales_ + scale);
    }
  });
  return streams * bytes + count * kernels_.scale_bytes;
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
      const Fetching fetch = fetching(shape.machine->striped, tiling, groups, panel.step);
      for (int tile = 0, first = 0; tile < tiling.tiles; ++tile) {
        const int size = tiling.size(tile);
        product->matrix->kernels_.multiply(
            size, {panel, groups, input + first * row_bytes + size_t(skipped) * size * kernels.input_bytes,
                   product->out[first] + index * shape.machine->kernels.panel_width, product->out.stride,
                   product->add || block > 0, panel.weights + fetch.ahead + tile * fetch.share, fetch.step});
        first += size;
      }
    });
  }
}

}  // namespace forerun
