/* Every check program links runner.c, which runs its suite and reports each test in TAP. */
#pragma once

#include "tests/support/random.h"

#include <check.h>
#include <stdbool.h>
#include <stdint.h>

/* Each program defines this. */
void add_tests(TCase *tests);

/* Ends the test as skipped. */
#define SKIP_PREFIX "skipped: "
#define skip_test(reason) ck_abort_msg(SKIP_PREFIX "%s", reason)

/* Tests that need gigabytes or minutes run only when TPIER_TEST_SLOW is set. */
void require_slow(void);

/*
 * The absolute path of a file of the build, such as "daemon/tpierd". It is sought from this
 * program's own place, so that a build may be moved. The result is never freed.
 */
const char *find_built(const char *name);

/* Whether TPIER_TEST_GPU asks for the real driver, instead of the simulator. */
bool on_real_gpu(void);

/* For hot loops, since ck_assert() writes to a file even when it passes. */
#define require(condition) ((condition) ? (void)0 : (void)ck_abort_msg("not so: %s", #condition))
