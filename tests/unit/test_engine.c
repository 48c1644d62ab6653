/* The host's kernels, portable and vector, against a naive copy. Buffers have no slack, for ASan.
 */
#include "copy/copy.h"
#include "copy/host.h"
#include "tests/support/pairs.h"

#include <stdlib.h>
#include <string.h>

static const struct tile_kernels *kernels_of(int index)
{
    if (index == 0)
        return &tile_kernels_portable;
    if (tile_kernels_best() == &tile_kernels_portable)
        skip_test("this CPU has no vector kernels");
    return tile_kernels_best();
}

/* Returns the plan that it ran. */
static struct copy_plan check_pair(const struct pair *pair, const struct tile_kernels *kernels,
                                   struct random *random, bool streaming)
{
    uint8_t *src = malloc(pair->src_size);
    uint8_t *dst = malloc(pair->dst_size);
    uint8_t *expected = malloc(pair->dst_size);
    struct copy_layout layout;
    struct host_copy copy;

    random_fill(random, src, pair->src_size);
    random_fill(random, dst, pair->dst_size);
    pair_copy_naively(pair, memcpy(expected, dst, pair->dst_size), src);

    copy_layout_init(&layout, (struct copy_side){ &pair->dst, (uintptr_t)dst },
                     (struct copy_side){ &pair->src, (uintptr_t)src });
    host_copy_init(&copy, &layout, kernels);
    if (streaming)
        copy.fence = kernels->fence;
    for (int64_t step = copy.steps - 1; step >= 0; step--)
        host_copy_step(&copy, step);
    if (memcmp(dst, expected, pair->dst_size) != 0)
        ck_abort_msg("kernel %d of width %d is wrong", copy.plan.kind, 1 << copy.plan.width_log2);

    free(expected);
    free(dst);
    free(src);
    return copy.plan;
}

START_TEST(random_pairs_reach_every_kernel)
{
    const struct tile_kernels *kernels = kernels_of(_i);
    struct random random = random_seeded(1);
    int reached[COPY_KINDS][COPY_WIDTHS] = { 0 };

    for (int i = 0; i < 6000; i++) {
        struct pair pair;

        pair_random(&pair, &random, i % 50 ? 8000 : 300000);

        struct copy_plan plan = check_pair(&pair, kernels, &random, i % 2);
        reached[plan.kind][plan.width_log2]++;
    }
    for (int kind = 0; kind < COPY_CONVERT; kind++)
        for (int width = 0; width < COPY_WIDTHS; width++)
            ck_assert_msg(reached[kind][width], "kernel %d of width %d was missed", kind,
                          1 << width);
}
END_TEST

START_TEST(transposes_at_the_edges_of_blocks_and_bands)
{
    static const int64_t extents[] = { 8, 15, 17, 31, 32, 33, 63, 65, 129, 513, 1030 };
    const struct tile_kernels *kernels = kernels_of(_i / COPY_WIDTHS);
    const DLDataType dtype = { DTYPE_UINT, 8, 1 << _i % COPY_WIDTHS };
    struct random random = random_seeded(2);

    for (size_t i = 0; i < ARRAY_SIZE(extents) * ARRAY_SIZE(extents); i++) {
        const int64_t rows = extents[i / ARRAY_SIZE(extents)];
        const int64_t columns = extents[i % ARRAY_SIZE(extents)];
        struct pair pair = {
            .dst = { dtype, 2, 0, { rows, columns }, { columns, 1 } },
            .src = { dtype, 2, 0, { rows, columns }, { 1, rows } },
        };

        pair.dst_size = pair.src_size = view_bytes(&pair.dst);
        ck_assert_int_eq(check_pair(&pair, kernels, &random, i % 2).kind, COPY_TRANSPOSE);
    }
}
END_TEST

static struct copy_plan plan_of(struct view dst, struct view src, enum copy_alignment alignment)
{
    struct copy_layout layout;
    struct copy_plan plan;

    copy_layout_init(&layout, (struct copy_side){ &dst, 4096 }, (struct copy_side){ &src, 8192 });
    copy_plan_init(&plan, &layout, alignment);
    return plan;
}

START_TEST(the_planner_finds_the_simplest_form)
{
    const DLDataType float32 = { DTYPE_FLOAT, 32, 1 };
    const struct view packed = { float32, 3, 0, { 10, 20, 32 }, { 640, 32, 1 } };
    const struct view backwards = { float32, 3, 25596, { 10, 20, 32 }, { -1, -10, -200 } };
    const struct view cropped = { float32, 3, 8, { 10, 20, 32 }, { 800, 40, 1 } };
    const struct view turned = { float32, 3, 0, { 10, 20, 32 }, { 20, 1, 200 } };
    struct copy_plan plan;

    ck_assert_int_eq(plan_of(backwards, backwards, COPY_ALIGNED).kind, COPY_FLAT);

    plan = plan_of(packed, cropped, COPY_ALIGNED);
    ck_assert(plan.kind == COPY_ROWS && plan.layout.rank == 2 && plan.width_log2 == 3);
    ck_assert_int_eq(plan_of(packed, cropped, COPY_ANY_ADDRESS).width_log2, 4);

    plan = plan_of(packed, turned, COPY_ALIGNED);
    ck_assert(plan.kind == COPY_TRANSPOSE && plan.layout.rank == 2 && plan.bytes == 25600);
}
END_TEST

static struct copy_term term_of(const double *values, int64_t rows, int64_t columns)
{
    return (struct copy_term){ { (const void *)values, (size_t)(rows * columns) * sizeof *values },
                               2,
                               { rows, columns } };
}

START_TEST(terms_broadcast_and_follow_a_reversed_destination)
{
    const struct view dst = { { DTYPE_FLOAT, 32, 1 }, 2, 20, { 2, 3 }, { -3, -1 } };
    const struct view src = { { DTYPE_UINT, 8, 1 }, 2, 0, { 2, 3 }, { 3, 1 } };
    const uint8_t pixels[] = { 1, 2, 3, 4, 5, 6 };
    const double scale[] = { 1, 10, 100 };
    const double shift[] = { 0.5, 0.25 };
    const struct copy_affine affine = { term_of(scale, 1, 3), term_of(shift, 2, 1) };
    const float expected[] = { 600.25F, 50.25F, 4.25F, 300.5F, 20.5F, 1.5F };
    float found[6];
    struct copy_layout layout;

    ck_assert_int_eq(copy_check_affine(&dst, &src, &affine), TPIER_OK);
    copy_layout_init(&layout, (struct copy_side){ &dst, (uintptr_t)found },
                     (struct copy_side){ &src, (uintptr_t)pixels, &affine });
    host_copy_run(&layout, 1);
    ck_assert_mem_eq(found, expected, sizeof expected);
}
END_TEST

START_TEST(unsound_terms_are_refused)
{
    const struct view real = { { DTYPE_FLOAT, 32, 1 }, 2, 0, { 2, 3 }, { 3, 1 } };
    const struct view complex = { { DTYPE_COMPLEX, 64, 1 }, 2, 0, { 2, 3 }, { 3, 1 } };
    const double values[6] = { 0 };
    struct copy_affine affine = { .shift = term_of(values, 3, 2) };

    ck_assert_int_eq(copy_check_affine(&real, &real, &affine), TPIER_ERR_INVALID);
    affine.shift = term_of(values, 2, 3);
    ck_assert_int_eq(copy_check_affine(&real, &real, &affine), TPIER_OK);
    ck_assert_int_eq(copy_check_affine(&complex, &complex, &affine), TPIER_ERR_UNSUPPORTED);
    ck_assert_int_eq(
        copy_overlap((struct copy_side){ &real, 0 }, (struct copy_side){ &real, 0, &affine }, true),
        COPY_MAY_OVERLAP);
    affine.shift.values.size = 0;
    ck_assert_int_eq(copy_check_affine(&real, &real, &affine), TPIER_ERR_INVALID);
    affine.shift.ndim = LIMIT_DIMENSIONS + 1;
    ck_assert_int_eq(copy_check_affine(&real, &real, &affine), TPIER_ERR_LIMIT);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_test(tests, terms_broadcast_and_follow_a_reversed_destination);
    tcase_add_test(tests, unsound_terms_are_refused);
    tcase_add_loop_test(tests, random_pairs_reach_every_kernel, 0, 2);
    tcase_add_loop_test(tests, transposes_at_the_edges_of_blocks_and_bands, 0, 2 * COPY_WIDTHS);
    tcase_add_test(tests, the_planner_finds_the_simplest_form);
}
