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

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, random_pairs_reach_every_kernel, 0, 2);
    tcase_add_loop_test(tests, transposes_at_the_edges_of_blocks_and_bands, 0, 2 * COPY_WIDTHS);
    tcase_add_test(tests, the_planner_finds_the_simplest_form);
}
