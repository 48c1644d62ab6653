/*
 * Mutates inputs that are steps. libFuzzer's own changes mostly shift all later steps out of place,
 * and seldom make the extreme numbers at which arithmetic fails.
 */
#include "tests/fuzz/steps.h"
#include "tests/support/random.h"

static const int64_t extremes[] = {
    0,
    1,
    2,
    3,
    255,
    4096,
    2 << 20,
    INT32_MAX,
    UINT32_MAX,
    INT64_C(1) << 32,
    INT64_C(1) << 62,
    -1,
    -256,
    INT64_MAX,
    INT64_MIN,
};

static struct span choose_body(struct span input, struct random *random)
{
    struct reader in = { .rest = input };
    struct span chosen = { 0 };
    int64_t total = 0;

    for (struct step step; step_read(&in, &step);) {
        total += (int64_t)step.body.size;
        if (total && random_between(random, 1, total) <= (int64_t)step.body.size)
            chosen = step.body;
    }
    return chosen;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed)
{
    struct random random = { seed };
    const struct span body = choose_body((struct span){ data, size }, &random);

    if (!body.size || !random_between(&random, 0, 3))
        return LLVMFuzzerMutate(data, size, max_size);

    /* Fields are 4 or 8 bytes, and only a name puts them out of step. */
    const size_t width = random_between(&random, 0, 2) ? sizeof(uint64_t) : sizeof(uint32_t);
    size_t at = (size_t)random_between(&random, 0, (int64_t)body.size - 1);
    if (random_between(&random, 0, 1))
        at -= at % 4;

    const int64_t value = extremes[random_between(&random, 0, ARRAY_SIZE(extremes) - 1)];
    memcpy((uint8_t *)body.data + at, &value, MIN(width, body.size - at));
    return size;
}
