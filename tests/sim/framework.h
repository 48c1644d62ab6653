/* For tests that choose a driver, or that call it directly as a framework would. */
#pragma once

#include "tests/sim/calls.h"
#include "tests/sim/tally.h"

/*
 * Makes this process's later dlopen("libcuda.so.1") find the simulator, unless on_real_gpu(). A
 * program that the test executes needs CUDA_SIM_DIR in its LD_LIBRARY_PATH instead.
 */
void select_driver(void);

struct framework_driver {
    PFN_cuGetProcAddress_v12000 GetProcAddress;
    SIMULATED_CALLS(DECLARE_DRIVER_CALL)
};

extern struct framework_driver cu;

/* Selects the driver and fills `cu`, but does not call cuInit. */
void framework_load(void);

/* The same; then calls cuInit, and makes a device's primary context current. */
CUcontext framework_start(int ordinal);

/* The selected driver's. NULL on a real GPU. */
struct tally *framework_tally(void);

#define assert_cuda(call) ck_assert_int_eq(call, CUDA_SUCCESS)
