/* The simulated machine, as the environment describes it at cuInit. */
#pragma once

#include <stdint.h>

enum {
    MAX_DEVICES = 16
};

struct settings {
    int visible_count;
    int visible[MAX_DEVICES]; /* each ordinal's index in the machine, which all processes share */
    uint64_t memory;          /* of each device */
    int64_t delay;            /* nanoseconds from queueing work to running it */
    uint64_t failing_launch;  /* counts from 1; 0 is none */
};

extern struct settings settings;

void settings_read(void);
