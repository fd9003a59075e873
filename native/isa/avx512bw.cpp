#include "isa/avx512.h"

#include "kernels/table.h"

constinit const forerun::Kernels forerun::kAvx512Bw = table<Bf16>("avx512bw");
