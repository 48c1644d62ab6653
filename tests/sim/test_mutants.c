/* The simulator must notice broken kernels: each copy here passes as written, and fails mutated. */
#include "copy/device.h"
#include "copy/device_plan.h"
#include "tests/sim/framework.h"
#include "tests/support/runner.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    RANK = 3,
    MARGIN = 256, /* guard bytes before and after each side; there are more between dst's rows */
    MORE_TILES_THAN_BLOCKS = 33000,
};

enum outcome {
    CORRECT,
    WRONG_BYTES,
    DEVICE_FAULT,
};

static const struct trial {
    const char *mutant;
    enum outcome outcome; /* with the mutant */
    enum kernel_kind kind;
    struct copy_dim dims[RANK];
} trials[] = {
    { "first_barrier",
      WRONG_BYTES,
      KERNEL_TRANSPOSE,
      { { 1, 0, 0 }, { 37, 70, 1 }, { 41, 1, 37 } } },
    { "second_barrier",
      WRONG_BYTES,
      KERNEL_TRANSPOSE,
      { { MORE_TILES_THAN_BLOCKS, 73, 64 }, { 8, 9, 1 }, { 8, 1, 8 } } },
    { "rows_bound", WRONG_BYTES, KERNEL_ROWS, { { 1, 0, 0 }, { 5, 67, 51 }, { 45, 1, 1 } } },
    { "transpose_bound",
      WRONG_BYTES,
      KERNEL_TRANSPOSE,
      { { 1, 0, 0 }, { 37, 70, 1 }, { 41, 1, 37 } } },
    { "general_bound", DEVICE_FAULT, KERNEL_GENERAL, { { 1, 0, 0 }, { 1, 0, 0 }, { 1000, 3, 2 } } },
};

/* Room for either side of the copy, with its margins. */
static size_t room_for(const struct copy_dim *dims)
{
    int64_t size = MARGIN + 1 + MARGIN;

    for (int i = 0; i < RANK; i++)
        size += (dims[i].extent - 1) * MAX(dims[i].dst, dims[i].src);
    return (size_t)size;
}

static void copy_by_hand(uint8_t *dst, const uint8_t *src, const struct copy_dim *dims)
{
    for (int64_t i = 0; i < dims[0].extent; i++)
        for (int64_t j = 0; j < dims[1].extent; j++)
            for (int64_t k = 0; k < dims[2].extent; k++)
                dst[i * dims[0].dst + j * dims[1].dst + k * dims[2].dst] =
                    src[i * dims[0].src + j * dims[1].src + k * dims[2].src];
}

static void transfer(struct device_engine *engine, enum copy_route route, uint64_t dst,
                     uint64_t src, size_t size)
{
    const struct copy_layout layout = {
        .dst = dst, .src = src, .rank = 1, .dims = { { (int64_t)size, 1, 1 } }
    };

    ck_assert_int_eq(device_engine_copy(engine, &layout, route), TPIER_OK);
}

/* Copies from the second half of `memory` to the first, by way of the device. */
static bool copy_on_device(uint8_t *memory, size_t half, const struct trial *trial)
{
    struct gpu *gpu;
    struct device_engine *engine;
    uint64_t device;

    ck_assert_int_eq(gpu_open(0, &gpu), TPIER_OK);
    ck_assert_int_eq(device_engine_new(gpu, &engine), TPIER_OK);
    ck_assert_int_eq(gpu_memory_alloc(gpu, 2 * half, &device), TPIER_OK);
    transfer(engine, COPY_TO_DEVICE, device, (uintptr_t)memory, 2 * half);

    struct copy_layout layout = { .dst = device + MARGIN, .src = device + half + MARGIN };
    for (; layout.rank < RANK; layout.rank++)
        layout.dims[layout.rank] = trial->dims[layout.rank];

    struct device_plan plan;
    device_plan_init(&plan, &layout);
    ck_assert_int_eq(plan.kind, trial->kind);

    tpier_status status = device_engine_copy(engine, &layout, COPY_WITHIN_DEVICE);
    if (status)
        ck_assert_ptr_nonnull(strstr(error_message(), "CUDA_ERROR_ILLEGAL_ADDRESS"));
    else
        transfer(engine, COPY_FROM_DEVICE, (uintptr_t)memory, device, 2 * half);

    gpu_memory_free(gpu, device);
    device_engine_free(engine);
    gpu_close(gpu);
    return status == TPIER_OK;
}

static enum outcome run_trial(const struct trial *trial)
{
    struct random random = random_seeded(0);
    size_t half = room_for(trial->dims);
    uint8_t *actual = malloc(2 * half);
    uint8_t *expected = malloc(2 * half);
    enum outcome outcome = DEVICE_FAULT;

    ck_assert(actual && expected);
    random_fill(&random, actual, 2 * half);
    memcpy(expected, actual, 2 * half);
    copy_by_hand(expected + MARGIN, expected + half + MARGIN, trial->dims);
    if (copy_on_device(actual, half, trial))
        outcome = memcmp(actual, expected, 2 * half) == 0 ? CORRECT : WRONG_BYTES;
    free(actual);
    free(expected);
    return outcome;
}

START_TEST(real_kernels_pass)
{
    select_driver();
    ck_assert_int_eq(run_trial(&trials[_i]), CORRECT);
}
END_TEST

START_TEST(mutant_fails)
{
    char path[PATH_MAX];

    if (on_real_gpu())
        skip_test("the mutants are built for the simulator");
    snprintf(path, sizeof path, "%s/%s.so", MUTANT_DIR, trials[_i].mutant);
    ck_assert_msg(dlopen(path, RTLD_NOW), "%s", dlerror());
    ck_assert_int_eq(run_trial(&trials[_i]), trials[_i].outcome);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, real_kernels_pass, 0, ARRAY_SIZE(trials));
    tcase_add_loop_test(tests, mutant_fails, 0, ARRAY_SIZE(trials));
}
