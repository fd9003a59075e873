// With VNNI. The one bf16 instruction is written in assembly, so both tables share their other kernels.
#include "isa/avx512.h"

namespace forerun {
namespace {

inline Floats dot_pairs(Floats sum, Words a, Words b) {
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

}  // namespace
}  // namespace forerun

#include "isa/avx512_folded.h"
#include "kernels/table.h"

constinit const forerun::Kernels forerun::kAvx512 = table<Bf16>("avx512");
constinit const forerun::Kernels forerun::kAvx512Bf16 = table<Bf16Dot>("avx512bf16", &kFolded);
