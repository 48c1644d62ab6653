/* A copy within one GPU, in the form from which its kernel is chosen. */
#pragma once

#include "copy/device/kernels.h"

struct shape {
    struct copy_layout
        layout; /* simplified; where it moves bytes, in the widest aligned elements */
    int dst_width;
    int src_width;
    int64_t elements;
};

/* At most KERNEL_MOST_ELEMENTS. Any terms are on the device, as a `struct conversion` has them. */
void shape_init(struct shape *shape, const struct copy_layout *layout);

static inline bool shape_converts(const struct shape *shape)
{
    return shape->layout.dst_type != SCALAR_BYTE;
}

/* Counts from 0 at the destination's densest dimension, and gives extents of 1 past the last. */
struct copy_dim shape_dim(const struct shape *shape, int depth);

/* Whether it is one stretch of bytes on both sides, which the driver can copy. */
bool shape_is_flat(const struct shape *shape);

/* Whether every element lies at a multiple of its width. */
bool shape_is_aligned(const struct shape *shape);

/* The bytes from the lowest element of the source to its highest. */
struct address_range shape_source(const struct shape *shape);

struct divisor divisor_of(int64_t value);
struct axis axis_of(struct copy_dim dim);
