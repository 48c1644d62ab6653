#include "tests/support/pairs.h"

#include <string.h>

static bool chance(struct random *random, int64_t one_in)
{
    return random_between(random, 1, one_in) == 1;
}

/* Lays a shape out in a buffer, and returns the buffer's size. */
static size_t lay_out(struct view *view, struct random *random, bool is_src)
{
    const int64_t size = dtype_size(view->dtype);
    const bool permuted = chance(random, is_src ? 2 : 4);
    const bool ragged = chance(random, 2);
    int order[LIMIT_DIMENSIONS] = { 0 };
    int64_t stride = 1;
    int64_t first = 0;

    for (int i = 0; i < view->ndim; i++) {
        int other = permuted ? (int)random_between(random, 0, i) : i;

        order[i] = order[other];
        order[other] = i;
    }
    for (int i = view->ndim - 1; i >= 0; i--) {
        const int axis = order[i];
        const int64_t extent = view->shape[axis];

        view->strides[axis] =
            stride * (ragged && chance(random, 8) ? random_between(random, 2, 3) : 1);
        stride = view->strides[axis] * extent +
                 (ragged && chance(random, 3) ? random_between(random, 1, 9) : 0);
        if (extent == 1) {
            view->strides[axis] = (int64_t)random_next(random);
        } else if (is_src && ragged && chance(random, 12)) {
            view->strides[axis] = random_between(random, 0, 1);
        } else if (ragged && chance(random, 6)) {
            first += (extent - 1) * view->strides[axis];
            view->strides[axis] *= -1;
        }
    }

    int64_t lead =
        chance(random, 2) ? 0 : random_between(random, 1, 8) * (chance(random, 4) ? 1 : size);
    view->byte_offset = (uint64_t)(first * size + lead);
    return view->byte_offset + (size_t)view_reach(view).high;
}

static void choose_shape(struct view *view, struct random *random, int64_t elements)
{
    static const int64_t favourites[] = { 1, 2, 3, 4, 8, 16, 31, 32, 33, 64, 128 };

    view->ndim = (int)random_between(random, 0, chance(random, 20) ? LIMIT_DIMENSIONS : 4);
    for (int i = 0; i < view->ndim; i++) {
        int64_t fair_share = 1;
        int64_t extent;

        while (4 * fair_share * fair_share <= elements)
            fair_share *= 2;
        if (view->ndim > 6)
            extent = random_between(random, 1, 2);
        else if (chance(random, 2))
            extent = favourites[random_between(random, 0, ARRAY_SIZE(favourites) - 1)];
        else
            extent = random_between(random, 1, i == view->ndim - 1 ? elements : 2 * fair_share);
        view->shape[i] = MIN(extent, elements);
        elements /= view->shape[i];
    }
}

void pair_random(struct pair *pair, struct random *random, int64_t elements)
{
    static const DLDataType dtypes[] = {
        { DTYPE_UINT, 8, 1 },   { DTYPE_BFLOAT, 16, 1 },       { DTYPE_FLOAT, 32, 1 },
        { DTYPE_INT, 64, 1 },   { DTYPE_COMPLEX, 128, 1 },     { DTYPE_UINT, 8, 3 },
        { DTYPE_FLOAT, 32, 3 }, { DTYPE_FLOAT4_E2M1FN, 4, 2 }, { DTYPE_FLOAT, 64, 5 },
    };
    struct view *src = &pair->src;

    *pair = (struct pair){ 0 };
    pair->dst.dtype =
        dtypes[random_between(random, 0, chance(random, 4) ? ARRAY_SIZE(dtypes) - 1 : 4)];
    choose_shape(&pair->dst, random, elements);

    *src = pair->dst;
    if (src->ndim && chance(random, 8))
        src->shape[random_between(random, 0, src->ndim - 1)] = 1;
    if (src->ndim && chance(random, 12))
        memmove(src->shape, src->shape + 1, (size_t)--src->ndim * sizeof *src->shape);

    pair->dst_size = lay_out(&pair->dst, random, false);
    pair->src_size = lay_out(src, random, true);
}

/* Takes an index into the row-major order of `shape`, to which the view broadcasts. */
static int64_t offset_of(const struct view *view, const struct view *shape, int64_t index)
{
    int64_t offset = 0;

    for (int back = 1; back <= view->ndim; back++) {
        int64_t extent = shape->shape[shape->ndim - back];

        if (view->shape[view->ndim - back] > 1)
            offset += index % extent * view->strides[view->ndim - back];
        index /= extent;
    }
    return (int64_t)view->byte_offset + offset * dtype_size(view->dtype);
}

void pair_copy_naively(const struct pair *pair, uint8_t *dst, const uint8_t *src)
{
    const int64_t count = view_count(&pair->dst);

    for (int64_t i = 0; i < count; i++)
        memcpy(dst + offset_of(&pair->dst, &pair->dst, i),
               src + offset_of(&pair->src, &pair->dst, i), (size_t)dtype_size(pair->dst.dtype));
}
