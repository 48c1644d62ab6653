#pragma once

#include "client/lib/tensor.h"

/* Runs a checked copy in this process, for memory that the daemon cannot reach. */
MUST_USE tpier_status local_copy(const tpier_tensor *dst, const tpier_tensor *src);
