/*
 * Stream capture. Captured work is counted and dropped: a graph cannot be launched. What matters
 * here is which calls a capture forbids, and which of them invalidate it.
 */
#pragma once

#include "tests/sim/driver/context.h"

struct capture {
    LIST_ENTRY(capture) link;
    CUstream stream;
    CUstreamCaptureMode mode;
    pthread_t thread;
    size_t n_nodes;
    bool is_invalidated;
};

/*
 * Each of these gives the error for a kind of call, if a capture forbids it, and then invalidates
 * that capture.
 */

/* A "potentially unsafe" call, which the modes of the captures and of this thread may allow. */
CUresult capture_check_unsafe_call(void);

/* A call that concerns all of a context's streams. No mode allows it. */
CUresult capture_check_context_call(CUcontext context);

/* Any use of a stream. That of the legacy stream involves the blocking ones. */
CUresult capture_check_stream_use(CUstream stream);

/* Waiting for a stream, or querying it. */
CUresult capture_check_stream_wait(CUstream stream);

/* For a stream that is destroyed. */
void capture_abandon(CUstream stream);
