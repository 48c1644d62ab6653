#include "daemon/eviction.h"

#include "daemon/stored_record.h"

#include <stdlib.h>

struct eviction_place {
    TAILQ_ENTRY(eviction_place) link;
    struct eviction_queue *queue;
    struct eviction_place *next_of_record;
    struct stored_record *record;
    struct key *key;
    bool chosen; /* scratch, for a search */
};

static tpier_status join(struct eviction_queue *queue, struct stored_record *record,
                         struct key *key)
{
    if (TAILQ_EMPTY(&queue->places))
        TAILQ_INIT(&queue->places);
    else if (TAILQ_LAST(&queue->places, eviction_places)->record == record)
        return TPIER_OK;

    struct eviction_place *place = malloc(sizeof *place);
    if (!place)
        return error_no_memory();
    *place = (struct eviction_place){
        .queue = queue, .next_of_record = record->places, .record = record, .key = key
    };
    record->places = place;
    TAILQ_INSERT_TAIL(&queue->places, place, link);
    return TPIER_OK;
}

tpier_status eviction_enrol(struct stored_record *record, struct key *key)
{
    tpier_status status = TPIER_OK;

    for (uint32_t i = 0; i < record->n_tensors && !status; i++)
        status = join(&record->blocks[i]->segment->pool->evictable, record, key);
    return status;
}

void eviction_withdraw(struct stored_record *record)
{
    struct eviction_place *place;

    while ((place = record->places)) {
        record->places = place->next_of_record;
        TAILQ_REMOVE(&place->queue->places, place, link);
        free(place);
    }
}

void eviction_note_use(const struct stored_record *record)
{
    for (struct eviction_place *place = record->places; place; place = place->next_of_record) {
        TAILQ_REMOVE(&place->queue->places, place, link);
        TAILQ_INSERT_TAIL(&place->queue->places, place, link);
    }
}

static bool is_held(const struct stored_record *record)
{
    for (uint32_t i = 0; i < record->n_tensors; i++)
        if (record->blocks[i]->references > record->blocks[i]->keyed)
            return true;
    return false;
}

/* Whether dropping the keys chosen so far would give the block back to the queue's budget. */
static bool is_freed(const struct block *block, const struct eviction_queue *queue)
{
    return block->condemned == block->references && queue == &block->segment->pool->evictable;
}

/* Returns how many more bytes that would free. Keys may share blocks. */
static uint64_t condemn(const struct eviction_place *place)
{
    uint64_t bytes = 0;

    for (uint32_t i = 0; i < place->record->n_tensors; i++) {
        struct block *block = place->record->blocks[i];

        block->condemned++;
        bytes += is_freed(block, place->queue) ? block->extent->size : 0;
    }
    return bytes;
}

static bool frees_a_block(const struct eviction_place *place)
{
    for (uint32_t i = 0; i < place->record->n_tensors; i++)
        if (is_freed(place->record->blocks[i], place->queue))
            return true;
    return false;
}

static void pardon(const struct stored_record *record)
{
    for (uint32_t i = 0; i < record->n_tensors; i++)
        record->blocks[i]->condemned = 0;
}

/* Marks the keys to drop, which all come before `*end`. False if they are not enough. */
static bool choose(const struct shortage *shortage, struct eviction_place **end)
{
    struct eviction_place *const first = TAILQ_FIRST(&shortage->queue->places);
    struct eviction_place *place;
    uint64_t freed = 0;

    for (place = first; place && freed < shortage->bytes; place = TAILQ_NEXT(place, link)) {
        place->chosen = !is_held(place->record);
        freed += place->chosen ? condemn(place) : 0;
    }
    *end = place;
    for (place = first; place != *end; place = TAILQ_NEXT(place, link))
        place->chosen = place->chosen && frees_a_block(place);
    for (place = first; place != *end; place = TAILQ_NEXT(place, link))
        pardon(place->record);
    return freed >= shortage->bytes;
}

bool eviction_would_relieve(const struct shortage *shortage)
{
    struct eviction_place *end;

    return choose(shortage, &end);
}

bool eviction_relieve(const struct shortage *shortage, void (*drop)(struct key *key, void *context),
                      void *context)
{
    struct eviction_place *end;
    struct eviction_place *next;

    if (!choose(shortage, &end))
        return false;
    for (struct eviction_place *place = TAILQ_FIRST(&shortage->queue->places); place != end;
         place = next) {
        next = TAILQ_NEXT(place, link);
        if (place->chosen)
            drop(place->key, context);
    }
    return true;
}
