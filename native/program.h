// A list of operations on named buffers, and one pass of some rows through it.
#pragma once

#include <functional>
#include <map>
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
  Program(std::shared_ptr<Machine> machine, int layers, int heads, int head_size, int context_length);
  Program(const Program&) = delete;

  // Each of these appends the operation of that name in models/graph.py. See operations.cpp.
  using Name = const std::string&;
  using Projection = std::tuple<std::shared_ptr<Matrix>, std::string, bool>;
  void embed(std::shared_ptr<Matrix> table, Name out);
  void rms_norm(Name x, std::vector<float> gain, float epsilon, Name out);
  void linear(Name x, const std::vector<Projection>& projections);
  void add_bias(Name x, std::vector<float> bias);
  void angles(std::vector<float> frequencies, Name out);
  void rotate(Name x, Name angles);
  void remember(int layer, Name keys, Name values);
  void narrow();
  void attend(int layer, Name queries, float scale, Name out);
  void silu_gate(Name gate, Name up, Name out);

  // Loads the weights that a pass loads, with no arithmetic: the benchmark's floor.
  void read_weights() const;

  Cache open() const { return Cache(machine_, shape_); }
  // Writes the wanted rows of the last buffer written to `logits`, in the order of the batch.
  void run(const std::vector<Rows>& batch, float* logits, size_t rows, size_t width);

 private:
  struct Buffer {
    int width;
    bool narrow;  // first written when only the wanted rows were left
    Scratch memory{};
    // One more cache line keeps the rows of a tile out of each other's cache sets.
    View view() const { return {memory.floats(), ptrdiff_t(round_up(width, kGroup)) + 16}; }
  };
  struct Row {
    Cache* cache;
    int token;
    int index;  // among its cache's rows since the last keep
  };

  Buffer& read(Name name);
  Buffer& write(Name name, int width);
  template <class Work>
  void for_each_row(Work work);
  void arrange(const std::vector<Rows>& batch);
  void execute();

  const std::shared_ptr<Machine> machine_;
  const Kernels& kernels_;
  const CacheShape shape_;
  std::vector<std::function<void()>> steps_;
  std::vector<std::shared_ptr<Matrix>> matrices_;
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
