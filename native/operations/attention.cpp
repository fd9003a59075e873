// The operations of an attention layer.
#include <algorithm>
#include <cmath>

#include "check.h"
#include "program.h"

namespace forerun {
namespace {

constexpr int kNoWindow = 1 << 30;

size_t score_floats(const Attention& tile) { return tile.count * round_up(tile.slots, kGroup); }

// Each thread takes whole tiles.
void attend_by_tile(Machine& machine, std::span<Attention> tiles, int slots, Scratch& scratch) {
  const size_t own = kMaxTileRows * round_up(tiles[0].head.size, kGroup),
               room = own + kMaxTileRows * round_up(slots, kGroup);
  scratch.reserve(machine.pool.threads() * room * sizeof(float));
  machine.pool.each(tiles.size(), [&](int task, int thread) {
    Attention& tile = tiles[task];
    float* work = scratch.floats() + thread * room;
    tile.scores = work + own;
    machine.kernels.score(tile, 0, tile.slots, work);
    for (int query = 0; query < tile.count; ++query) machine.kernels.soften(tile, query);
    machine.kernels.blend(tile, 0, tile.head.size, work);
  });
}

// With few tiles, the threads share each one's pages, then its queries, then its outputs. No sum
// is cut, so the bits are the same.
void attend_by_stage(Machine& machine, std::span<Attention> tiles, int slots, Scratch& scratch) {
  const Kernels& kernels = machine.kernels;
  const int size = tiles[0].head.size, count = tiles.size(), threads = machine.pool.threads();
  const size_t own = kMaxTileRows * round_up(size, kGroup);
  size_t used = threads * own;
  for (const Attention& tile : tiles) used += score_floats(tile);
  scratch.reserve(used * sizeof(float));
  for (Attention& tile : tiles) tile.scores = scratch.floats() + (used -= score_floats(tile));

  const int parts = divide_up(2 * threads, count), share = round_up(divide_up(slots, parts), kGroup);
  machine.pool.each(count * parts, [&](int task, int thread) {
    const Attention& tile = tiles[task / parts];
    const int first = task % parts * share;
    kernels.score(tile, first, std::min(first + share, tile.slots), scratch.floats() + thread * own);
  });
  machine.pool.each(count * kMaxTileRows, [&](int task, int) {
    if (Attention& tile = tiles[task / kMaxTileRows]; task % kMaxTileRows < tile.count)
      kernels.soften(tile, task % kMaxTileRows);
  });
  const int width = round_up(divide_up(size, parts), kernels.panel_width), panels = divide_up(size, width);
  machine.pool.each(count * panels, [&](int task, int thread) {
    const int first = task % panels * width;
    kernels.blend(tiles[task / panels], first, std::min(first + width, size),
                  scratch.floats() + thread * own);
  });
}

}  // namespace

void Program::angles(Vector frequencies, float gain, Name out) {
  Buffer* to = &write(out, 2 * checked_size(frequencies.size(), "there are no frequencies, or too many"));
  for_each_row([=, this](int row) {
    const float position = rows_[row].position();
    float* table = to->view()[row];
    for (size_t i = 0; i < frequencies.size(); ++i) {
      const double angle = position * frequencies[i];  // rounded to a float first, as in training
      table[i] = gain * std::cos(angle), table[frequencies.size() + i] = gain * std::sin(angle);
    }
  });
}

void Program::rotate(Name x, Name angles, int head_size) {
  Buffer *heads = &read(x), *table = &read(angles);
  require(table->width % 2 == 0 && table->width <= head_size && heads->width % head_size == 0,
          "the angles do not fit the heads");
  for_each_row([=, this](int row) {
    kernels_.rotate(heads->view()[row], heads->width, head_size, table->view()[row], table->width / 2);
  });
}

void Program::remember(int index, Name keys, Name values, int head_size, std::optional<int> window) {
  Buffer *k = &read(keys), *v = &read(values);
  require(!layers_.contains(index), "the layer is remembered twice");
  require(head_size > 0 && k->width % head_size == 0 && v->width == k->width,
          "keys or values do not fit the heads");
  const int reach = window ? checked_size(*window, "the window is out of range") : kNoWindow;
  CacheShape& shape = grow_shape();
  const int shelf = std::ranges::find(shape.shelves, reach, &Shelf::window) - shape.shelves.begin();
  if (shelf == int(shape.shelves.size())) shape.shelves.push_back({reach});
  const AttentionLayer layer{shelf, k->width / head_size, head_size, shape.shelves[shelf].page_bytes};
  shape.shelves[shelf].page_bytes += layer.heads * layer.head_bytes();
  shape.attention.push_back(layers_[index] = layer);

  steps_.push_back([=, this] {
    machine_->pool.each(layer.heads, [&](int head, int) {
      for (int i = 0; const Row& row : rows_) {
        kernels_.remember(row.cache->head(layer, head), row.cache->length() + row.index,
                          k->view()[i] + head * head_size, v->view()[i] + head * head_size);
        ++i;
      }
    });
  });
}

// A tile is some neighbouring queries of one cache and one head. Query q of a head is row q / sharing.
std::vector<Attention> Program::tile_queries(const AttentionLayer& layer, const Buffer& queries, float scale,
                                             const Buffer& out) const {
  const int sharing = queries.width / layer.head_size / layer.heads;
  std::vector<int> starts{0};
  for (int first = 0, end = 0; first < int(rows_.size()); first = end) {
    while (end < int(rows_.size()) && rows_[end].cache == rows_[first].cache) ++end;
    const long count = long(end - first) * sharing,
               tiles = divide_up(count, kernels_.formats[int(Format::f16)].tile_rows);
    for (int tile = 1; tile <= tiles; ++tile) starts.push_back(first * sharing + count * tile / tiles);
  }
  std::vector<Attention> tiles(layer.heads * (starts.size() - 1));
  for (int task = 0; Attention& tile : tiles) {
    const int head = task / (starts.size() - 1), *bounds = &starts[task++ % (starts.size() - 1)];
    const Cache& cache = *rows_[bounds[0] / sharing].cache;
    const int skipped = cache.pages(layer).first_seen(cache.length());
    tile.head = cache.head(layer, head), tile.head.pages += skipped;
    tile.start = skipped * kPageSlots, tile.kept = cache.length() - tile.start;
    tile.window = shape_->shelves[layer.shelf].window, tile.scale = scale;
    tile.parents = cache.parents().data(), tile.positions = cache.positions().data();
    tile.count = bounds[1] - bounds[0];
    for (int i = 0; i < tile.count; ++i) {
      const int query = bounds[0] + i, row = query / sharing,
                column = (head * sharing + query % sharing) * layer.head_size;
      tile.rows[i] = rows_[row].index;
      tile.slots = std::max(tile.slots, tile.kept + tile.rows[i] + 1);
      tile.queries[i] = queries.view()[row] + column;
      tile.outs[i] = out.view()[row] + column;
    }
  }
  return tiles;
}

void Program::attend(int index, Name queries, float scale, Name out) {
  Buffer* from = &read(queries);
  require(layers_.contains(index), "the layer has not been remembered");
  const AttentionLayer layer = layers_[index];
  require(from->width % (layer.heads * layer.head_size) == 0, "the queries do not fit the cache's heads");
  Buffer* to = &write(out, from->width);
  steps_.push_back([=, this] {
    std::vector<Attention> tiles = tile_queries(layer, *from, scale, *to);
    const int slots = std::ranges::max_element(tiles, {}, &Attention::slots)->slots;
    const bool starved = int(tiles.size()) < machine_->pool.threads() && slots > 2 * kPageSlots;
    (starved ? attend_by_stage : attend_by_tile)(*machine_, tiles, slots, scratch_);
  });
}

}  // namespace forerun
