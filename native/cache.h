// One sequence's keys and values: its kept tokens, then the rows run since the last keep.
#pragma once

#include <memory>
#include <vector>

#include "machine.h"

namespace forerun {

struct CacheShape {
  int layers, heads, head_size, context_length;
  size_t head_bytes() const { return 2 * sizeof(uint16_t) * kPageSlots * round_up(head_size, kGroup); }
  size_t page_bytes() const { return head_bytes() * layers * heads; }
  bool operator==(const CacheShape&) const = default;
};

// It grows a page at a time. Forks share their pages until one of them writes.
class Cache {
 public:
  Cache(std::shared_ptr<Machine> machine, CacheShape shape) : machine(std::move(machine)), shape(shape) {}

  int length() const { return length_; }
  void keep(const std::vector<int>& path);
  Cache fork(int length) const;
  void close();

  // For a pass, which holds the machine. `extend` may throw; `shorten` takes its rows back.
  void extend(const std::vector<int>& parents);
  void shorten(size_t rows);
  const std::vector<int>& parents() const { return parents_; }
  const std::vector<int>& positions() const { return positions_; }
  Head head(int layer, int index) const {
    return {addresses_.data(), (size_t(layer) * shape.heads + index) * shape.head_bytes(), shape.head_size};
  }

  const std::shared_ptr<Machine> machine;
  const CacheShape shape;

 private:
  void own_pages(size_t slots);

  int length_ = 0;
  std::vector<int> parents_, positions_;
  std::vector<std::shared_ptr<char>> pages_;
  std::vector<char*> addresses_;
};

}  // namespace forerun
