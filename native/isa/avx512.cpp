// AVX-512 with VNNI.
#define FORERUN_LANES 16
#define FORERUN_VNNI 1
#include "isa/x86/products.h"

constinit const forerun::Kernels forerun::kAvx512 = table("avx512", unquantized<PackedBf16>());
