/*
 * A copy as the engine sees it: two addresses and a nest of loops, with strides in bytes. A copy
 * between equal dtypes moves plain bytes, and its innermost loop runs over those of one element.
 * The CUDA kernels include this file too.
 */
#pragma once

#include "proto/limits.h"

#include <stdint.h>

enum {
    COPY_MAX_RANK = LIMIT_DIMENSIONS + 1
};

/* The element types that convert into each other. */
enum scalar_type {
    SCALAR_BYTE, /* no conversion */
    SCALAR_BOOL,
    SCALAR_INT8,
    SCALAR_INT16,
    SCALAR_INT32,
    SCALAR_INT64,
    SCALAR_UINT8,
    SCALAR_UINT16,
    SCALAR_UINT32,
    SCALAR_UINT64,
    SCALAR_FLOAT16,
    SCALAR_BFLOAT16,
    SCALAR_FLOAT32,
    SCALAR_FLOAT64,
};

struct copy_dim {
    int64_t extent; /* at least 1 */
    int64_t dst;    /* strides */
    int64_t src;
};

struct copy_layout {
    uint64_t dst; /* the addresses of the first elements */
    uint64_t src;
    enum scalar_type dst_type;
    enum scalar_type src_type;
    int rank;
    struct copy_dim dims[COPY_MAX_RANK]; /* outermost first */
};
