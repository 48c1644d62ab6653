/* Making a driver call in a GPU's context, and leaving the calling thread as it was. */
#pragma once

#include "gpu/driver.h"
#include "gpu/gpu.h"

struct gpu {
    CUdevice device;
    CUcontext context;
};

/* These do not nest. Leaving passes a result on. */
MUST_USE tpier_status context_enter(const struct gpu *gpu);
CUresult context_leave(CUresult result);

/* For giving something up, which nobody can repeat later: it outwaits a brief lack of memory. */
MUST_USE bool context_enter_insistently(const struct gpu *gpu);

/* Evaluates `call` with the GPU's context current, and gives a status. */
#define IN_CONTEXT(gpu, call, doing) \
    (context_enter(gpu) ?: driver_check(context_leave(call), doing))

/* For destructors: a failure means that the context is lost, and what it held with it. */
#define IN_CONTEXT_QUIETLY(gpu, call) \
    ((void)(!context_enter_insistently(gpu) || context_leave(call)))
