/* Runs samples through a device engine, and compares every byte of their destinations' buffers. */
#pragma once

#include "tests/sim/engine/samples.h"
#include "tests/sim/framework.h"

struct rig {
    struct gpu *gpu;
    struct device_engine *engine;
    struct random random;

    /* Of the last run. The tally is the engine's work alone, and all zeros on a real GPU. */
    struct tally tally;
    int64_t steps;

    void (*between_steps)(struct rig *rig); /* optional */
};

enum outcome {
    CORRECT,
    WRONG_BYTES,
    DEVICE_FAULT,
};

/* Selects the driver. */
void rig_init(struct rig *rig, uint64_t seed);
void rig_deinit(struct rig *rig);

/* As one batch. Only a sample that runs alone may be far. */
enum outcome rig_run(struct rig *rig, const struct sample *samples, size_t count);
enum outcome rig_run_recipe(struct rig *rig, const struct recipe *recipe, enum copy_route route);

uint64_t tally_launches(const struct tally *tally);
const char *kernel_name(enum kernel_id id);
