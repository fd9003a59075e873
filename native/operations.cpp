// Each operation checks its shapes once, when it is appended, and leaves a step that trusts them.
#include <algorithm>
#include <cmath>

#include "check.h"
#include "program.h"

namespace forerun {

template <class Work>
void Program::for_each_row(Work work) {
  steps_.push_back([this, work] { machine_->pool.each(rows_.size(), [&](int row, int) { work(row); }); });
}

void Program::embed(std::shared_ptr<Matrix> table, Name out) {
  require(table && table->machine == machine_, "the table belongs to another machine");
  require(table->kernels.read_output, "an embedding table cannot be quantized");
  require(vocabulary_ == 0, "a program has one embedding table");
  Buffer* to = &write(out, table->inputs);
  vocabulary_ = table->outputs;
  for_each_row([=, this](int row) { table->read_output(rows_[row].token, to->view()[row]); });
}

void Program::rms_norm(Name x, std::vector<float> gain, float epsilon, Name out) {
  Buffer* from = &read(x);
  require(gain.size() == size_t(from->width), "the gain has the wrong size");
  Buffer* to = &write(out, from->width);
  gain.resize(round_up(gain.size(), kGroup));
  for_each_row([=, this](int row) {
    kernels_.rms_norm(from->view()[row], gain.data(), from->width, epsilon, to->view()[row]);
  });
}

void Program::linear(Name x, const std::vector<Projection>& projections) {
  Buffer* from = &read(x);
  // Matrices of one format share a step, and the packing of its input.
  std::map<Format, std::vector<std::tuple<const Matrix*, Buffer*, bool>>> by_format;
  std::vector<Buffer*> used{from};
  for (const auto& [matrix, out, add] : projections) {
    require(matrix && matrix->machine == machine_, "the matrix belongs to another machine");
    require(matrix->inputs == from->width, "the matrix does not fit its input");
    if (add) read(out);
    Buffer* to = &write(out, matrix->outputs);
    require(std::count(used.begin(), used.end(), to) == 0, "a linear step uses a buffer twice");
    used.push_back(to);
    matrices_.push_back(matrix);
    by_format[matrix->format].emplace_back(matrix.get(), to, add);
  }
  for (const auto& entry : by_format)
    steps_.push_back([this, from, parts = entry.second, products = std::vector<Matrix::Product>()]() mutable {
      products.clear();
      for (const auto& [matrix, to, add] : parts) products.push_back({matrix, to->view(), add});
      Matrix::multiply(from->view(), rows_.size(), products, scratch_);
    });
}

void Program::add_bias(Name x, std::vector<float> bias) {
  Buffer* to = &read(x);
  require(bias.size() == size_t(to->width), "the bias has the wrong size");
  for_each_row([=](int row) {
    std::transform(bias.begin(), bias.end(), to->view()[row], to->view()[row], std::plus());
  });
}

void Program::angles(std::vector<float> frequencies, Name out) {
  Buffer* to = &write(out, 2 * checked_size(frequencies.size(), "there are no frequencies, or too many"));
  for_each_row([=, this](int row) {
    const float position = rows_[row].cache->positions()[rows_[row].index];
    float* table = to->view()[row];
    for (size_t i = 0; i < frequencies.size(); ++i) {
      const double angle = position * frequencies[i];  // rounded to a float first, as in training
      table[i] = std::cos(angle), table[frequencies.size() + i] = std::sin(angle);
    }
  });
}

void Program::rotate(Name x, Name angles) {
  Buffer *heads = &read(x), *table = &read(angles);
  require(table->width % 2 == 0 && heads->width % table->width == 0, "the angles do not fit the heads");
  for_each_row([=, this](int row) {
    kernels_.rotate(heads->view()[row], heads->width, table->view()[row], table->width);
  });
}

void Program::remember(int layer, Name keys, Name values) {
  Buffer *k = &read(keys), *v = &read(values);
  require(layer >= 0 && layer < shape_.layers, "the layer is out of range");
  require(k->width == shape_.heads * shape_.head_size && v->width == k->width,
          "keys or values do not fit the cache");
  require(!narrowed_, "every row must be remembered");
  steps_.push_back([=, this] {
    machine_->pool.each(shape_.heads, [&](int head, int) {
      const int first = head * shape_.head_size;
      for (int i = 0; const Row& row : rows_) {
        kernels_.remember(row.cache->head(layer, head), row.cache->length() + row.index, k->view()[i] + first,
                          v->view()[i] + first);
        ++i;
      }
    });
  });
}

void Program::narrow() {
  narrowed_ = true;
  steps_.push_back([this] { rows_.resize(wanted_); });
}

void Program::attend(int layer, Name queries, float scale, Name out) {
  Buffer* from = &read(queries);
  require(layer >= 0 && layer < shape_.layers, "the layer is out of range");
  require(from->width % (shape_.heads * shape_.head_size) == 0, "the queries do not fit the cache's heads");
  Buffer* to = &write(out, from->width);
  const int size = shape_.head_size, sharing = from->width / size / shape_.heads;
  steps_.push_back([=, this] {
    // Query q of a head is row q / sharing. A tile is some neighbouring queries of one cache.
    std::vector<int> starts{0};
    size_t slots = 0;
    for (int first = 0, end = 0; first < int(rows_.size()); first = end) {
      const Cache* cache = rows_[first].cache;
      while (end < int(rows_.size()) && rows_[end].cache == cache) ++end;
      const long count = long(end - first) * sharing,
                 tiles = divide_up(count, kernels_.formats[int(Format::f16)].tile_rows);
      for (int tile = 1; tile <= tiles; ++tile) starts.push_back(first * sharing + count * tile / tiles);
      slots = std::max(slots, cache->length() + cache->parents().size());
    }
    const int tiles = starts.size() - 1;
    const size_t room = kMaxTileRows * (2 * round_up(size, kGroup) + round_up(slots, kGroup));
    scratch_.reserve(machine_->pool.threads() * room * sizeof(float));
    machine_->pool.each(shape_.heads * tiles, [&](int task, int thread) {
      const int head = task / tiles, first = starts[task % tiles], count = starts[task % tiles + 1] - first;
      const Cache& cache = *rows_[first / sharing].cache;
      Attention tile{cache.head(layer, head),
                     cache.length(),
                     cache.parents().data(),
                     cache.positions().data(),
                     scale,
                     count,
                     {},
                     {},
                     {}};
      for (int i = 0; i < count; ++i) {
        const int row = (first + i) / sharing, column = (head * sharing + (first + i) % sharing) * size;
        tile.rows[i] = rows_[row].index;
        tile.queries[i] = from->view()[row] + column;
        tile.outs[i] = to->view()[row] + column;
      }
      kernels_.attend(tile, scratch_.floats() + thread * room);
    });
  });
}

void Program::silu_gate(Name gate, Name up, Name out) {
  Buffer *a = &read(gate), *b = &read(up);
  require(a->width == b->width, "the gate does not fit its input");
  Buffer* to = &write(out, a->width);
  for_each_row(
      [=, this](int row) { kernels_.silu_gate(a->view()[row], b->view()[row], a->width, to->view()[row]); });
}

}  // namespace forerun
