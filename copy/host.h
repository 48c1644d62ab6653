/*
 * Runs copies on the CPU. A copy is cut into tiles of its plan's last two dimensions, and runs of
 * tiles make steps. Steps are independent: any thread may run any of them, in any order.
 */
#pragma once

#include "copy/plan.h"
#include "copy/tile.h"

struct host_copy {
    struct copy_plan plan;
    tile_kernel kernel;
    void (*fence)(void); /* set when stores are streamed */
    int64_t tile_rows;
    int64_t tile_columns;
    int64_t tiles;
    int64_t tiles_per_step;
    int64_t steps;
};

/* The fastest kernels that this CPU runs. */
const struct tile_kernels *tile_kernels_best(void);

void host_copy_init(struct host_copy *copy, const struct copy_layout *layout,
                    const struct tile_kernels *kernels);
void host_copy_step(const struct host_copy *copy, int64_t step);

enum {
    HOST_COPY_ALL_CPUS = 0
};

/* Runs a whole copy on this thread and, if it is large, on others that last for the call. */
void host_copy_run(const struct copy_layout *layout, unsigned max_threads);
