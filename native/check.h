// Every shape and index that comes from Python passes through `require`.
#pragma once

#include <stdexcept>

namespace forerun {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Keeps every product of two sizes far from overflow.
inline int checked_size(long long size, const char* message) {
  require(size > 0 && size <= 1 << 24, message);
  return int(size);
}

}  // namespace forerun
