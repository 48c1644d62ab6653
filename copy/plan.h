/* The planner, which the host and the device share: it simplifies a layout and names a kernel. */
#pragma once

#include "copy/layout.h"

#include <stdbool.h>

enum {
    COPY_WIDTHS = 5
}; /* elements of 1, 2, 4, 8 and 16 bytes */

/* A plan has at least two dimensions. The last two are its rows and its columns. */
enum copy_kind {
    COPY_FLAT,      /* one contiguous row */
    COPY_ROWS,      /* each row is contiguous on both sides */
    COPY_TRANSPOSE, /* rows are contiguous in dst, and columns in src */
    COPY_GENERAL,
    COPY_CONVERT,
    COPY_KINDS,
};

struct copy_plan {
    struct copy_layout layout; /* extents count elements of the width below */
    enum copy_kind kind;
    int width_log2; /* of an element of dst */
    int64_t bytes;  /* written */
};

enum copy_alignment {
    COPY_ANY_ADDRESS, /* a CPU moves a wide element at any address */
    COPY_ALIGNED,     /* a GPU faults unless it is aligned to its width */
};

void copy_plan_init(struct copy_plan *plan, const struct copy_layout *layout,
                    enum copy_alignment alignment);

/*
 * Gives the same copy with dst strides positive and falling, unit dimensions dropped, and
 * neighbours merged where every stride allows. A dst stride of 0 goes outermost.
 */
void copy_layout_simplify(struct copy_layout *layout);

/* Moves the first element `steps` along `dim`, in dst, in src and in the terms. */
void copy_layout_advance(struct copy_layout *layout, const struct copy_dim *dim, int64_t steps);

/* Exchanges the parts of dst and src. The terms stay as they are. */
void copy_layout_mirror(struct copy_layout *layout);
