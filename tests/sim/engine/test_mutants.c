/* The simulator must notice broken kernels: each copy here passes as written, and fails mutated. */
#include "tests/sim/engine/rig.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>

static const struct recipe transpose = { 1, .dims = { DIM(112, 160, 1), DIM(112, 1, 112) } };
static const struct recipe odd_transpose = { 4, .dims = { DIM(37, 70, 1), DIM(41, 1, 37) } };
static const struct recipe image = { 1, .dims = { DIM(3, 1600, 1), DIM(1600, 1, 3) } };
static const struct recipe steps = { 1, .dims = { DIM(1020, 3, 2) } };

static const struct trial {
    const char *mutant;
    enum outcome outcome; /* with the mutant */
    const struct recipe *recipe;
} trials[] = {
    { "transpose_barrier", WRONG_BYTES, &transpose },
    { "transpose_bound", DEVICE_FAULT, &transpose },
    { "lines_barrier", DEVICE_FAULT, &odd_transpose },
    { "image_barrier", WRONG_BYTES, &odd_transpose },
    { "source_bound", DEVICE_FAULT, &odd_transpose },
    { "row_bound", WRONG_BYTES, &odd_transpose },
    { "channels_bound", DEVICE_FAULT, &image },
    { "strided_bound", WRONG_BYTES, &steps },
};

static enum outcome run_trial(const struct trial *trial)
{
    struct rig rig;

    rig_init(&rig, 0);

    const enum outcome outcome = rig_run_recipe(&rig, trial->recipe, COPY_WITHIN_DEVICE);
    rig_deinit(&rig);
    return outcome;
}

START_TEST(real_kernels_pass)
{
    ck_assert_int_eq(run_trial(&trials[_i]), CORRECT);
}
END_TEST

START_TEST(mutant_fails)
{
    char path[PATH_MAX];

    if (on_real_gpu())
        skip_test("the mutants are built for the simulator");
    snprintf(path, sizeof path, "tests/sim/%s.so", trials[_i].mutant);
    ck_assert_msg(dlopen(find_built(path), RTLD_NOW), "%s", dlerror());
    ck_assert_int_eq(run_trial(&trials[_i]), trials[_i].outcome);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, real_kernels_pass, 0, ARRAY_SIZE(trials));
    tcase_add_loop_test(tests, mutant_fails, 0, ARRAY_SIZE(trials));
}
