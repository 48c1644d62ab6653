/* What a process has, by the kernel's account. */
#pragma once

#include <stdint.h>
#include <sys/types.h>

/* Segments come and go with the tensors in them, so they would hide a trend in the other counts. */
enum gauge {
    GAUGE_HEAP,
    GAUGE_ANONYMOUS,   /* resident bytes */
    GAUGE_DESCRIPTORS, /* but for segments' */
    GAUGE_MAPPINGS,    /* likewise */
    GAUGE_SEGMENTS,    /* their descriptors and mappings */
    GAUGE_THREADS,
    GAUGES
};

struct reading {
    uint64_t gauges[GAUGES];
};

/* Leaves the heap at 0, since only the process itself knows that. */
struct reading read_gauges(pid_t pid);

/* The pages in the segments of host memory that it has open. */
uint64_t read_shared_bytes(pid_t pid);
