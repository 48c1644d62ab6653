/* The driver calls that the simulator serves beyond the product's DRIVER_CALLS. */
#pragma once

#include "gpu/driver.h"

/* What a test needs to play the part of a framework. */
#define FRAMEWORK_CALLS(X)       \
    X(CtxGetCurrent, 4000)       \
    X(CtxSetCurrent, 4000)       \
    X(MemGetInfo, 3020)          \
    X(MemHostGetFlags, 2030)     \
    X(MemcpyHtoD, 3020)          \
    X(MemcpyDtoH, 3020)          \
    X(StreamQuery, 2000)         \
    X(StreamWaitEvent, 3020)     \
    X(StreamBeginCapture, 10010) \
    X(StreamEndCapture, 10000)   \
    X(GraphGetNodes, 10000)      \
    X(LaunchHostFunc, 10000)

#define SIMULATED_CALLS(X) DRIVER_CALLS(X) FRAMEWORK_CALLS(X)
