// A list of operations on named buffers, and one pass of some rows through it.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "cache.h"
#include "matrix.h"

namespace forerun {

// A cache, its new rows' tokens and parents, and how many of the last ones get logits.
using Rows = std::tuple<Cache*, std::vector<int>, std::vector<int>, int>;

class Program {
 public:
  Program(std::shared_ptr<Machine> machine, int context_length);
  Program(const Program&) = delete;

  // Each of these appends the operation of that name in models/graph.py. It checks its shapes once,
  // and leaves a step that trusts them. See the folder of operations.
  using Name = const std::string&;
  using Vector = std::vector<float>;
  using Matrices = std::vector<std::shared_ptr<Matrix>>;
  using Projection = std::tuple<std::shared_ptr<Matrix>, std::string, bool>;
  void embed(std::shared_ptr<Matrix> table, bool by_position, Name out);
  void norm(Name x, Vector gain, float epsilon, bool centered, Name out);
  void add_bias(Name x, Vector bias);
  void scale(Name x, float factor);
  void add(Name x, const std::optional<std::string>& times, Name to);
  void slice(Name x, int first, int width, Name out);
  void activate(Activation function, Name x, const std::optional<std::string>& times, Name out);
  void narrow();
  void linear(Name x, const std::vector<Projection>& projections);
  void experts(Name x, Name scores, int chosen, bool normalize, Vector scales, Activation function,
               Matrices gates, Matrices ups, Matrices downs, Name out);
  void angles(Vector frequencies, float gain, Name out);
  void rotate(Name x, Name angles, int head_size);
  void remember(int layer, Name keys, Name values, int head_size, std::optional<int> window);
  void attend(int layer, Name queries, float scale, Name out);
  void convolve(Name x, Vector weights);
  void delta_rule(Name queries, Name keys, Name values, Name steps, Name strengths, Vector rates,
                  int key_size, bool tiled, Name out);

  // Loads the weights that a pass of one row loads, with no arithmetic: the benchmark's floor.
  size_t read_weights() const;

  size_t cache_bytes(size_t slots, size_t rows) const { return Cache::bytes(*shape_, slots, rows); }
  Cache open() const { return Cache(machine_, shape_); }
  // Writes the wanted rows of the last buffer written to `logits`, in the order of the batch.
  void run(const std::vector<Rows>& batch, float* logits, size_t rows, size_t width);

 private:
  struct Buffer {
    int width;
    bool narrow;  // first written when only the wanted rows were left
    int copies;   // vectors for each row
    Scratch memory{};
    // One more cache line keeps the rows of a tile out of each other's cache sets.
    View view() const { return {memory.floats(), ptrdiff_t(round_up(width, kGroup)) + 16}; }
    std::vector<const float*> rows(int count) const;
  };
  struct Row {
    Cache* cache;
    int token;
    int index;  // among its cache's rows since the last keep
    int position() const { return cache->positions()[index]; }
  };

  Buffer& read(Name name);
  Buffer& write(Name name, int width, int copies = 1);
  // For an operation that adds a layer. Caches that are open keep the old shape.
  CacheShape& grow_shape();
  void check(const std::shared_ptr<Matrix>& matrix, int inputs) const;
  template <class Work>
  void for_each_row(Work work) {
    steps_.push_back([this, work] { machine_->pool.each(rows_.size(), [&](int row, int) { work(row); }); });
  }
  std::vector<Attention> tile_queries(const AttentionLayer& layer, const Buffer& queries, float scale,
                                      const Buffer& out) const;
  void arrange(const std::vector<Rows>& batch);
  void execute();

  const std::shared_ptr<Machine> machine_;
  const Kernels& kernels_;
  std::shared_ptr<CacheShape> shape_;
  std::map<int, AttentionLayer> layers_;
  std::vector<std::function<void()>> steps_;
  Matrices matrices_;
  std::map<std::string, Buffer> buffers_;
  const Buffer* last_written_ = nullptr;
  int vocabulary_ = 0;
  bool narrowed_ = false;

  // The pass under way. The wanted rows come first, so that narrowing only shortens the list.
  std::vector<Row> rows_;
  size_t wanted_ = 0;
  Scratch scratch_;
};

}  // namespace forerun
