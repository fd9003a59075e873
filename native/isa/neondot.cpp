#include "isa/neon.h"

#include "kernels/table.h"

constinit const forerun::Kernels forerun::kNeonDot = table("neondot");
