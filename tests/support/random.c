#include "tests/support/random.h"

#include <stdlib.h>
#include <string.h>

struct random random_seeded(uint64_t stream)
{
    const char *seed = getenv("TPIER_TEST_SEED");
    struct random random = { stream << 32 ^ (seed ? strtoull(seed, NULL, 10) : 0) };

    random.state = random_next(&random);
    return random;
}

/* SplitMix64. */
uint64_t random_next(struct random *random)
{
    uint64_t bits = random->state += 0x9e3779b97f4a7c15;

    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

int64_t random_between(struct random *random, int64_t least, int64_t most)
{
    return least + (int64_t)(random_next(random) % (uint64_t)(most - least + 1));
}

void random_fill(struct random *random, void *data, size_t size)
{
    for (size_t done = 0; done < size; done += sizeof(uint64_t)) {
        uint64_t bits = random_next(random);

        memcpy((char *)data + done, &bits, size - done < sizeof bits ? size - done : sizeof bits);
    }
}
