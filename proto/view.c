#include "proto/view.h"

#include "util/text.h"

#include <inttypes.h>

tpier_status view_check_rank(int64_t ndim)
{
    if (ndim < 0)
        return error_set(TPIER_ERR_INVALID, "a tensor cannot have %" PRId64 " dimensions", ndim);
    if (ndim > LIMIT_DIMENSIONS)
        return error_set(TPIER_ERR_LIMIT, "%" PRId64 " dimensions pass the limit of %d dimensions",
                         ndim, LIMIT_DIMENSIONS);
    return TPIER_OK;
}

/* Zero extents count as 1, so that the row-major strides of an empty view fit too. */
static tpier_status check_shape(DLDataType dtype, int ndim, const int64_t *shape)
{
    tpier_status status = view_check_rank(ndim);

    if (!status)
        status = dtype_check(dtype);
    if (status)
        return status;

    int64_t bits = dtype_bits(dtype);
    for (int i = 0; i < ndim; i++) {
        if (shape[i] < 0)
            return error_set(TPIER_ERR_INVALID, "shape %s has a negative extent",
                             label_tuple(shape, ndim).text);
        if (__builtin_mul_overflow(bits, MAX(shape[i], 1), &bits))
            return error_set(TPIER_ERR_INVALID, "the size of shape %s of %s overflows",
                             label_tuple(shape, ndim).text, dtype_name(dtype).text);
    }
    return TPIER_OK;
}

tpier_status view_init(struct view *view, DLDataType dtype, int ndim, const int64_t *shape)
{
    if (ndim > 0 && !shape)
        return error_set(TPIER_ERR_INVALID, "the shape of %d dimensions is NULL", ndim);

    tpier_status status = check_shape(dtype, ndim, shape);
    if (status)
        return status;

    view->dtype = dtype;
    view->ndim = ndim;
    view->byte_offset = 0;

    int64_t stride = 1;
    for (int i = ndim - 1; i >= 0; i--) {
        view->shape[i] = shape[i];
        view->strides[i] = stride;
        stride *= MAX(shape[i], 1);
    }
    return TPIER_OK;
}

/* Returns false on overflow. The shape has been checked. */
static bool find_reach(const struct view *view, struct view_reach *reach)
{
    *reach = (struct view_reach){ 0, 0 };
    if (view_count(view) == 0 || dtype_is_packed(view->dtype)) {
        reach->high = (int64_t)view_bytes(view);
        return true;
    }

    int64_t size = dtype_size(view->dtype);
    reach->high = size;
    for (int i = 0; i < view->ndim; i++) {
        int64_t *end = view->strides[i] < 0 ? &reach->low : &reach->high;
        int64_t distance;

        if (__builtin_mul_overflow(view->shape[i] - 1, view->strides[i], &distance) ||
            __builtin_mul_overflow(distance, size, &distance) ||
            __builtin_add_overflow(*end, distance, end))
            return false;
    }

    int64_t length;
    return !__builtin_sub_overflow(reach->high, reach->low, &length);
}

tpier_status view_measure(const struct view *view, struct view_reach *reach)
{
    tpier_status status = check_shape(view->dtype, view->ndim, view->shape);

    if (status)
        return status;
    if (dtype_is_packed(view->dtype) && !view_is_contiguous(view))
        return error_set(TPIER_ERR_UNSUPPORTED,
                         "%s elements share bytes, so their tensor must be row-major",
                         dtype_name(view->dtype).text);
    if (!find_reach(view, reach))
        return error_set(TPIER_ERR_RANGE, "the offsets of shape %s with strides %s overflow",
                         label_tuple(view->shape, view->ndim).text,
                         label_tuple(view->strides, view->ndim).text);
    return TPIER_OK;
}

tpier_status view_check(const struct view *view, uint64_t block_size)
{
    struct view_reach reach;
    tpier_status status = view_measure(view, &reach);

    if (status)
        return status;
    if (view->byte_offset > block_size || (uint64_t)-reach.low > view->byte_offset ||
        (uint64_t)reach.high > block_size - view->byte_offset)
        return error_set(TPIER_ERR_RANGE,
                         "a %s view of shape %s, strides %s and byte offset %" PRId64
                         " lies outside its block of %" PRIu64 " bytes",
                         dtype_name(view->dtype).text, label_tuple(view->shape, view->ndim).text,
                         label_tuple(view->strides, view->ndim).text, (int64_t)view->byte_offset,
                         block_size);
    return TPIER_OK;
}

struct view_reach view_reach(const struct view *view)
{
    struct view_reach reach;

    find_reach(view, &reach);
    return reach;
}

int64_t view_count(const struct view *view)
{
    int64_t count = 1;

    for (int i = 0; i < view->ndim; i++)
        count *= view->shape[i];
    return count;
}

uint64_t view_bytes(const struct view *view)
{
    int64_t bits = view_count(view) * dtype_bits(view->dtype);

    return (uint64_t)DIV_ROUND_UP(bits, 8);
}

bool view_is_contiguous(const struct view *view)
{
    int64_t expected = 1;

    for (int i = view->ndim - 1; i >= 0; i--) {
        if (view->shape[i] != 1 && view->strides[i] != expected)
            return view_count(view) == 0;
        expected *= view->shape[i];
    }
    return true;
}

tpier_status view_broadcast(const struct view *view, int ndim, const int64_t *shape,
                            int64_t *strides)
{
    for (int back = 1; back <= MAX(ndim, view->ndim); back++) {
        int from = view->ndim - back;
        int to = ndim - back;
        int64_t extent = from < 0 ? 1 : view->shape[from];

        if (extent != 1 && (to < 0 || shape[to] != extent))
            return error_set(TPIER_ERR_INVALID, "shape mismatch: cannot broadcast %s to %s",
                             label_tuple(view->shape, view->ndim).text,
                             label_tuple(shape, ndim).text);
        if (to >= 0)
            strides[to] = extent == 1 ? 0 : view->strides[from];
    }
    return TPIER_OK;
}
