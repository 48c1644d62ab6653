#include "copy/footprint.h"

#include "util/macros.h"

#include <stdlib.h>

enum {
    MAX_FOLDS = 8
};

static uint64_t high_of(const struct footprint *footprint)
{
    return footprint->low + footprint->size;
}

static uint64_t stride_of(const struct footprint *footprint, int axis)
{
    return (uint64_t)llabs(footprint->dims[footprint->ndim + axis]) * footprint->element_size;
}

static int compare_lows(const void *a, const void *b)
{
    return COMPARE(((const struct footprint *)a)->low, ((const struct footprint *)b)->low);
}

/* Of sorted footprints: how many, from the first, have ranges that join up. */
static size_t cluster_length(const struct footprint *sorted, size_t count)
{
    uint64_t high = high_of(sorted);
    size_t length = 1;

    for (; length < count && sorted[length].low < high; length++)
        high = MAX(high, high_of(&sorted[length]));
    return length;
}

/* Clears those whose range meets no other written one. Returns whether any suspect is left. */
static bool clear_by_range(struct footprint *sorted, size_t count)
{
    uint64_t written_up_to = 0;
    size_t next_written = 0;
    bool any = false;

    for (size_t i = 0; i < count; i++) {
        struct footprint *footprint = &sorted[i];

        while (next_written < count && (next_written <= i || !sorted[next_written].written))
            next_written++;
        footprint->suspect &=
            footprint->low < written_up_to ||
            (next_written < count && sorted[next_written].low < high_of(footprint));
        any |= footprint->suspect;
        if (footprint->written)
            written_up_to = MAX(written_up_to, high_of(footprint));
    }
    return any;
}

static uint64_t largest_stride(const struct footprint *footprints, size_t count)
{
    uint64_t largest = 0;

    for (size_t i = 0; i < count; i++)
        for (uint32_t axes = footprints[i].axes; axes; axes &= axes - 1)
            largest = MAX(largest, stride_of(&footprints[i], __builtin_ctz(axes)));
    return largest;
}

/* Replaces addresses by remainders. Gives up, and returns false, if a range would wrap around. */
static bool fold(struct footprint *sorted, size_t count)
{
    const uint64_t origin = sorted->low;
    const uint64_t period = largest_stride(sorted, count);

    if (!period)
        return false;
    for (struct footprint *footprint = sorted; footprint < sorted + count; footprint++) {
        for (uint32_t axes = footprint->axes; axes; axes &= axes - 1) {
            const int axis = __builtin_ctz(axes);

            if (stride_of(footprint, axis) == period) {
                footprint->size -= (uint64_t)(footprint->dims[axis] - 1) * period;
                footprint->axes &= ~(UINT32_C(1) << axis);
            }
        }
        footprint->low = (footprint->low - origin) % period;
        if (high_of(footprint) > period)
            return false;
    }
    return true;
}

/* NOLINTNEXTLINE(misc-no-recursion): at most MAX_FOLDS deep */
static void clear_innocent(struct footprint *footprints, size_t count, int folds_left)
{
    qsort(footprints, count, sizeof *footprints, compare_lows);
    while (count) {
        const size_t length = cluster_length(footprints, count);

        if (clear_by_range(footprints, length) && folds_left && fold(footprints, length))
            clear_innocent(footprints, length, folds_left - 1);
        footprints += length;
        count -= length;
    }
}

void footprints_compare(struct footprint *footprints, size_t count)
{
    for (size_t i = 0; i < count; i++)
        footprints[i].suspect = true;
    clear_innocent(footprints, count, MAX_FOLDS);
}
