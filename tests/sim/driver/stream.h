/* Streams. Each has a thread that runs its work. */
#pragma once

#include "tests/sim/driver/queue.h"

enum stream_kind {
    STREAM_LEGACY,
    STREAM_BLOCKING, /* takes turns with the legacy stream */
    STREAM_NON_BLOCKING,
};

struct CUstream_st {
    struct resource resource;
    enum stream_kind kind;
    uint64_t default_of;     /* the thread whose default stream it is, or 0 */
    struct capture *capture; /* or NULL */
    bool destroyed;          /* its thread finishes the work, and then frees it */
    pthread_cond_t changed;
};

CUstream stream_new(CUcontext context, enum stream_kind kind);

/* Checks a caller's handle, and replaces those that stand for a default stream. */
CUresult stream_find(CUstream *stream);

/* The same, for a stream that is about to be used, which a capture may forbid. */
CUresult stream_resolve(CUstream *stream);

/* The same, for a stream that must be the current context's. */
CUresult stream_resolve_current(CUstream *stream);

/* Takes ownership of the work. If it is captured, its ticket counts as finished. */
work_ticket stream_submit(CUstream stream, struct work *work);

/* The ticket finishes once everything before it in the stream has. */
work_ticket stream_mark(CUstream stream);

bool stream_owns_this_thread(void);
