#include "daemon/heap.h"

#include <stdlib.h>

static int compare_extents(const struct extent *a, const struct extent *b)
{
    if (a->size != b->size)
        return COMPARE(a->size, b->size);
    if (a->arena->id != b->arena->id)
        return COMPARE(a->arena->id, b->arena->id);
    return COMPARE(a->offset, b->offset);
}

TREE_DEFINE(free_tree, extent, by_size, compare_extents)

tpier_status heap_add(struct heap *heap, struct arena *arena, uint64_t id, uint64_t size)
{
    struct extent *whole = malloc(sizeof *whole);

    if (!whole)
        return error_no_memory();
    *whole = (struct extent){ .arena = arena, .size = size, .free = true };
    arena->id = id;
    arena->size = size;
    TAILQ_INIT(&arena->extents);
    TAILQ_INSERT_HEAD(&arena->extents, whole, neighbours);
    TREE_INSERT(free_tree, &heap->free, whole);
    return TPIER_OK;
}

static void discard(struct heap *heap, struct extent *extent)
{
    RB_REMOVE(free_tree, &heap->free, extent);
    TAILQ_REMOVE(&extent->arena->extents, extent, neighbours);
    free(extent);
}

void heap_remove(struct heap *heap, struct arena *arena)
{
    discard(heap, TAILQ_FIRST(&arena->extents));
}

bool arena_is_empty(const struct arena *arena)
{
    const struct extent *first = TAILQ_FIRST(&arena->extents);

    return first->free && first->size == arena->size;
}

tpier_status heap_take(struct heap *heap, uint64_t size, struct extent **taken)
{
    struct extent least = { .arena = &(struct arena){ .id = 0 }, .size = size };
    struct extent *fit = RB_NFIND(free_tree, &heap->free, &least);
    struct extent *rest = NULL;

    if (fit && fit->size > size) {
        rest = malloc(sizeof *rest);
        if (!rest)
            return error_no_memory();
        *rest = (struct extent){
            .arena = fit->arena,
            .offset = fit->offset + size,
            .size = fit->size - size,
            .free = true,
        };
    }

    *taken = fit;
    if (!fit)
        return TPIER_OK;
    RB_REMOVE(free_tree, &heap->free, fit);
    fit->size = size;
    fit->free = false;
    if (rest) {
        TAILQ_INSERT_AFTER(&fit->arena->extents, fit, rest, neighbours);
        TREE_INSERT(free_tree, &heap->free, rest);
    }
    return TPIER_OK;
}

void heap_give_back(struct heap *heap, struct extent *extent)
{
    struct extent *before = TAILQ_PREV(extent, extent_list, neighbours);
    struct extent *after = TAILQ_NEXT(extent, neighbours);

    if (before && before->free) {
        extent->offset = before->offset;
        extent->size += before->size;
        discard(heap, before);
    }
    if (after && after->free) {
        extent->size += after->size;
        discard(heap, after);
    }
    extent->free = true;
    TREE_INSERT(free_tree, &heap->free, extent);
}
