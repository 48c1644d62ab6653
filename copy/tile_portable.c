#include "copy/tile.h"

#include "copy/convert.h"
#include "util/macros.h"

#include <string.h>

enum {
    SHORT_LOOP = 8
};

/* Nests a tile's loops so that the inner one is not over a handful of channels. */
static void order_loops(const struct tile *tile, struct copy_dim *outer, struct copy_dim *inner)
{
    bool swap = tile->columns.extent < SHORT_LOOP && tile->rows.extent > tile->columns.extent;

    *outer = swap ? tile->columns : tile->rows;
    *inner = swap ? tile->rows : tile->columns;
}

static ALWAYS_INLINE void move_elements(const struct tile *tile, size_t width)
{
    struct copy_dim outer;
    struct copy_dim inner;

    order_loops(tile, &outer, &inner);
    for (int64_t i = 0; i < outer.extent; i++) {
        char *dst = tile->dst + i * outer.dst;
        const char *src = tile->src + i * outer.src;

#pragma GCC unroll 4
        for (int64_t j = 0; j < inner.extent; j++)
            memcpy(dst + j * inner.dst, src + j * inner.src, width);
    }
}

/* Goes square by square, each small enough to stay cached even when pitches are powers of two. */
static ALWAYS_INLINE void move_squares(const struct tile *tile, size_t width)
{
    struct tile square = *tile;

    for (int64_t row = 0; row < tile->rows.extent; row += SHORT_LOOP) {
        for (int64_t column = 0; column < tile->columns.extent; column += SHORT_LOOP) {
            square.dst = tile->dst + row * tile->rows.dst + column * tile->columns.dst;
            square.src = tile->src + row * tile->rows.src + column * tile->columns.src;
            square.rows.extent = MIN(SHORT_LOOP, tile->rows.extent - row);
            square.columns.extent = MIN(SHORT_LOOP, tile->columns.extent - column);
            move_elements(&square, width);
        }
    }
}

#define DEFINE_KERNELS(width)                              \
    static void general_##width(const struct tile *tile)   \
    {                                                      \
        move_elements(tile, width);                        \
    }                                                      \
    static void transpose_##width(const struct tile *tile) \
    {                                                      \
        move_squares(tile, width);                         \
    }
DEFINE_KERNELS(1)
DEFINE_KERNELS(2)
DEFINE_KERNELS(4)
DEFINE_KERNELS(8)
DEFINE_KERNELS(16)

const tile_kernel tile_general[] = { general_1, general_2, general_4, general_8, general_16 };

/* Sizes known at compile time turn these into single moves. The CPU is little-endian. */
static ALWAYS_INLINE void move_scalar(void *dst, const void *src, int size)
{
    if (size == 4)
        memcpy(dst, src, 4);
    else if (size == 2)
        memcpy(dst, src, 2);
    else if (size == 1)
        memcpy(dst, src, 1);
    else
        memcpy(dst, src, 8);
}

static double load_term(const char *address)
{
    double value;

    memcpy(&value, address, sizeof value);
    return value;
}

void tile_convert(const struct tile *tile)
{
    const enum scalar_type from = tile->src_type;
    const enum scalar_type to = tile->dst_type;
    struct copy_dim outer;
    struct copy_dim inner;

    order_loops(tile, &outer, &inner);
    for (int64_t i = 0; i < outer.extent; i++) {
        for (int64_t j = 0; j < inner.extent; j++) {
            uint64_t bits = 0;

            move_scalar(&bits, tile->src + i * outer.src + j * inner.src, scalar_size(from));
            if (tile->scale)
                bits = convert_affine(bits, from, to,
                                      load_term(tile->scale + i * outer.scale + j * inner.scale),
                                      load_term(tile->shift + i * outer.shift + j * inner.shift));
            else
                bits = convert_scalar(bits, from, to);
            move_scalar(tile->dst + i * outer.dst + j * inner.dst, &bits, scalar_size(to));
        }
    }
}

static void rows(const struct tile *tile)
{
    for (int64_t i = 0; i < tile->rows.extent; i++)
        memcpy(tile->dst + i * tile->rows.dst, tile->src + i * tile->rows.src,
               (size_t)(tile->columns.extent * tile->columns.dst));
}

const struct tile_kernels tile_kernels_portable = {
    .rows = rows,
    .transpose = { transpose_1, transpose_2, transpose_4, transpose_8, transpose_16 },
};
