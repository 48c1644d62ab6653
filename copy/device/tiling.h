/* Finds the tile for the kernels of kernels/tiled.cuh. */
#pragma once

#include "copy/device/plan.h"

/* Completes a plan that has its addresses and conversion, or leaves it if no tile would pay. */
bool device_plan_tiles(struct device_plan *plan, const struct shape *shape);
