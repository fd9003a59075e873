#include "matrix.h"

#include <algorithm>

#include "blocks.h"
#include "check.h"

namespace forerun {
namespace {

constexpr int kBlockGroups = 64, kTaskGroups = 256;
constexpr int kSetsSpan = 4096;  // bytes, after which the first-level cache's sets repeat

// How far ahead of a panel's weights its tiles prefetch. What is in flight must fit the first-level
// cache. More than a few rows may take several tiles, which share the fetching of the next span.
ptrdiff_t fetch_ahead(const Machine& machine, ptrdiff_t step, size_t rows) {
  // With vectors of 256 bits, Zen 3 reads a seventh faster when a single tile looks only this far.
  if (machine.striped && machine.kernels.panel_width == 16 && rows <= 6) return 384;
  return std::max<ptrdiff_t>(rows > 4 ? kSpanGroups * step : 0, machine.striped ? 1024 : 8192);
}

}  // namespace

Matrix::Matrix(std::shared_ptr<Machine> owner, const StoredMatrix& stored, Format format,
               std::vector<uint32_t> grid)
    : machine(std::move(owner)),
      format(format),
      outputs(stored.outputs),
      inputs(stored.inputs),
      kernels_(format == Format::BF16 && machine->packed ? machine->kernels.packed_bf16
                                                         : machine->kernels.formats[int(format)]),
      grid_(std::move(grid)),
      panels_(divide_up(outputs, machine->kernels.panel_width)),
      groups_(divide_up(inputs, kGroup)),
      blocks_(divide_up(groups_, kBlockGroups)),
      block_groups_(round_up(divide_up(groups_, blocks_), kSpanGroups)) {
  const bool floats = block_size(stored.format).weights == 1 || stored.format == Format::FP8;
  require(format == stored.format || (kernels_.round_weights && floats),
          "weights are either kept as they are or rounded from floats");
  require(grid_.size() == kernels_.grid_entries, "the grid does not fit the format");
  const auto lock = machine->use();
  const size_t count = size_t(panels_) * groups_;
  // The stripes start evenly spread over the sets of the first-level cache.
  const size_t apart = round_up(count * kernels_.quad_bytes, kSetsSpan) + kSetsSpan / kStripes;
  stripe_ = machine->striped ? apart : kernels_.quad_bytes;
  step_ = machine->striped ? kernels_.quad_bytes : kernels_.stripes * kernels_.quad_bytes;
  memory_ = machine->arena.take(kernels_.stripes * apart + panels_ * scale_bytes(groups_));
  scales_ = memory_.get() + kernels_.stripes * apart;
  const auto pack = format == stored.format ? kernels_.pack_weights : kernels_.round_weights;
  machine->pool.each(panels_, [&](int index, int) {
    for (int block = 0; block < blocks_; ++block) pack(part(stored, block, index), panel(block, index));
  });
}

StoredMatrix Matrix::part(const StoredMatrix& stored, int block, int index) const {
  const BlockSize size = block_size(stored.format);
  const int skipped = index * machine->kernels.panel_width, first = first_group(block) * kGroup;
  return {stored.data + skipped * stored.stride + size_t(first) / size.weights * size.bytes, stored.format,
          stored.stride, outputs - skipped, std::min(inputs - first, block_groups(block) * kGroup)};
}

Panel Matrix::panel(int block, int index) const {
  const size_t before = size_t(first_group(block)) * panels_ + size_t(index) * block_groups(block);
  char* scales =
      scales_ + scale_bytes(first_group(block)) * panels_ + index * scale_bytes(block_groups(block));
  return {memory_.get() + before * step_,      stripe_,     step_, scales,
          ptrdiff_t(scale_bytes(kSpanGroups)), grid_.data()};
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
  const ptrdiff_t ahead = fetch_ahead(*machine, step_, 1);
  const size_t count = size_t(panels_) * groups_, bytes = count * step_, share = 16 * ahead;
  const size_t scales = scale_bytes(groups_), panel_bytes = groups_ * step_;
  const auto touch = [&](const char* line) {
    __builtin_prefetch(line + ahead);
    (void)*static_cast<const volatile char*>(line);
  };
  machine->pool.each(divide_up(bytes, share), [&](int task, int) {
    size_t scale = task * share * scales / panel_bytes;
    for (size_t at = task * share; at < std::min(bytes, (task + 1) * share); at += kCacheLine) {
      for (int stream = 0; stream < streams; ++stream) touch(memory_.get() + stream * stripe_ + at);
      for (; scale * panel_bytes < at * scales; scale += kCacheLine) touch(scales_ + scale);
    }
  });
  return streams * bytes + panels_ * scales;
}

// Each batch is packed as [span][row]. Gives the bytes of a row.
size_t Matrix::pack_inputs(std::span<const float* const> x, std::span<const int> starts,
                           Scratch& packed) const {
  const size_t span_bytes = kernels_.input_bytes, row_bytes = divide_up(groups_, kSpanGroups) * span_bytes;
  packed.reserve(x.size() * row_bytes);
  machine->pool.each(x.size(), [&](int row, int) {
    const auto end = std::ranges::upper_bound(starts, row);
    const int first = end[-1];
    kernels_.pack_input(x[row], inputs, packed.bytes() + first * row_bytes + (row - first) * span_bytes,
                        (*end - first) * span_bytes);
  });
  return row_bytes;
}

// Taking a task waits for all loads under way, so short panels go several at a time.
int Matrix::panels_in_task(int panels, size_t rows) const {
  return std::clamp(panels / (8 * machine->pool.threads()), 1,
                    std::max(1, kTaskGroups / block_groups_ / int(divide_up(rows, 8))));
}

void Matrix::multiply(std::span<const float* const> x, std::span<const int> starts,
                      std::span<const Product> products, Scratch& packed) {
  const Matrix& shape = *products[0].matrix;
  const FormatKernels& kernels = shape.kernels_;
  Pool& pool = shape.machine->pool;
  const size_t span_bytes = kernels.input_bytes, row_bytes = shape.pack_inputs(x, starts, packed);
  int panels = 0;
  for (const Product& product : products) panels += product.matrix->panels_;
  const int share = shape.panels_in_task(panels, x.size());
  const ptrdiff_t ahead = fetch_ahead(*shape.machine, shape.step_, x.size());
  for (int block = 0; block < shape.blocks_; ++block) {
    const int groups = shape.block_groups(block), spans_before = shape.first_group(block) / kSpanGroups;
    pool.each(divide_up(panels, share), [&](int task, int) {
      const Product* product = products.data();
      for (int index = task * share, left = std::min(share, panels - index); left > 0; --left, ++index) {
        while (index >= product->matrix->panels_) index -= product++->matrix->panels_;
        const Panel panel = product->matrix->panel(block, index);
        const int first = starts[product->batch], rows = starts[product->batch + 1] - first;
        kernels.multiply(rows, {panel,
                                groups,
                                packed.bytes() + first * row_bytes + spans_before * rows * span_bytes,
                                product->out[0] + index * shape.machine->kernels.panel_width,
                                product->out.stride,
                                product->add || block > 0,
                                {panel.weights + ahead, panel.stripe, panel.step}});
      }
    });
  }
}

void Matrix::multiply_rows(View x, size_t rows, View out) const {
  // A block of more rows' floats would outgrow the second-level cache.
  constexpr size_t kMostRows = 72;
  const auto lock = machine->use();
  const float* chunk[kMostRows];
  for (size_t first = 0, chunks = divide_up(rows, kMostRows); chunks > 0; --chunks) {
    const int count = (rows - first) / chunks, starts[] = {0, count};
    for (int row = 0; row < count; ++row) chunk[row] = x[first + row];
    const Product product{this, {out[first], out.stride}, false, 0};
    multiply({chunk, size_t(count)}, starts, {&product, 1}, machine->scratch);
    first += count;
  }
}

void Matrix::multiply_ranges(std::span<const float* const> x, std::span<const Range> ranges, View out,
                             Scratch& packed) const {
  const int width = machine->kernels.panel_width, rows = x.size(), starts[] = {0, rows};
  std::vector<int> chosen;
  for (const Range& range : ranges)
    for (int index = range.first / width; index * width < range.end; ++index)
      if (chosen.empty() || chosen.back() < index) chosen.push_back(index);
  pack_inputs(x, starts, packed);
  const int count = chosen.size(), share = panels_in_task(count, rows);
  const ptrdiff_t ahead = fetch_ahead(*machine, step_, rows);
  for (int block = 0; block < blocks_; ++block) {
    const char* input =
        packed.bytes() + size_t(first_group(block) / kSpanGroups) * rows * kernels_.input_bytes;
    machine->pool.each(divide_up(count, share), [&](int task, int) {
      for (int i = task * share; i < std::min(count, (task + 1) * share); ++i) {
        const Panel own = panel(block, chosen[i]);
        // Before a gap, prefetch the panel that comes after it.
        const bool gap = i + 1 < count && chosen[i + 1] > chosen[i] + 1;
        const char* next = gap ? panel(block, chosen[i + 1]).weights : own.weights + ahead;
        kernels_.multiply(rows, {own,
                                 block_groups(block),
                                 input,
                                 out[0] + chosen[i] * width,
                                 out.stride,
                                 block > 0,
                                 {next, own.stripe, own.step}});
      }
    });
  }
}

}  // namespace forerun
