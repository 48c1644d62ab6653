#pragma once

#include "tests/sim/driver/sim.h"

/* A CUdevice is an ordinal. */
bool device_exists(CUdevice device);
