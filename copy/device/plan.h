/* Chooses the kernel for a copy within a GPU, and works out its arguments. */
#pragma once

#include "copy/device/shape.h"

/* A launch takes about as long as this many accesses, be they of vectors or of bytes. */
enum {
    BATCH_MOST_ELEMENTS = 256 << 10
};

struct device_plan {
    enum kernel_id kernel;
    uint32_t blocks;
    int axes_used;
    struct kernel_args args;
};

void device_plan_init(struct device_plan *plan, const struct shape *shape);

/* Whether the batch kernel can run it, and would be quicker than a launch of its own. */
bool suits_a_batch(const struct shape *shape);

/* The entry for all of a copy that suits_a_batch(). */
void batch_entry_init(struct batch_entry *entry, const struct shape *shape);

/* Adds an axis outside a nest's others. One nest is finished before the next is begun. */
static inline void device_plan_nest(struct device_plan *plan, struct nest *nest,
                                    struct copy_dim dim)
{
    if (dim.extent == 1)
        return;
    if (!nest->rank++)
        nest->first = plan->axes_used;
    plan->args.axes[plan->axes_used++] = axis_of(dim);
}

/* The member of a family of kernels for elements of `width` bytes. */
static inline enum kernel_id kernel_of_width(enum kernel_id narrowest, int width)
{
    return narrowest + (unsigned)__builtin_ctz((unsigned)width);
}
