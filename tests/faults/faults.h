/*
 * Makes the Nth allocation, system call or CUDA call of a program fail, once. The program is linked
 * with --wrap for each call, so this reaches our own code and not libuv's or libc's.
 *
 * Calls that give something up, such as close() and cuMemFree(), are never failed.
 */
#pragma once

#include <stdatomic.h>

/* A daemon maps its own from the file that this variable names. */
#define FAULT_FILE_VARIABLE "TPIER_TEST_FAULT_FILE"

struct fault {
    atomic_int countdown; /* the call that takes it from 1 to 0 fails */
    char failed_call[32];
};

/* This process's. */
extern struct fault *own_fault;

/* Makes the file if need be. Aborts on failure. */
struct fault *fault_map(const char *path);
