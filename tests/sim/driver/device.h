#pragma once

#include "tests/sim/driver/sim.h"

/* A CUdevice is an ordinal. */
bool device_exists(CUdevice device);

/* Of the device with this index in the machine. */
CUuuid device_uuid(int index);
