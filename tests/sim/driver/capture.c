#include "tests/sim/driver/capture.h"

#include "tests/sim/driver/settings.h"
#include "tests/sim/driver/stream.h"

#include <stdlib.h>

struct CUgraph_st {
    struct resource resource;
    size_t n_nodes;
};

static LIST_HEAD(, capture) captures;
static _Thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

static void destroy_graph(struct resource *resource)
{
    free(resource);
}

static const struct resource_type graph_type = { destroy_graph };

static bool is_this_threads(const struct capture *capture)
{
    return pthread_equal(capture->thread, pthread_self());
}

static bool forbids_unsafe_call(const struct capture *capture, CUcontext unused)
{
    (void)unused;
    if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED)
        return false;
    if (is_this_threads(capture))
        return capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    return thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL && capture->mode == thread_mode;
}

static bool is_in(const struct capture *capture, CUcontext context)
{
    return capture->stream->resource.context == context;
}

static bool is_blocking_in(const struct capture *capture, CUcontext context)
{
    return is_in(capture, context) && capture->stream->kind == STREAM_BLOCKING;
}

static CUresult invalidate(bool (*conflicts)(const struct capture *, CUcontext), CUcontext context,
                           CUresult error)
{
    struct capture *capture;
    CUresult result = CUDA_SUCCESS;

    LIST_FOREACH(capture, &captures, link) {
        if (conflicts(capture, context)) {
            capture->is_invalidated = true;
            result = error;
        }
    }
    return result;
}

CUresult capture_check_unsafe_call(void)
{
    return invalidate(forbids_unsafe_call, NULL, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

CUresult capture_check_context_call(CUcontext context)
{
    return invalidate(is_in, context, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

CUresult capture_check_stream_use(CUstream stream)
{
    if (stream->kind == STREAM_LEGACY)
        return invalidate(is_blocking_in, stream->resource.context,
                          CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    return stream->capture && stream->capture->is_invalidated
               ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
               : CUDA_SUCCESS;
}

CUresult capture_check_stream_wait(CUstream stream)
{
    if (!stream->capture)
        return capture_check_unsafe_call();
    stream->capture->is_invalidated = true;
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

void capture_abandon(CUstream stream)
{
    if (!stream->capture)
        return;
    LIST_REMOVE(stream->capture, link);
    free(stream->capture);
    stream->capture = NULL;
}

CUresult sim_ThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
    SIM_ENTER(NEEDS_INIT);
    if (*mode > CU_STREAM_CAPTURE_MODE_RELAXED)
        return CUDA_ERROR_INVALID_VALUE;

    const CUstreamCaptureMode previous = thread_mode;
    if (!settings_skips("cuThreadExchangeStreamCaptureMode"))
        thread_mode = *mode;
    *mode = previous;
    return CUDA_SUCCESS;
}

CUresult sim_StreamBeginCapture(CUstream stream, CUstreamCaptureMode mode)
{
    SIM_ENTER(NEEDS_NO_FAULT);

    CUresult result = stream_find(&stream);
    if (result)
        return result;
    if (mode > CU_STREAM_CAPTURE_MODE_RELAXED)
        return CUDA_ERROR_INVALID_VALUE;
    if (stream->kind == STREAM_LEGACY)
        return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    if (stream->capture)
        return CUDA_ERROR_ILLEGAL_STATE;

    stream->capture = sim_new(sizeof *stream->capture);
    *stream->capture = (struct capture){ .stream = stream, .mode = mode, .thread = pthread_self() };
    LIST_INSERT_HEAD(&captures, stream->capture, link);
    return CUDA_SUCCESS;
}

CUresult sim_StreamEndCapture(CUstream stream, CUgraph *graph)
{
    SIM_ENTER(NEEDS_NO_FAULT);

    CUresult result = stream_find(&stream);
    if (result)
        return result;

    const struct capture *capture = stream->capture;
    if (!capture)
        return CUDA_ERROR_ILLEGAL_STATE;

    *graph = NULL;
    if (capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED && !is_this_threads(capture)) {
        result = CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD;
    } else if (capture->is_invalidated) {
        result = CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    } else {
        *graph = sim_new(sizeof **graph);
        (*graph)->n_nodes = capture->n_nodes;
        resource_adopt(&(*graph)->resource, stream->resource.context, &graph_type);
    }
    capture_abandon(stream);
    return result;
}

CUresult sim_StreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status)
{
    SIM_ENTER(NEEDS_NO_FAULT);

    const struct capture *capture;
    CUresult result = stream_find(&stream);
    if (result)
        return result;

    *status = CU_STREAM_CAPTURE_STATUS_NONE;
    if (settings_skips("cuStreamIsCapturing"))
        return CUDA_SUCCESS;
    LIST_FOREACH(capture, &captures, link)
        if (stream->kind == STREAM_LEGACY && is_blocking_in(capture, stream->resource.context))
            return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
    if (stream->capture)
        *status = stream->capture->is_invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                                  : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    return CUDA_SUCCESS;
}

/* It only counts them. */
CUresult sim_GraphGetNodes(CUgraph graph, CUgraphNode *nodes, size_t *count)
{
    SIM_ENTER(NEEDS_NO_FAULT);
    if (!resource_exists(graph, &graph_type))
        return CUDA_ERROR_INVALID_VALUE;
    if (nodes)
        return CUDA_ERROR_NOT_SUPPORTED;
    *count = graph->n_nodes;
    return CUDA_SUCCESS;
}
