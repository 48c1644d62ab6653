/* Only a process itself can tell how much it has allocated and not freed. */
#pragma once

#include <stdint.h>

/* If this names a socket when a program starts, each byte on it is answered with heap_in_use(). */
#define HEAP_PROBE_VARIABLE "TPIER_TEST_HEAP_PROBE"

/* What glibc keeps in its caches for each thread counts as in use, so this turns them off. */
#define EXACT_HEAP_TUNABLES "glibc.malloc.tcache_count=0"

uint64_t heap_in_use(void);
