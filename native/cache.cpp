#include "cache.h"

#include <cstring>

#include "check.h"

namespace forerun {

// Makes the slots from the kept tokens' end up to `slots` safe to write.
void Cache::own_pages(size_t slots) {
  for (size_t page = length_ / kPageSlots; page < divide_up(slots, kPageSlots); ++page) {
    if (page == pages_.size()) {
      pages_.push_back(allocate(shape.page_bytes()));
    } else if (pages_[page].use_count() > 1) {
      auto copy = allocate(shape.page_bytes());
      std::memcpy(copy.get(), pages_[page].get(), shape.page_bytes());
      pages_[page] = copy;
    }
    addresses_.resize(pages_.size());
    addresses_[page] = pages_[page].get();
  }
}

void Cache::extend(const std::vector<int>& parents) {
  for (int parent : parents) {
    require(parent >= -1 && parent < int(parents_.size()), "a row's parent must be an earlier row, or -1");
    const int position = parent < 0 ? length_ : positions_[parent] + 1;
    require(position < shape.context_length, "a row lies beyond the context");
    parents_.push_back(parent);
    positions_.push_back(position);
  }
  own_pages(length_ + parents_.size());
}

void Cache::shorten(size_t rows) {
  parents_.resize(rows);
  positions_.resize(rows);
}

void Cache::keep(const std::vector<int>& path) {
  const auto lock = machine->use();
  int last = -1;
  for (int row : path) {
    require(row >= 0 && row < int(parents_.size()) && parents_[row] == last,
            "the rows to keep must form a path");
    last = row;
  }
  if (last >= int(path.size())) {
    own_pages(length_ + path.size());
    machine->pool.each(shape.layers * shape.heads, [&](int task, int) {
      for (int i = 0; i < int(path.size()); ++i)
        if (path[i] != i) machine->kernels.move_slot(head(0, task), length_ + path[i], length_ + i);
    });
  }
  length_ += path.size();
  shorten(0);
}

Cache Cache::fork(int length) const {
  const auto lock = machine->use();
  require(length >= 0 && length <= length_, "a fork cannot be longer than the kept tokens");
  Cache other(machine, shape);
  const size_t pages = divide_up(length, kPageSlots);
  other.length_ = length;
  other.pages_.assign(pages_.begin(), pages_.begin() + pages);
  other.addresses_.assign(addresses_.begin(), addresses_.begin() + pages);
  return other;
}

void Cache::close() {
  const auto lock = machine->use();
  length_ = 0;
  shorten(0);
  pages_.clear();
  addresses_.clear();
}

}  // namespace forerun
