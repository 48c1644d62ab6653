/* GPU work that stays queued for as long as a test likes, and processes that die slowly. */
#pragma once

#include "tests/support/daemon.h"

#include <semaphore.h>

#define PINNED ((DLDevice){ kDLCUDAHost, 0 })

/*
 * Sends SIGKILL, and leaves the child as a driver that is slow to clean up would: its sockets have
 * closed, but its process has not ended. It must have called child_prepare_to_linger(). Gives what
 * child_finish_dying() takes. Skips the test where ptrace() is refused.
 */
void child_prepare_to_linger(const struct child *child);
pid_t child_kill_slowly(const struct child *child);
void child_finish_dying(struct child *child, pid_t lingering);

#ifdef CUDA_SIM_DIR
#include "tests/sim/framework.h"

/* A stream of the current context, on which nothing runs until gate_open(). It must not move. */
struct gate {
    sem_t opened;
    CUstream stream;
};

void gate_close(struct gate *gate);
void gate_open(struct gate *gate);

/* Whether the current context takes an address for pinned memory. */
bool driver_sees_pinned(const void *address);
#endif
