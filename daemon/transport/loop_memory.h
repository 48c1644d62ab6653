/*
 * libuv aborts if it cannot grow its table of descriptors. So the memory for that is set aside
 * beforehand, when the lack of it is still an error that can be handled.
 */
#pragma once

#include "util/error.h"

/* Comes before any call of libuv's. */
void loop_memory_init(void);
void loop_memory_deinit(void);

/* Comes before the loop starts to poll a descriptor up to `fd`. */
MUST_USE tpier_status loop_memory_reserve(int fd);
