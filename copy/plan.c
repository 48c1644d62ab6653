#include "copy/plan.h"

#include "copy/convert.h"
#include "util/macros.h"

#include <stdlib.h>

enum {
    WIDEST = 1 << (COPY_WIDTHS - 1),
    LEAST_ROW_BYTES = 2 * WIDEST,
    LEAST_TRANSPOSED_EXTENT = 8, /* a thinner tile would be mostly padding */
};

#define SWAP(a, b)              \
    do {                        \
        __auto_type held = (a); \
        (a) = (b);              \
        (b) = held;             \
    } while (0)

void copy_layout_advance(struct copy_layout *layout, const struct copy_dim *dim, int64_t steps)
{
    layout->dst += (uint64_t)(steps * dim->dst);
    layout->src += (uint64_t)(steps * dim->src);
    layout->scale.offset += steps * dim->scale;
    layout->shift.offset += steps * dim->shift;
}

static bool belongs_outside(const struct copy_dim *a, const struct copy_dim *b)
{
    /* Subtracting 1 makes a stride of 0 the largest. */
    return (uint64_t)a->dst - 1 > (uint64_t)b->dst - 1;
}

static void flip_and_sort(struct copy_layout *layout)
{
    int rank = 0;

    for (int i = 0; i < layout->rank; i++) {
        struct copy_dim dim = layout->dims[i];

        if (dim.extent == 1)
            continue;
        if (dim.dst < 0) {
            copy_layout_advance(layout, &dim, dim.extent - 1);
            dim = (struct copy_dim){ dim.extent, -dim.dst, -dim.src, -dim.scale, -dim.shift };
        }

        int place = rank++;
        for (; place > 0 && belongs_outside(&dim, &layout->dims[place - 1]); place--)
            layout->dims[place] = layout->dims[place - 1];
        layout->dims[place] = dim;
    }
    layout->rank = rank;
}

static bool continues(const struct copy_dim *outer, const struct copy_dim *inner)
{
    return outer->dst == inner->extent * inner->dst && outer->src == inner->extent * inner->src &&
           outer->scale == inner->extent * inner->scale &&
           outer->shift == inner->extent * inner->shift;
}

void copy_layout_simplify(struct copy_layout *layout)
{
    int rank = 0;

    flip_and_sort(layout);
    for (int i = 0; i < layout->rank; i++) {
        struct copy_dim dim = layout->dims[i];

        if (rank && continues(&layout->dims[rank - 1], &dim))
            dim.extent *= layout->dims[--rank].extent;
        layout->dims[rank++] = dim;
    }
    layout->rank = rank;
}

void copy_layout_mirror(struct copy_layout *layout)
{
    SWAP(layout->dst, layout->src);
    SWAP(layout->dst_type, layout->src_type);
    for (int i = 0; i < layout->rank; i++)
        SWAP(layout->dims[i].dst, layout->dims[i].src);
}

/* The bits set in any address or stride: the lowest bounds the alignment of every element. */
static uint64_t address_bits(const struct copy_layout *layout, int rank)
{
    uint64_t bits = layout->dst | layout->src;

    for (int i = 0; i < rank; i++)
        bits |= (uint64_t)(layout->dims[i].dst | layout->dims[i].src);
    return bits;
}

/* Regroups the contiguous bytes of the innermost dimension into the widest elements that fit. */
static int widen(struct copy_layout *layout, enum copy_alignment alignment)
{
    if (!layout->rank)
        return 0;

    struct copy_dim *run = &layout->dims[layout->rank - 1];
    if (run->dst != 1 || run->src != 1)
        return 0;

    uint64_t bits = (uint64_t)run->extent | WIDEST;
    if (alignment == COPY_ALIGNED)
        bits |= address_bits(layout, layout->rank - 1);

    int width_log2 = __builtin_ctzll(bits);
    *run = (struct copy_dim){ run->extent >> width_log2, 1 << width_log2, 1 << width_log2 };
    if (run->extent == 1)
        layout->rank--;
    return width_log2;
}

static void pad_to_matrix(struct copy_layout *layout, int64_t width)
{
    if (layout->rank == 0)
        layout->dims[layout->rank++] = (struct copy_dim){ 1, width, width };
    if (layout->rank == 1) {
        layout->dims[layout->rank++] = layout->dims[0];
        layout->dims[0] = (struct copy_dim){ 1, 0, 0 };
    }
}

/*
 * Where src is denser along another dimension than along the columns, makes that one the rows, so
 * that a tile uses the whole of every cache line that it touches.
 */
static void choose_rows(struct copy_layout *layout)
{
    int columns = layout->rank - 1;
    int densest = columns;

    for (int i = columns - 1; i >= 0; i--)
        if (layout->dims[i].src && llabs(layout->dims[i].src) < llabs(layout->dims[densest].src))
            densest = i;
    for (int i = densest; i < columns - 1; i++)
        SWAP(layout->dims[i], layout->dims[i + 1]);
}

static enum copy_kind choose_kind(struct copy_layout *layout, int64_t width)
{
    const struct copy_dim *rows = &layout->dims[layout->rank - 2];
    const struct copy_dim *columns = rows + 1;

    if (layout->dst_type == SCALAR_BYTE && columns->dst == width && columns->src == width) {
        if (rows->extent == 1)
            return COPY_FLAT;
        if (columns->extent * width >= LEAST_ROW_BYTES)
            return COPY_ROWS;
    }

    choose_rows(layout);
    if (layout->dst_type != SCALAR_BYTE)
        return COPY_CONVERT;
    if (columns->dst == width && rows->src == width &&
        MIN(rows->extent, columns->extent) >= LEAST_TRANSPOSED_EXTENT)
        return COPY_TRANSPOSE;
    return COPY_GENERAL;
}

void copy_plan_init(struct copy_plan *plan, const struct copy_layout *layout,
                    enum copy_alignment alignment)
{
    plan->layout = *layout;
    copy_layout_simplify(&plan->layout);
    plan->width_log2 = layout->dst_type == SCALAR_BYTE
                           ? widen(&plan->layout, alignment)
                           : __builtin_ctz((unsigned)scalar_size(layout->dst_type));

    int64_t width = INT64_C(1) << plan->width_log2;
    pad_to_matrix(&plan->layout, width);
    plan->kind = choose_kind(&plan->layout, width);
    plan->bytes = width;
    for (int i = 0; i < plan->layout.rank; i++)
        plan->bytes *= plan->layout.dims[i].extent;
}
