/*
 * A view is the geometry of a tensor: how its elements lie in a block of memory.
 *
 * Strides count elements, and may be negative or zero. The stride of a dimension of extent 1 is
 * arbitrary, as are all strides of an empty view, so arithmetic must skip those. For any other
 * stride of a view that view_check() accepts, no offset in bytes overflows an int64_t.
 */
#pragma once

#include "proto/dtype.h"
#include "proto/limits.h"

struct view {
    DLDataType dtype;
    int ndim;
    uint64_t byte_offset; /* of the first element, from the start of the block */
    int64_t shape[LIMIT_DIMENSIONS];
    int64_t strides[LIMIT_DIMENSIONS];
};

/* The bytes that a view touches, [low, high), relative to its first element. */
struct view_reach {
    int64_t low;
    int64_t high;
};

MUST_USE tpier_status view_check_rank(int64_t ndim);

/* Makes a row-major view at offset 0, if the dtype and shape are sound. */
MUST_USE tpier_status view_init(struct view *view, DLDataType dtype, int ndim,
                                const int64_t *shape);

/* Checks everything that needs no block, and finds the view's reach. */
MUST_USE tpier_status view_measure(const struct view *view, struct view_reach *reach);

/* Proves that an untrusted view is sound and lies inside a block of `block_size` bytes. */
MUST_USE tpier_status view_check(const struct view *view, uint64_t block_size);

/* The rest take a view that has been checked. */
struct view_reach view_reach(const struct view *view);
int64_t view_count(const struct view *view);
uint64_t view_bytes(const struct view *view); /* of its elements, were they packed */
bool view_is_contiguous(const struct view *view);

/* Fails unless `view` broadcasts to `shape` by NumPy's rules. Fills in `ndim` strides. */
MUST_USE tpier_status view_broadcast(const struct view *view, int ndim, const int64_t *shape,
                                     int64_t *strides);
