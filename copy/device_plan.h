/* Chooses the kernel for a copy within a GPU. */
#pragma once

#include "copy/layout.h"

#include <stdbool.h>

enum {
    KERNEL_WIDTHS = 5
}; /* elements of 1, 2, 4, 8 and 16 bytes */

/* A plan has at least two dimensions. The last two are its rows and its columns. */
enum kernel_kind {
    KERNEL_FLAT,      /* one contiguous row */
    KERNEL_ROWS,      /* each row is contiguous on both sides */
    KERNEL_TRANSPOSE, /* rows are contiguous in dst, and columns in src */
    KERNEL_GENERAL,
    KERNEL_CONVERT,
    KERNEL_KINDS,
};

struct device_plan {
    struct copy_layout layout; /* extents count elements of the width below */
    enum kernel_kind kind;
    int width_log2; /* of an element of dst */
    int64_t bytes;  /* written */
};

void device_plan_init(struct device_plan *plan, const struct copy_layout *layout);
