/* The product's kernels, or a mutant of them, compiled for the CPU. */
#include "copy/convert.h" /* with its system headers, before the shim's macros */

#include "tests/sim/driver/shim.hpp"

#include KERNEL_SOURCE
#undef kernel_args

#define DESCRIBE(name) { #name, [](const kernel_args *args) { name(*args); } },
#define DESCRIBE_OF_WIDTH(kind, width) DESCRIBE(copy_##kind##_##width)

const kernel kernels[] = { DESCRIBE(copy_convert) KERNELS_BY_WIDTH(DESCRIBE_OF_WIDTH) };
const size_t kernel_count = sizeof kernels / sizeof kernels[0];
