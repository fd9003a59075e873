#include "pages.h"

#include <cstring>

namespace forerun {

// Held behind the window, so that a fork may be this much shorter: a reply that comes back as text
// often differs in its last tokens.
constexpr int kSlack = kPageSlots;

size_t Pages::bytes(Shelf shelf, size_t slots, size_t rows) {
  return shelf.page_bytes * divide_up(std::min(slots, shelf.window + kSlack + rows + kPageSlots), kPageSlots);
}

void Pages::own(size_t first, size_t end) {
  for (size_t page = first / kPageSlots; page < divide_up(end, kPageSlots); ++page) {
    if (page == pages_.size()) {
      pages_.push_back(allocate(shelf_.page_bytes));
    } else if (pages_[page].use_count() > 1) {
      auto copy = allocate(shelf_.page_bytes);
      std::memcpy(copy.get(), pages_[page].get(), shelf_.page_bytes);
      pages_[page] = copy;
    }
    addresses_.resize(pages_.size());
    addresses_[page] = pages_[page].get();
  }
}

void Pages::slide(int position) {
  for (; dropped_ < first_seen(position - kSlack); ++dropped_)
    pages_[dropped_] = nullptr, addresses_[dropped_] = nullptr;
}

Pages Pages::prefix(int length) const {
  Pages other(shelf_);
  const int count = divide_up(length, kPageSlots);
  other.dropped_ = std::min(dropped_, count);
  other.pages_.assign(pages_.begin(), pages_.begin() + count);
  other.addresses_.assign(addresses_.begin(), addresses_.begin() + count);
  return other;
}

}  // namespace forerun
