#include "gpu/context.h"

static _Thread_local CUstreamCaptureMode callers_mode;

tpier_status context_enter(const struct gpu *gpu)
{
    tpier_status status = driver_load()
                              ?: driver_check(cuda_driver.CtxPushCurrent(gpu->context),
                                              "cannot use the GPU's context");

    if (status)
        return status;

    /* In any other mode, allocating or waiting for an event can invalidate a program's capture. */
    callers_mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    cuda_driver.ThreadExchangeStreamCaptureMode(&callers_mode);
    return TPIER_OK;
}

CUresult context_leave(CUresult result)
{
    CUcontext popped;

    cuda_driver.ThreadExchangeStreamCaptureMode(&callers_mode);
    cuda_driver.CtxPopCurrent(&popped);
    return result;
}
