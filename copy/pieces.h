/* Cuts a copy into smaller ones, which follow each other in the order of its destination. */
#pragma once

#include "copy/layout.h"

struct pieces {
    struct copy_layout whole;
    int cut;         /* a piece has part of this dimension, and all of those inside it */
    int64_t portion; /* how much of it */
    int64_t count;
};

/* No piece has more than `room` elements. */
void pieces_init(struct pieces *pieces, const struct copy_layout *layout, int64_t room);
void pieces_get(const struct pieces *pieces, int64_t index, struct copy_layout *piece);
