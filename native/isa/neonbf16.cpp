#include "isa/neon.h"

namespace forerun {
namespace {

inline Floats dot_pairs(Floats sum, Words a, Words b) {
  asm volatile("bfdot %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(a), "w"(b));
  return sum;
}

}  // namespace
}  // namespace forerun

#include "kernels/bf16_dot.h"
#include "kernels/table.h"

constinit const forerun::Kernels forerun::kNeonBf16 = table<Bf16Dot>("neonbf16");
