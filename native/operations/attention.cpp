// The operations of an attention layer.
#include <algorithm>
#include <climits>

#include "check.h"
#include "numerics.h"
#include "operation.h"

namespace forerun {
namespace {

constexpr int kNoWindow = 1 << 30;

int pages_of(const Attention& tile) { return tile.end_page - tile.first_page; }
size_t sums_bytes(const Attention& tile) {
  return tile.count * round_up(tile.head.size, kGroup) * sizeof(float);
}

// What a thread needs for any of the tiles: the sums of two `Partial`s, and the kernels' work.
struct Room {
  size_t sums = 0, bytes = 0;

  Room(const Kernels& kernels, std::span<const Attention> tiles) {
    for (const Attention& tile : tiles)
      sums = std::max(sums, sums_bytes(tile)), bytes = std::max(bytes, kernels.attention_bytes(tile));
    bytes = round_up(2 * sums + bytes, 2 * kCacheLine);
  }
  Partial partial(const Scratch& scratch, int thread, int which) const {
    return {{}, {}, reinterpret_cast<float*>(scratch.bytes() + thread * bytes + which * sums)};
  }
  char* work(const Scratch& scratch, int thread) const { return scratch.bytes() + thread * bytes + 2 * sums; }
};

// Each thread takes whole tiles.
void attend_by_tile(Machine& machine, std::span<const Attention> tiles, Scratch& scratch) {
  const Kernels& kernels = machine.kernels;
  const Room room(kernels, tiles);
  scratch.reserve(machine.pool.threads() * room.bytes);
  machine.pool.each(tiles.size(), [&](int task, int thread) {
    const Attention& tile = tiles[task];
    Partial one = room.partial(scratch, thread, 0), all = room.partial(scratch, thread, 1);
    kernels.round_queries(tile, room.work(scratch, thread));
    for (int page = tile.first_page; page < tile.end_page; ++page) {
      kernels.attend_page(tile, page, room.work(scratch, thread), one);
      kernels.merge_page(tile, page, one, all);
    }
  });
}

// The threads share all tiles' pages. They are merged in the same order, so the bits are the same.
void attend_by_page(Machine& machine, std::span<const Attention> tiles, Scratch& scratch) {
  const Kernels& kernels = machine.kernels;
  const Room room(kernels, tiles);
  std::vector<int> starts{0};
  for (const Attention& tile : tiles) starts.push_back(starts.back() + pages_of(tile));
  const size_t threads = machine.pool.threads(), header = round_up(sizeof(Partial), kCacheLine),
               each = header + room.sums;
  scratch.reserve(threads * room.bytes + starts.back() * each);
  const auto place = [&](int task) { return scratch.bytes() + threads * room.bytes + task * each; };

  std::vector<int> rounded(threads, -1);  // the tile whose queries a thread has
  machine.pool.each(starts.back(), [&](int task, int thread) {
    const int index = std::ranges::upper_bound(starts, task) - starts.begin() - 1;
    const Attention& tile = tiles[index];
    if (rounded[thread] != index)
      kernels.round_queries(tile, room.work(scratch, thread)), rounded[thread] = index;
    Partial* one = new (place(task)) Partial{{}, {}, reinterpret_cast<float*>(place(task) + header)};
    kernels.attend_page(tile, tile.first_page + task - starts[index], room.work(scratch, thread), *one);
  });
  machine.pool.each(tiles.size(), [&](int index, int thread) {
    const Attention& tile = tiles[index];
    Partial all = room.partial(scratch, thread, 0);
    for (int i = 0; i < pages_of(tile); ++i)
      kernels.merge_page(tile, tile.first_page + i, *reinterpret_cast<Partial*>(place(starts[index] + i)),
                         all);
  });
}

// A tile is some neighbouring queries of one KV cache and one head. Query q of a head is row q / sharing.
std::vector<Attention> tile_queries(const Program* program, const AttentionLayer& layer,
                                    const Buffer& queries, float scale, const Buffer& out) {
  const int sharing = queries.width / layer.head_size / layer.heads;
  std::vector<int> starts{0};
  for (int first = 0, end = 0; first < int(program->rows.size()); first = end) {
    while (end < int(program->rows.size()) && program->rows[end].cache == program->rows[first].cache) ++end;
    const long count = long(end - first) * sharing, tiles = divide_up(count, kMaxQueries);
    for (int tile = 1; tile <= tiles; ++tile) starts.push_back(first * sharing + count * tile / tiles);
  }
  std::vector<Attention> tiles(layer.heads * (starts.size() - 1));
  for (int task = 0; Attention& tile : tiles) {
    const int head = task / (starts.size() - 1), *bounds = &starts[task++ % (starts.size() - 1)];
    const KVCache& cache = *program->rows[bounds[0] / sharing].cache;
    tile.head = cache.head(layer, head), tile.kept = cache.length();
    tile.window = program->shape->shelves[layer.shelf].window, tile.scale = scale;
    tile.parents = cache.parents().data(), tile.positions = cache.positions().data();
    tile.count = bounds[1] - bounds[0], tile.first_page = INT_MAX;
    for (int i = 0; i < tile.count; ++i) {
      const int query = bounds[0] + i, row = query / sharing,
                column = (head * sharing + query % sharing) * layer.head_size;
      tile.rows[i] = program->rows[row].index;
      tile.slots = std::max(tile.slots, tile.kept + tile.rows[i] + 1);
      tile.first_page =
          std::min(tile.first_page, cache.pages(layer).first_seen(program->rows[row].position()));
      tile.end_page = std::max(tile.end_page, program->rows[row].position() / kPageSlots + 1);
      tile.queries[i] = queries.view()[row] + column;
      tile.outs[i] = out.view()[row] + column;
    }
  }
  return tiles;
}

}  // namespace

FORERUN_OPERATION(RopeTable, Vector frequencies, float gain, Name out) {
  Buffer* to =
      &program->write(out, 2 * checked_size(frequencies.size(), "there are no frequencies, or too many"));
  program->for_each_row([=](int row) {
    const float position = program->rows[row].position();
    float* table = to->view()[row];
    for (size_t i = 0; i < frequencies.size(); ++i) {
      // The angle is rounded to a float first, as in training.
      const auto [cosine, sine] = numerics::turn(position * frequencies[i]);
      table[i] = gain * cosine, table[frequencies.size() + i] = gain * sine;
    }
  });
}

FORERUN_OPERATION(ApplyRope, Name x, Name rope_table, int head_size) {
  Buffer *heads = &program->read(x), *table = &program->read(rope_table);
  require(table->width % 2 == 0 && table->width <= head_size && heads->width % head_size == 0,
          "the RoPE table does not fit the heads");
  program->for_each_row([=](int row) {
    program->kernels.apply_rope(heads->view()[row], heads->width, head_size, table->view()[row],
                                table->width / 2);
  });
}

FORERUN_OPERATION(WriteKV, int index, Name keys, Name values, int head_size, std::optional<int> window) {
  Buffer *k = &program->read(keys), *v = &program->read(values);
  require(!program->layers.contains(index), "the layer writes the KV cache twice");
  require(head_size > 0 && k->width % head_size == 0 && v->width == k->width,
          "keys or values do not fit the heads");
  const int reach = window ? checked_size(*window, "the window is out of range") : kNoWindow;
  CacheShape& shape = program->grow_shape();
  const int shelf = std::ranges::find(shape.shelves, reach, &Shelf::window) - shape.shelves.begin();
  if (shelf == int(shape.shelves.size())) shape.shelves.push_back({reach});
  const AttentionLayer layer{shelf, k->width / head_size, head_size, shape.shelves[shelf].page_bytes};
  shape.shelves[shelf].page_bytes += layer.heads * layer.head_bytes();
  shape.attention.push_back(program->layers[index] = layer);

  program->steps.push_back([=] {
    program->machine->pool.each(layer.heads, [&](int head, int) {
      for (int i = 0; const Row& row : program->rows) {
        program->kernels.write_slot(row.cache->head(layer, head), row.cache->length() + row.index,
                                    k->view()[i] + head * head_size, v->view()[i] + head * head_size);
        ++i;
      }
    });
  });
}

FORERUN_OPERATION(Attend, int index, Name queries, float scale, Name out) {
  Buffer* from = &program->read(queries);
  require(program->layers.contains(index), "the layer has not written the KV cache");
  const AttentionLayer layer = program->layers[index];
  require(from->width % (layer.heads * layer.head_size) == 0, "the queries do not fit the KV cache's heads");
  Buffer* to = &program->write(out, from->width);
  program->steps.push_back([=] {
    std::vector<Attention> tiles = tile_queries(program, layer, *from, scale, *to);
    // A few long tiles would leave threads idle, unless they divide evenly among them.
    const int threads = program->machine->pool.threads(), count = tiles.size();
    const bool few = count < 4 * threads && (count % threads || count > layer.heads);
    const bool long_ones =
        std::ranges::any_of(tiles, [](const Attention& tile) { return pages_of(tile) > 2; });
    (few && long_ones ? attend_by_page : attend_by_tile)(*program->machine, tiles, program->scratch);
  });
}

}  // namespace forerun
