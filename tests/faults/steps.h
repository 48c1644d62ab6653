/* Running something with its first step failed, then its second, and so on; and finding leaks. */
#pragma once

#include "tests/faults/faults.h"
#include "tests/support/daemon.h"

#include <unistd.h>

enum side {
    IN_LIBRARY,
    IN_DAEMON,
};

#define expect(condition) ((condition) ? (void)0 : disappoint(#condition))
_Noreturn void disappoint(const char *condition);

#define expect_soon(condition)                 \
    for (int tries = 0; !(condition); tries++) \
    pause_or_disappoint(tries, #condition)
void pause_or_disappoint(int tries, const char *condition);

/*
 * Repeats `run`, which arms and disarms the fault, until that is not met. With IN_DAEMON, any
 * daemon that the test starts from now on is the one with the wrappers.
 */
void fail_every_step(const char *name, enum side side, void (*run)(const void *context),
                     const void *context);

/* Skips the test unless it can have such memory, and has the time for it. */
void prepare_device(DLDevice device);

void fault_arm(void);
void fault_disarm(void);

/* The call that has been failed in this run, or "". */
const char *failed_call(void);
const char *failed_calls_cause(void);

/* A failure must come of the fault, with a message, and not of a wait that ran out. */
tpier_status expect_clean(tpier_status status);

/* Runs a client in a new process, so that what the library does only once fails too. */
void run_client(void (*play)(const void *context), const void *context);

/* For that process or its child, once it has released everything. Pauses its faults. */
void expect_client_has_nothing_left(void);

/* Not the segments, nor others that it keeps for a while, or for good. */
int count_daemons_files(pid_t daemon);

/* Those that it keeps are each both open and mapped, where a leak would be only one. */
bool segments_are_whole(pid_t daemon);

int count_mappings(pid_t pid, const char *name);
