/* The GPUs of this process. As with the CUDA runtime, a context once made lasts until exit. */
#pragma once

#include "gpu/gpu.h"

enum {
    MAX_GPUS = 64
};

/* Both initialise the driver, and make no context. */
MUST_USE tpier_status gpu_uuid_of(int ordinal, struct uuid *uuid);
MUST_USE tpier_status gpu_ordinal_of(struct uuid uuid, int *ordinal);

MUST_USE tpier_status gpu_context(int ordinal, struct gpu **gpu);
