/* Spreads a tile's image over the banks of shared memory. */
#pragma once

#include "copy/device/kernels.h"

/* The `skew` under which a warp that gathers elements of `width` bytes meets fewest conflicts. */
uint32_t banks_choose_skew(const struct kernel_args *args, int width);
