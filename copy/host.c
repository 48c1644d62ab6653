#include "copy/host.h"

#include "copy/convert.h"
#include "util/system.h"

#include <stdatomic.h>
#include <stdlib.h>

enum {
    STEP_BYTES = 512 << 10,    /* long beside a handover between threads, short beside a request */
    STREAMING_BYTES = 8 << 20, /* past this, dst would leave the cache before anyone read it */
    STEPS_PER_THREAD = 4,      /* that repay starting one */
    MAX_THREADS = 16,
    GATHER_TILE_BYTES = 16 << 10,
    GATHER_TILE_SIDE = 64,
};

const struct tile_kernels *tile_kernels_best(void)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2"))
        return &tile_kernels_avx2;
#endif
    return &tile_kernels_portable;
}

static void choose_tile(struct host_copy *copy, const struct copy_dim *rows,
                        const struct copy_dim *columns)
{
    const int width_log2 = copy->plan.width_log2;
    int64_t area = STEP_BYTES >> width_log2;
    int64_t widest = area;

    if (copy->plan.kind == COPY_TRANSPOSE) {
        widest = TILE_TRANSPOSED_ROW_BYTES >> width_log2;
    } else if (copy->plan.kind == COPY_GENERAL || copy->plan.kind == COPY_CONVERT) {
        /* The tile must stay cached while its rows pick their elements out of the same lines. */
        bool rows_share_lines = llabs(rows->src) < llabs(columns->src);

        area = GATHER_TILE_BYTES >> width_log2;
        widest = rows_share_lines ? area / MIN(rows->extent, GATHER_TILE_SIDE) : area;
    }
    copy->tile_columns = MIN(columns->extent, widest);
    copy->tile_rows = MIN(rows->extent, area / copy->tile_columns);
}

static tile_kernel choose_kernel(const struct copy_plan *plan, const struct tile_kernels *kernels)
{
    switch (plan->kind) {
    case COPY_FLAT:
    case COPY_ROWS:
        return kernels->rows;
    case COPY_TRANSPOSE:
        return kernels->transpose[plan->width_log2];
    case COPY_CONVERT:
        return tile_convert;
    default:
        return tile_general[plan->width_log2];
    }
}

void host_copy_init(struct host_copy *copy, const struct copy_layout *layout,
                    const struct tile_kernels *kernels)
{
    copy_plan_init(&copy->plan, layout, COPY_ANY_ADDRESS);
    layout = &copy->plan.layout;

    const struct copy_dim *rows = &layout->dims[layout->rank - 2];
    const struct copy_dim *columns = rows + 1;
    choose_tile(copy, rows, columns);
    copy->kernel = choose_kernel(&copy->plan, kernels);
    copy->fence = copy->plan.bytes >= STREAMING_BYTES ? kernels->fence : NULL;

    copy->tiles = DIV_ROUND_UP(rows->extent, copy->tile_rows) *
                  DIV_ROUND_UP(columns->extent, copy->tile_columns);
    for (int i = 0; i < layout->rank - 2; i++)
        copy->tiles *= layout->dims[i].extent;

    int64_t tile_bytes = copy->tile_rows * copy->tile_columns << copy->plan.width_log2;
    copy->tiles_per_step = MAX(STEP_BYTES / tile_bytes, 1);
    copy->steps = DIV_ROUND_UP(copy->tiles, copy->tiles_per_step);
}

/* An odometer over the tiles of a copy. */
struct cursor {
    int rank;
    struct copy_dim wheels[COPY_MAX_RANK];
    int64_t position[COPY_MAX_RANK];
    uint64_t dst;
    uint64_t src;
    int64_t scale; /* offsets */
    int64_t shift;
};

static struct copy_dim in_tiles(struct copy_dim dim, int64_t tile_extent)
{
    return (struct copy_dim){ DIV_ROUND_UP(dim.extent, tile_extent), dim.dst * tile_extent,
                              dim.src * tile_extent, dim.scale * tile_extent,
                              dim.shift * tile_extent };
}

static void cursor_turn(struct cursor *cursor, int wheel, int64_t amount)
{
    cursor->position[wheel] += amount;
    cursor->dst += (uint64_t)(amount * cursor->wheels[wheel].dst);
    cursor->src += (uint64_t)(amount * cursor->wheels[wheel].src);
    cursor->scale += amount * cursor->wheels[wheel].scale;
    cursor->shift += amount * cursor->wheels[wheel].shift;
}

static void cursor_advance(struct cursor *cursor)
{
    int wheel = cursor->rank - 1;

    for (; wheel > 0 && cursor->position[wheel] + 1 == cursor->wheels[wheel].extent; wheel--)
        cursor_turn(cursor, wheel, -cursor->position[wheel]);
    cursor_turn(cursor, wheel, 1);
}

static const char *term_at(const struct layout_term *term, int64_t offset, const double *if_absent)
{
    return term->array ? (const char *)(uintptr_t)term->array + term->offset + offset
                       : (const char *)if_absent;
}

void host_copy_step(const struct host_copy *copy, int64_t step)
{
    const struct copy_layout *layout = &copy->plan.layout;
    const int last = layout->rank - 1;
    const struct copy_dim rows = layout->dims[last - 1];
    const struct copy_dim columns = layout->dims[last];

    /* A transpose goes down the rows first, so that it reads src in order. */
    const int row_wheel = copy->plan.kind == COPY_TRANSPOSE ? last : last - 1;
    const int column_wheel = copy->plan.kind == COPY_TRANSPOSE ? last - 1 : last;
    struct cursor cursor = { .rank = layout->rank, .dst = layout->dst, .src = layout->src };
    for (int i = 0; i < last - 1; i++)
        cursor.wheels[i] = layout->dims[i];
    cursor.wheels[row_wheel] = in_tiles(rows, copy->tile_rows);
    cursor.wheels[column_wheel] = in_tiles(columns, copy->tile_columns);

    int64_t first = step * copy->tiles_per_step;
    int64_t count = MIN(copy->tiles_per_step, copy->tiles - first);
    for (int i = last; i >= 0; i--) {
        cursor_turn(&cursor, i, first % cursor.wheels[i].extent);
        first /= cursor.wheels[i].extent;
    }

    struct tile tile = {
        .rows = rows,
        .columns = columns,
        .dst_type = layout->dst_type,
        .src_type = layout->src_type,
        .streaming = copy->fence != NULL,
    };
    for (; count; count--, cursor_advance(&cursor)) {
        int64_t rows_left = rows.extent - cursor.position[row_wheel] * copy->tile_rows;
        int64_t columns_left = columns.extent - cursor.position[column_wheel] * copy->tile_columns;

        tile.dst = (char *)(uintptr_t)cursor.dst;
        tile.src = (const char *)(uintptr_t)cursor.src;
        if (layout_is_affine(layout)) {
            static const double no_scale = AFFINE_NO_SCALE;
            static const double no_shift = AFFINE_NO_SHIFT;

            tile.scale = term_at(&layout->scale, cursor.scale, &no_scale);
            tile.shift = term_at(&layout->shift, cursor.shift, &no_shift);
        }
        tile.rows.extent = MIN(rows_left, copy->tile_rows);
        tile.columns.extent = MIN(columns_left, copy->tile_columns);
        copy->kernel(&tile);
    }
    if (copy->fence)
        copy->fence();
}

struct shared_copy {
    struct host_copy copy;
    atomic_int_fast64_t next_step;
};

static void *take_steps(void *argument)
{
    struct shared_copy *shared = argument;

    for (int64_t step = shared->next_step++; step < shared->copy.steps; step = shared->next_step++)
        host_copy_step(&shared->copy, step);
    return NULL;
}

void host_copy_run(const struct copy_layout *layout, unsigned max_threads)
{
    struct shared_copy shared = { .next_step = 0 };
    pthread_t helpers[MAX_THREADS - 1];
    int started = 0;

    host_copy_init(&shared.copy, layout, tile_kernels_best());

    int64_t threads = MIN(shared.copy.steps / STEPS_PER_THREAD, MAX_THREADS);
    if (threads > 1 && max_threads == HOST_COPY_ALL_CPUS)
        max_threads = cpu_count();
    threads = MIN(threads, max_threads);

    /* A helper that cannot start only makes the copy slower. */
    cancellation_block();
    while (started < threads - 1 && !thread_start(&helpers[started], take_steps, &shared))
        started++;
    take_steps(&shared);
    while (started)
        pthread_join(helpers[--started], NULL);
    cancellation_unblock();
}
