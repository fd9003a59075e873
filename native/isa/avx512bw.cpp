// AVX-512 without VNNI.
#define FORERUN_LANES 16
#define FORERUN_VNNI 0
#include "isa/x86/products.h"

constinit const forerun::Kernels forerun::kAvx512Bw = table("avx512bw", unquantized<PackedBf16>());
