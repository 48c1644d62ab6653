#include "daemon/gpu_pool.h"

#include "daemon/log.h"
#include "gpu/registry.h"

#include <stdlib.h>

/* Smaller allocations can share a page of the driver's, and exporting one exposes all of it. */
#define GRANULE (2 * MIB)
#define USUAL_SEGMENT_SIZE (64 * MIB)
#define WAIT_FOR_IMPORTERS (3 * SECOND)

static tpier_status check_alive(const struct gpu_pool *pool)
{
    if (!pool->lost)
        return TPIER_OK;
    return error_set(TPIER_ERR_DEVICE, "%s is unusable until the daemon restarts: %s",
                     pool->pool.name, pool->cause.message);
}

/* On the lane, before any use of the GPU. */
static tpier_status enter(struct gpu_pool *pool)
{
    tpier_status status = check_alive(pool);

    if (status || pool->engine)
        return status;
    status = gpu_context(pool->ordinal, &pool->gpu);
    return status ? status : device_engine_new(pool->gpu, &pool->engine);
}

/* On the lane, after it. An error is sticky if even a synchronisation fails. */
static tpier_status leave(struct gpu_pool *pool, tpier_status status)
{
    struct error failure = { .status = TPIER_OK };

    error_save(&failure, status);
    if (status == TPIER_ERR_DEVICE && pool->gpu && !pool->lost && gpu_synchronize(pool->gpu)) {
        pool->cause = failure;
        pool->lost = true;
        log_error("%s is unusable from now on: %s", pool->pool.name, failure.message);
    }
    return error_restore(&failure);
}

tpier_status gpu_pool_step(struct gpu_pool *pool, struct device_batch *batch)
{
    return leave(pool, enter(pool) ?: device_engine_step(pool->engine, batch));
}

static tpier_status run_zero(struct job *job, int64_t step)
{
    const struct allocation *allocation = CONTAINER_OF(job, struct allocation, job);
    struct gpu_pool *pool = gpu_pool_of(allocation->pool);
    uint64_t start = block_start(allocation->block);

    (void)step;
    return leave(pool, enter(pool) ?: device_engine_zero(pool->engine, start, allocation->size));
}

static tpier_status run_destroy(struct job *job, int64_t step)
{
    const struct segment *segment = CONTAINER_OF(job, struct segment, job);

    (void)step;
    gpu_memory_free(gpu_pool_of(segment->pool)->gpu, segment->address);
    return TPIER_OK;
}

static void finish_destroy(struct job *job, tpier_status status)
{
    (void)status;
    free(CONTAINER_OF(job, struct segment, job));
}

/* The lane keeps order, so the memory counts as free at once: any later growth comes after. */
static void destroy_segment(struct gpu_pool *pool, struct segment *segment, uint64_t size)
{
    pool->reserved -= size;
    segment->job = (struct job){ .run = run_destroy, .finish = finish_destroy, .steps = 1 };
    lane_submit(&pool->lane, &segment->job);
}

/* Frees the empty segments unused since `idle_before` that it may. True if empty ones remain. */
static bool retire_segments(struct gpu_pool *pool, int64_t idle_before)
{
    struct segment *segment;
    struct segment *next;
    bool empty_remain = false;

    LIST_FOREACH_SAFE(segment, &pool->pool.segments, link, next) {
        if (!arena_is_empty(&segment->arena))
            continue;
        if (segment->importers || segment->last_used > idle_before) {
            empty_remain = true;
            continue;
        }
        pool_remove_segment(segment);
        destroy_segment(pool, segment, segment->arena.size);
        pool->retired++;
    }
    return empty_remain;
}

static tpier_status run_grow(struct job *job, int64_t step)
{
    struct segment *segment = CONTAINER_OF(job, struct segment, job);
    struct gpu_pool *pool = gpu_pool_of(segment->pool);
    tpier_status status = enter(pool);

    (void)step;
    if (!status)
        status = gpu_memory_alloc(pool->gpu, pool->growing_by, &segment->address);
    if (!status)
        status = gpu_memory_export(pool->gpu, segment->address, &segment->handle);
    return leave(pool, status);
}

static uint64_t usual_segment(const struct pool *pool)
{
    return MIN(USUAL_SEGMENT_SIZE, ROUND_UP(DIV_ROUND_UP(pool->limit, 8), GRANULE));
}

static uint64_t least_segment(const struct allocation *allocation)
{
    return ROUND_UP(block_footprint(allocation->size), GRANULE);
}

static bool is_large(const struct allocation *allocation)
{
    return allocation->size >= MAX(usual_segment(allocation->pool) / 4, GRANULE);
}

/* For a large block: the heap of the tightest empty segment that it would mostly fill. */
static struct heap *heap_for(const struct allocation *allocation)
{
    static struct heap none;
    const uint64_t least = least_segment(allocation);
    struct segment *best = NULL;
    struct segment *segment;

    if (!is_large(allocation))
        return &allocation->pool->heap;
    LIST_FOREACH(segment, &allocation->pool->segments, link) {
        const uint64_t size = segment->arena.size;

        if (segment->heap == &segment->own_heap && size >= least && size <= least + least / 4 &&
            arena_is_empty(&segment->arena) && (!best || size < best->arena.size))
            best = segment;
    }
    return best ? best->heap : &none;
}

static void serve(struct allocation *allocation);

static void serve_waiting(struct gpu_pool *pool)
{
    TAILQ_HEAD(, allocation) round = TAILQ_HEAD_INITIALIZER(round);
    struct allocation *allocation;
    struct allocation *next;

    TAILQ_CONCAT(&round, &pool->pool.waiting, link);
    TAILQ_FOREACH_SAFE(allocation, &round, link, next)
        serve(allocation);
}

static void finish_grow(struct job *job, tpier_status status)
{
    struct segment *segment = CONTAINER_OF(job, struct segment, job);
    struct gpu_pool *pool = gpu_pool_of(segment->pool);
    struct allocation *allocation = pool->growing_for;

    pool->growing_for = NULL;
    if (!status)
        status = pool_add_segment(&pool->pool, segment, pool->growing_by);
    if (status)
        destroy_segment(pool, segment, pool->growing_by);

    if (status == TPIER_ERR_FULL && pool->growing_by > least_segment(allocation))
        allocation->frugal = true;
    else if (status == TPIER_ERR_FULL)
        allocation->refused_at = pool->retired + 1;
    if (status && status != TPIER_ERR_FULL)
        allocation_finish(allocation, status);
    else
        serve(allocation);
    serve_waiting(pool);
}

/* The size of the segment to add for an allocation, or 0 if there is no room for one. */
static uint64_t growth_for(const struct gpu_pool *pool, const struct allocation *allocation)
{
    uint64_t room = ROUND_UP(pool->pool.limit, GRANULE) - pool->reserved;

    if (least_segment(allocation) > room || allocation->refused_at == pool->retired + 1)
        return 0;
    if (is_large(allocation) || allocation->frugal)
        return least_segment(allocation);
    return MIN(usual_segment(&pool->pool), room);
}

static tpier_status grow(struct gpu_pool *pool, struct allocation *allocation, uint64_t size)
{
    struct segment *segment = calloc(1, sizeof *segment);

    if (!segment)
        return error_no_memory();
    segment->pool = &pool->pool;
    segment->heap = is_large(allocation) ? &segment->own_heap : &pool->pool.heap;
    segment->job = (struct job){ .run = run_grow, .finish = finish_grow, .steps = 1 };
    pool->growing_for = allocation;
    pool->growing_by = size;
    pool->reserved += size;
    lane_submit(&pool->lane, &segment->job);
    return TPIER_OK;
}

/* For an allocation that fits no segment: adds one, or waits for a chance to. */
static tpier_status make_room(struct gpu_pool *pool, struct allocation *allocation)
{
    struct memory *memory = pool->pool.memory;

    if (memory->workers.cancelled)
        return error_set(TPIER_ERR_CONNECTION, "the daemon is stopping");
    if (!pool->growing_for) {
        bool importers_remain = !growth_for(pool, allocation) && retire_segments(pool, NEVER);
        uint64_t growth = growth_for(pool, allocation);

        if (growth)
            return grow(pool, allocation, growth);
        if (!importers_remain || memory->now >= allocation->give_up_at)
            return pool_refuse(&pool->pool, allocation->size,
                               allocation->refused_at ? "the GPU itself is out of memory"
                               : importers_remain     ? "clients still have the rest mapped"
                                                      : "the rest is fragmented");
        memory_sweep_soon(memory);
    }
    TAILQ_INSERT_TAIL(&pool->pool.waiting, allocation, link);
    return TPIER_OK;
}

static void serve(struct allocation *allocation)
{
    struct gpu_pool *pool = gpu_pool_of(allocation->pool);
    tpier_status status = check_alive(pool);

    if (!status)
        status =
            pool_cut_block(&pool->pool, heap_for(allocation), allocation->size, &allocation->block);

    /* Before refusing to grow: slots that channels only keep for reuse may be in the way. */
    if (!status && !allocation->block && !growth_for(pool, allocation)) {
        pool->pool.memory->reclaim(pool->pool.memory);
        status =
            pool_cut_block(&pool->pool, heap_for(allocation), allocation->size, &allocation->block);
    }
    if (!status && !allocation->block) {
        status = make_room(pool, allocation);
        if (!status)
            return;
    }

    if (!status && allocation->zeroed && allocation->size)
        allocation_prepare(allocation, &pool->lane, 1, run_zero);
    else
        allocation_finish(allocation, status);
}

static void allocate(struct allocation *allocation)
{
    allocation->block = NULL;
    allocation->give_up_at = allocation->pool->memory->now + WAIT_FOR_IMPORTERS;
    allocation->refused_at = 0;
    allocation->frugal = false;
    serve(allocation);
}

static bool sweep(struct pool *base)
{
    struct gpu_pool *pool = gpu_pool_of(base);

    serve_waiting(pool);
    return retire_segments(pool, base->memory->now - KEEP_WARM);
}

tpier_status gpu_pool_init(struct gpu_pool *pool, struct memory *memory, int ordinal,
                           const struct gpu_info *info, uint64_t limit)
{
    static const struct pool_ops ops = { .allocate = allocate, .sweep = sweep };

    *pool = (struct gpu_pool){
        .pool = {
            .ops = &ops,
            .memory = memory,
            .gpu = info->uuid,
            .limit = limit ? limit : info->memory / 2,
        },
        .info = *info,
        .ordinal = ordinal,
    };
    memcpy(pool->pool.name, uuid_name(info->uuid).text, sizeof pool->pool.name);
    TAILQ_INIT(&pool->pool.waiting);
    return lane_start(&pool->lane, &memory->workers, 1);
}

void gpu_pool_cancel(struct gpu_pool *pool)
{
    struct allocation *allocation;
    struct allocation *next;

    TAILQ_FOREACH_SAFE(allocation, &pool->pool.waiting, link, next)
        allocation_finish(allocation, error_set(TPIER_ERR_CONNECTION, "the daemon is stopping"));
    TAILQ_INIT(&pool->pool.waiting);
}

void gpu_pool_deinit(struct gpu_pool *pool)
{
    struct segment *segment;
    struct segment *next;

    lane_stop(&pool->lane);
    device_engine_free(pool->engine);

    /* Clients may still have these open, so their memory is left to go with the process. */
    LIST_FOREACH_SAFE(segment, &pool->pool.segments, link, next) {
        pool_remove_segment(segment);
        free(segment);
    }
}
