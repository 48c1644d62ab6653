/* An event is the ticket of its latest record. */
#include "tests/sim/driver/capture.h"
#include "tests/sim/driver/settings.h"
#include "tests/sim/driver/stream.h"

#include <stdlib.h>

struct CUevent_st {
    struct resource resource;
    work_ticket record;
    bool covers_context; /* all of its work up to that ticket */
};

static void destroy_event(struct resource *resource)
{
    free(resource);
}

static const struct resource_type event_type = { destroy_event };

CUresult sim_EventCreate(CUevent *event, unsigned flags)
{
    SIM_ENTER(NEEDS_CONTEXT);
    if (flags & CU_EVENT_INTERPROCESS && flags & CU_EVENT_DISABLE_TIMING)
        return CUDA_ERROR_NOT_SUPPORTED;
    if (flags & ~(unsigned)(CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING))
        return CUDA_ERROR_INVALID_VALUE;
    *event = sim_new(sizeof **event);
    resource_adopt(&(*event)->resource, context_current(), &event_type);
    return CUDA_SUCCESS;
}

CUresult sim_EventDestroy(CUevent event)
{
    SIM_ENTER(NEEDS_NO_FAULT);
    if (!resource_exists(event, &event_type))
        return CUDA_ERROR_INVALID_HANDLE;
    resource_destroy(&event->resource);
    return CUDA_SUCCESS;
}

CUresult sim_EventRecord(CUevent event, CUstream stream)
{
    SIM_ENTER(NEEDS_NO_FAULT);

    CUresult result = stream_resolve(&stream);
    if (result)
        return result;
    if (!resource_exists(event, &event_type) || event->resource.context != stream->resource.context)
        return CUDA_ERROR_INVALID_HANDLE;
    if (stream->capture)
        return CUDA_ERROR_NOT_SUPPORTED;
    event->record = stream_mark(stream);
    event->covers_context = false;
    return CUDA_SUCCESS;
}

CUresult sim_CtxRecordEvent(CUcontext context, CUevent event)
{
    SIM_ENTER(NEEDS_NO_FAULT);
    if (!resource_exists(event, &event_type) || event->resource.context != context)
        return CUDA_ERROR_INVALID_HANDLE;

    CUresult result = capture_check_context_call(context);
    if (result || settings_skips("cuCtxRecordEvent"))
        return result;
    event->record = queue_last_ticket();
    event->covers_context = true;
    return CUDA_SUCCESS;
}

CUresult sim_StreamWaitEvent(CUstream stream, CUevent event, unsigned flags)
{
    SIM_ENTER(NEEDS_NO_FAULT);

    CUresult result = stream_resolve(&stream);
    if (result)
        return result;
    if (!resource_exists(event, &event_type))
        return CUDA_ERROR_INVALID_HANDLE;
    if (flags || stream->capture || event->covers_context)
        return CUDA_ERROR_NOT_SUPPORTED;
    if (settings_skips("cuStreamWaitEvent"))
        return CUDA_SUCCESS;

    struct work *wait = sim_new(sizeof *wait);
    wait->after = event->record;
    stream_submit(stream, wait);
    return CUDA_SUCCESS;
}

static bool is_pending(CUevent event)
{
    return event->covers_context ? queue_has_work_up_to(event->resource.context, event->record)
                                 : queue_has(event->record);
}

CUresult sim_EventQuery(CUevent event)
{
    SIM_ENTER(NEEDS_NO_FAULT);
    if (!resource_exists(event, &event_type))
        return CUDA_ERROR_INVALID_HANDLE;
    return capture_check_unsafe_call() ?: is_pending(event) ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult sim_EventSynchronize(CUevent event)
{
    SIM_ENTER(NEEDS_NO_FAULT);
    if (!resource_exists(event, &event_type))
        return CUDA_ERROR_INVALID_HANDLE;

    CUresult result = capture_check_unsafe_call();
    if (result || settings_skips("cuEventSynchronize"))
        return result;
    if (event->covers_context)
        queue_wait_up_to(event->resource.context, event->record);
    else
        queue_wait_for(event->record);
    return sticky_fault;
}
