/*
 * Which evictable keys to drop. Each budget that a record draws on has it in a queue, least
 * recently used first, so a search never meets the keys of another budget.
 *
 * A key is never dropped while anything but keys refers to one of its blocks, nor unless that frees
 * a block of the budget, nor unless the whole shortage can be made up.
 */
#pragma once

#include "util/containers.h"
#include "util/error.h"

#include <stdbool.h>

struct key;
struct stored_record;

/* All zeros is an empty queue. */
struct eviction_queue {
    TAILQ_HEAD(eviction_places, eviction_place) places;
};

/* A budget that lacks room. */
struct shortage {
    struct eviction_queue *queue;
    uint64_t bytes; /* that must be freed */
};

/* Queues a key's record as the most recently used. On failure it may be in some of its queues. */
MUST_USE tpier_status eviction_enrol(struct stored_record *record, struct key *key);
void eviction_withdraw(struct stored_record *record);

void eviction_note_use(const struct stored_record *record);

/* Whether dropping keys could make up for a shortage. */
bool eviction_would_relieve(const struct shortage *shortage);

/* If so, calls `drop` for each of those keys, which must withdraw its record. */
bool eviction_relieve(const struct shortage *shortage, void (*drop)(struct key *key, void *context),
                      void *context);
