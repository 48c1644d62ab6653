/* The contract between the CUDA kernels and the code that launches them. */
#pragma once

#include "copy/layout.h"

enum {
    KERNEL_THREADS = 256, /* in every block; grids have one dimension */
    KERNEL_UNROLL = 4,    /* elements that a thread loads before it stores any */
    KERNEL_TILE = 32,     /* the side of a transposed tile */
};

/* Every kernel takes this, by value, and nothing else. */
struct kernel_args {
    struct copy_layout layout; /* a plan's; its two addresses are the only pointers */
    uint64_t tasks;            /* a task is one block's work; blocks stride over them */
    uint64_t items;            /* rows kernels: pieces of rows; otherwise elements */
    int lanes_log2;            /* rows kernels: the threads that share a piece */
    int aligned;               /* the conversion kernel: whether it may use whole-element access */
};

/* The kernels that exist for each element width, which is the suffix of their names. */
#define KERNELS_OF_WIDTH(X, width) X(rows, width) X(transpose, width) X(general, width)
#define KERNELS_BY_WIDTH(X) \
    KERNELS_OF_WIDTH(X, 1)  \
    KERNELS_OF_WIDTH(X, 2) KERNELS_OF_WIDTH(X, 4) KERNELS_OF_WIDTH(X, 8) KERNELS_OF_WIDTH(X, 16)
