/* Random pairs of views, and the naive copy that every real one is compared with. */
#pragma once

#include "proto/view.h"
#include "tests/support/random.h"

/* Each view's byte_offset counts from the start of a buffer of its own, of the given size. */
struct pair {
    struct view dst;
    struct view src;
    size_t dst_size;
    size_t src_size;
};

/* Permuted, sliced, reversed, broadcast and misaligned, with up to about `elements` elements. */
void pair_random(struct pair *pair, struct random *random, int64_t elements);

/* Copies one element at a time, between separate buffers. */
void pair_copy_naively(const struct pair *pair, uint8_t *dst, const uint8_t *src);
