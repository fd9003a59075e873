// The KV cache of one sequence: its kept tokens, then the rows run since the last keep.
#pragma once

#include <memory>
#include <vector>

#include "machine.h"
#include "pages.h"
#include "states.h"

namespace forerun {

class KVCache {
 public:
  KVCache(std::shared_ptr<Machine> machine, std::shared_ptr<const CacheShape> shape);

  // The most that so many slots take, of which `rows` are not yet kept.
  static size_t bytes(const CacheShape& shape, size_t slots, size_t rows);

  int length() const { return length_; }
  void keep(const std::vector<int>& path);
  // `length`, or 0 where a window has slid past it or a recurrent layer has gone beyond it.
  int reach(int length) const;
  KVCache fork(int length) const;
  void close();

  // For a pass, which holds the machine. `extend` may throw; `shorten` takes its rows back.
  void extend(const std::vector<int>& parents);
  void shorten(size_t rows);
  const std::vector<int>& parents() const { return parents_; }
  const std::vector<int>& positions() const { return positions_; }
  const Pages& pages(const AttentionLayer& layer) const { return shelves_[layer.shelf]; }
  const States& states() const { return states_; }
  Head head(const AttentionLayer& layer, int index) const {
    return {pages(layer).addresses(), layer.offset + index * layer.head_bytes(), layer.head_size};
  }

  const std::shared_ptr<Machine> machine;
  const std::shared_ptr<const CacheShape> shape;

 private:
  int reachable(int length) const;

  int length_ = 0;
  std::vector<int> parents_, positions_;
  std::vector<Pages> shelves_;
  States states_;
};

}  // namespace forerun
