// AVX2 with FMA and F16C.
#define FORERUN_LANES 8
#define FORERUN_VNNI 0
#include "isa/x86/products.h"

constinit const forerun::Kernels forerun::kAvx2 = table("avx2", unquantized<PackedBf16>());
