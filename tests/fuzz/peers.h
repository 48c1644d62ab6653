#pragma once

#include "tests/fuzz/steps.h"

/*
 * Starts the daemon's core, has four clients take the steps, and ends it. All that it says must
 * decode, and its accounts must end at zero.
 */
void run_core(struct reader steps);
