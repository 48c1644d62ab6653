/*
 * A best-fit allocator of ranges, with its state apart from the memory that it describes.
 *
 * An arena is tiled by its extents, in address order, and no two free ones are neighbours. Among
 * equal fits the lowest address wins, and a range is cut from the start of its extent, so a
 * steady workload keeps returning to the same, warm, pages.
 */
#pragma once

#include "util/containers.h"
#include "util/error.h"

#include <stdbool.h>

struct extent {
    TAILQ_ENTRY(extent) neighbours;
    RB_ENTRY(extent) by_size; /* while free */
    struct arena *arena;
    uint64_t offset;
    uint64_t size;
    bool free;
};

struct arena {
    TAILQ_HEAD(extent_list, extent) extents;
    uint64_t id; /* unique in its heap */
    uint64_t size;
};

/* All zeros is an empty heap. */
struct heap {
    RB_HEAD(free_tree, extent) free;
};

MUST_USE tpier_status heap_add(struct heap *heap, struct arena *arena, uint64_t id, uint64_t size);

/* The arena must be empty. */
void heap_remove(struct heap *heap, struct arena *arena);

bool arena_is_empty(const struct arena *arena);

/* Takes `size` bytes, which is not 0. `*taken` is NULL if no free range is that large. */
MUST_USE tpier_status heap_take(struct heap *heap, uint64_t size, struct extent **taken);
void heap_give_back(struct heap *heap, struct extent *extent);
