/* The CPU kernels. Each copies one matrix, and may find it at any alignment. */
#pragma once

#include "copy/plan.h"

#include <stddef.h>

/* A row of a transposed tile has at most this many bytes: enough for DRAM to stream it. */
enum {
    TILE_TRANSPOSED_ROW_BYTES = 512
};

struct tile {
    char *dst;
    const char *src;
    const char *scale; /* NULL unless the copy is affine, and then neither is */
    const char *shift;
    struct copy_dim rows;
    struct copy_dim columns;
    enum scalar_type dst_type;
    enum scalar_type src_type;
    bool streaming; /* the copy is too large for the cache, so stores had better bypass it */
};

typedef void (*tile_kernel)(const struct tile *tile);

struct tile_kernels {
    tile_kernel rows;
    tile_kernel transpose[COPY_WIDTHS];
    void (*fence)(void); /* orders streaming stores before later ones; NULL if none are made */
};

extern const struct tile_kernels tile_kernels_portable;
#ifdef __x86_64__
extern const struct tile_kernels tile_kernels_avx2;
#endif

/* Any strides, and so the edges that vector kernels leave. */
extern const tile_kernel tile_general[COPY_WIDTHS];
void tile_convert(const struct tile *tile);
