/*
 * One GPU's memory. One thread makes all of its CUDA calls, and the first makes its context.
 *
 * The driver takes memory back only in whole segments, so a large block has one to itself: a small
 * block beside it would keep all of it.
 *
 * Freeing a segment that another process has open is undefined. So an empty segment stays, and
 * counts against the limit, until every importer has said that it closed it, or has died.
 */
#pragma once

#include "copy/device.h"
#include "daemon/memory.h"

struct gpu_pool {
    struct pool pool;
    struct gpu_info info;
    int ordinal;
    struct lane lane;
    uint64_t reserved; /* bytes in segments */
    uint64_t retired;  /* segments, ever */
    struct allocation *growing_for;
    uint64_t growing_by;

    /* These belong to the lane's thread. */
    struct gpu *gpu;
    struct device_engine *engine;

    atomic_bool lost; /* a sticky error has ended the context; `cause` is written first */
    struct error cause;
};

static inline struct gpu_pool *gpu_pool_of(struct pool *pool)
{
    return CONTAINER_OF(pool, struct gpu_pool, pool);
}

/* A limit of 0 means half of the GPU's memory. */
MUST_USE tpier_status gpu_pool_init(struct gpu_pool *pool, struct memory *memory, int ordinal,
                                    const struct gpu_info *info, uint64_t limit);

/* Fails the allocations that wait. */
void gpu_pool_cancel(struct gpu_pool *pool);

/* There must be no blocks and no jobs. */
void gpu_pool_deinit(struct gpu_pool *pool);

/* Runs a batch's next step. Only on the pool's lane, from a job with as many steps as the batch. */
MUST_USE tpier_status gpu_pool_step(struct gpu_pool *pool, struct device_batch *batch);
