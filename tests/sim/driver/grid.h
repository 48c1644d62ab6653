/* Runs a kernel on the CPU. The kernels' C++ includes this file too. */
#pragma once

#include "copy/kernels.h"

#include <cuda.h>
#include <stddef.h>

struct kernel {
    const char *name;
    void (*run_thread)(const struct kernel_args *args);
};

extern const struct kernel kernels[];
extern const size_t kernel_count;

/* Device addresses that a kernel may use, and the bytes behind them. */
struct window {
    uint64_t address;
    uint64_t size;
    uint8_t *bytes;
};

struct grid {
    const struct kernel *kernel;
    unsigned blocks;
    unsigned threads;
    struct window windows[2];
    struct kernel_args args;
};

/* Runs every block, or stops after one that faults. Grids take turns. */
CUresult grid_run(const struct grid *grid);

/* The rest is for the running kernel. */
struct grid_state {
    struct grid grid;
    unsigned block;
    unsigned thread;
};

extern __attribute__((visibility("hidden"))) struct grid_state grid_state;

void grid_barrier(void);

/* Fails the grid, and gives the access somewhere harmless to land. */
__attribute__((cold)) void *grid_fault(CUresult fault);
