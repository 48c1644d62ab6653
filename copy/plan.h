/* The part of planning that the host and the device share: it brings a layout to its simplest form.
 */
#pragma once

#include "copy/layout.h"

/*
 * Gives the same copy with dst strides positive and falling, unit dimensions dropped, and
 * neighbours merged where every stride allows. A dst stride of 0 goes outermost.
 */
void copy_layout_simplify(struct copy_layout *layout);

/* Moves the first element `steps` along `dim`, in dst, in src and in the terms. */
void copy_layout_advance(struct copy_layout *layout, const struct copy_dim *dim, int64_t steps);

/* Exchanges the parts of dst and src. The terms stay as they are. */
void copy_layout_mirror(struct copy_layout *layout);
