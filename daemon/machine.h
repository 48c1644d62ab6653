/* What this machine, and the limits set on this process, allow. */
#pragma once

#include <stdint.h>

/* The least of physical memory and the limits of this process's cgroup and its ancestors. */
uint64_t machine_memory(void);

/* Lifts the choice of CPUs, threads and GPUs, and the soft limits that this process inherited. */
void machine_unconfine(void);

/* Raises the limit on file descriptors as far as it goes, and returns it. */
uint64_t machine_raise_fd_limit(void);
