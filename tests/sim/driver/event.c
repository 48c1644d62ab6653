/* An event is the ticket of its latest record. */
#include "tests/sim/driver/stream.h"

#include <stdlib.h>

struct CUevent_st {
    struct resource resource;
    work_ticket record;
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
    event->record = stream_mark(stream);
    return CUDA_SUCCESS;
}

CUresult sim_EventQuery(CUevent event)
{
    SIM_ENTER(NEEDS_NO_FAULT);
    if (!resource_exists(event, &event_type))
        return CUDA_ERROR_INVALID_HANDLE;
    return queue_has(event->record) ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult sim_EventSynchronize(CUevent event)
{
    SIM_ENTER(NEEDS_NO_FAULT);
    if (!resource_exists(event, &event_type))
        return CUDA_ERROR_INVALID_HANDLE;
    queue_wait_for(event->record);
    return sticky_fault;
}
