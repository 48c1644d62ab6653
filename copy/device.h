/* Runs copies that touch one GPU. An engine is for one thread at a time. */
#pragma once

#include "copy/layout.h"
#include "gpu/gpu.h"

enum copy_route {
    COPY_WITHIN_DEVICE,
    COPY_TO_DEVICE,
    COPY_FROM_DEVICE,
};

/* At most one side is on the host. */
static inline enum copy_route copy_route_between(bool dst_on_host, bool src_on_host)
{
    if (dst_on_host)
        return COPY_FROM_DEVICE;
    return src_on_host ? COPY_TO_DEVICE : COPY_WITHIN_DEVICE;
}

struct device_engine;

MUST_USE tpier_status device_engine_new(struct gpu *gpu, struct device_engine **engine);
void device_engine_free(struct device_engine *engine);

/* These return once the GPU has finished, or has failed. */
MUST_USE tpier_status device_engine_copy(struct device_engine *engine,
                                         const struct copy_layout *layout, enum copy_route route);
MUST_USE tpier_status device_engine_zero(struct device_engine *engine, uint64_t address,
                                         uint64_t size);
