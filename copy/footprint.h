/*
 * Which of many views may share a byte with one that is written.
 *
 * The exact question is NP-hard, so the answer errs towards yes. Sorting by address clears the
 * views whose ranges lie apart. Those that interleave, as the columns of one matrix do, are folded
 * by their largest stride and sorted again: two addresses are equal only if their remainders are.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct footprint {
    uint64_t low;
    uint64_t size;       /* from `low` to the end of its last byte; not 0 */
    const int64_t *dims; /* the shape, then the strides */
    uint32_t element_size;
    uint32_t axes;  /* a bit for each that may leave gaps */
    uint32_t owner; /* the caller's */
    uint8_t ndim;
    bool written;
    bool suspect; /* the answer: it may share a byte with another footprint that is written */
};

/* Takes linear time. Reorders them and spoils their geometry. `scratch` has room for as many. */
void footprints_compare(struct footprint *footprints, struct footprint *scratch, size_t count);
