/* The limits of control groups, of version 1 or 2. */
#pragma once

#include <stdint.h>

#define CGROUP_MEMBERSHIP "/proc/self/cgroup"
#define CGROUP_ROOT "/sys/fs/cgroup"

/*
 * Each gives the tightest limit of the groups that the file `membership` lists, mounted under
 * `root`, and of their ancestors. With no limit that is UINT64_MAX.
 */
uint64_t cgroup_memory_limit(const char *membership, const char *root);
uint64_t cgroup_cpu_limit(const char *membership, const char *root); /* CPUs, rounded up */
