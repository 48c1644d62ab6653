#pragma once

#include "tests/sim/driver/memory.h"

/* Before a free: aborts if another process has the memory open, and stops any from opening it. */
void ipc_withdraw(const struct allocation *allocation);
