// AVX2 with AVX-VNNI, as Intel's desktops and laptops have it.
#define FORERUN_LANES 8
#define FORERUN_VNNI 1
#include "isa/x86/products.h"

constinit const forerun::Kernels forerun::kAvxVnni = table("avxvnni", unquantized<PackedBf16>());
