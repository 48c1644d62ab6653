/* A seeded generator, so that a failure repeats. TPIER_TEST_SEED varies the sequence. */
#pragma once

#include <stddef.h>
#include <stdint.h>

struct random {
    uint64_t state;
};

struct random random_seeded(uint64_t stream);
uint64_t random_next(struct random *random);
int64_t random_between(struct random *random, int64_t least, int64_t most);
void random_fill(struct random *random, void *data, size_t size);
