/* Every check program links runner.c, which runs its suite and reports each test in TAP. */
#pragma once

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

/* Whether TPIER_TEST_GPU asks for the real driver, instead of the simulator. */
bool on_real_gpu(void);

/* A seeded generator, so that a failure repeats. TPIER_TEST_SEED varies the sequence. */
struct random {
    uint64_t state;
};

struct random random_seeded(uint64_t stream);
uint64_t random_next(struct random *random);
int64_t random_between(struct random *random, int64_t least, int64_t most);
void random_fill(struct random *random, void *data, size_t size);
