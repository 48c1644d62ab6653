/* Queues a device-to-device layout on a stream, with the kernel that its plan names. */
#pragma once

#include "copy/device_plan.h"
#include "gpu/gpu.h"

/* All zeros is a set that is not loaded. */
struct kernel_set {
    struct gpu_module *module;
    struct gpu_kernel *kernels[KERNEL_KINDS][KERNEL_WIDTHS];
};

MUST_USE tpier_status kernel_set_load(struct kernel_set *set, struct gpu *gpu);
void kernel_set_unload(struct kernel_set *set, struct gpu *gpu);

MUST_USE tpier_status kernel_set_queue(const struct kernel_set *set, struct gpu_stream *stream,
                                       const struct device_plan *plan);
