/*
 * What every call of the simulator shares. One lock guards all of the state; a call gives it up
 * only in sim_wait(), and a stream's thread only while it runs a piece of work.
 */
#pragma once

#include "tests/sim/calls.h"

#include <pthread.h>

/* sim_MemAlloc is cuMemAlloc. The Toolkit's typedefs hold each to the signature of its version. */
#define DECLARE_SIMULATED_CALL(name, version) __typeof__(*(PFN_cu##name##_v##version)0) sim_##name;
SIMULATED_CALLS(DECLARE_SIMULATED_CALL)

/* Fills memory that nothing has written yet. */
#define DIRT 0xa5

/* Each includes those before it. */
enum precondition {
    NEEDS_INIT,
    NEEDS_NO_FAULT,
    NEEDS_CONTEXT,
    NEEDS_SAFETY,     /* it is "potentially unsafe" during a capture */
    NEEDS_NO_CAPTURE, /* in the context, all of whose work it may wait for */
};

/* Returns from the call unless its precondition holds, and keeps the lock until it does return. */
#define SIM_ENTER(precondition)                                                           \
    __attribute__((cleanup(sim_leave))) const CUresult refusal = sim_enter(precondition); \
    if (refusal)                                                                          \
    return refusal

CUresult sim_enter(enum precondition precondition);
void sim_leave(const CUresult *refusal);

void sim_lock(void);
void sim_unlock(void);
void sim_wait(pthread_cond_t *condition);

/* The first failure of any queued work. It lasts as long as the process. */
extern CUresult sticky_fault;

/* For undefined behaviour, and for failures of the simulator itself, which no test should miss. */
PRINTF_LIKE(1, 2) _Noreturn void sim_abort(const char *format, ...);

/* Zeroed memory for the simulator's own records. Never NULL. */
void *sim_new(size_t size);
