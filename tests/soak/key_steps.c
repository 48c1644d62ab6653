#include "tests/soak/worker.h"
#include "util/system.h"

#include <inttypes.h>
#include <stdio.h>

enum {
    PASSING_KEYS = 64,
    CACHED_KEYS = 256,
    LONGEST_NOTE = 4096
};

struct key {
    char text[1024];
};

static struct key key_named(const char *prefix, int64_t number)
{
    struct key key;

    snprintf(key.text, sizeof key.text, "%s%03d", prefix, (int)number);
    return key;
}

static struct key passing_key(struct worker *worker)
{
    return key_named(PASSING, skewed_below(worker, PASSING_KEYS));
}

/* A long name that will hardly come again. */
static struct key fresh_key(struct worker *worker)
{
    struct key key;

    snprintf(key.text, sizeof key.text, PASSING "%01000" PRIx64, random_next(&worker->random));
    return key;
}

static struct key cached_key(struct worker *worker)
{
    return key_named(PASSING "cached/", random_between(&worker->random, 1, CACHED_KEYS));
}

/* The record's metadata repeats its key, and has a note of the given length. */
static void put_parcel(struct worker *worker, struct key key, struct parcel *parcel,
                       int64_t note_length, const tpier_put_options *options)
{
    char note[LONGEST_NOTE + 1] = "";

    memset(note, 'n', (size_t)note_length);

    tpier_record *record =
        parcel_record(parcel, (tpier_meta[]){ { "key", key.text }, { "note", note } }, 2);
    const tpier_status status = tpier_key_put(worker->connection, key.text, record, options, NULL);

    if (!(status == TPIER_ERR_CONFLICT && options && options->conditional) && granted(status))
        board->tallies[TALLY_PUTS]++;
    tpier_record_release(record);
    parcel_release(parcel);
}

/* These records are all of one form, so that the daemon's heap at rest does not depend on them. */
bool put_lasting_key(struct worker *worker, int index)
{
    struct parcel parcel = { 0 };

    parcel_add(&parcel, usual_sample(worker));
    if (!parcel.count)
        return false;
    put_parcel(worker, key_named(LASTING, index), &parcel, 0, NULL);
    return true;
}

static bool check_change(const char *key, void *unused)
{
    (void)unused;
    require(!strncmp(key, PASSING, strlen(PASSING)));
    return true;
}

static void follow_changes(struct worker *worker)
{
    assert_ok(tpier_key_list_changes(worker->connection, PASSING, &worker->cursor, MILLISECOND,
                                     check_change, NULL));
}

/* The daemon remembers 2 MiB of changed names, from when it is first asked for them. */
void fill_log_of_changes(struct worker *worker)
{
    follow_changes(worker);
    for (size_t bytes = 0; bytes < 2 * MIB; bytes += sizeof(struct key))
        put_parcel(worker, fresh_key(worker), &(struct parcel){ 0 }, 0,
                   TPIER_OPTIONS(tpier_put_options, .ttl = 1));
}

void step_replace(struct worker *worker)
{
    put_lasting_key(worker, skewed_below(worker, LASTING_KEYS));
}

void step_put(struct worker *worker)
{
    tpier_put_options options = { .size = sizeof options };
    struct key key = passing_key(worker);
    struct parcel parcel = { 0 };

    options.conditional = one_in(worker, 8);
    options.ephemeral = one_in(worker, 4);
    options.evictable = one_in(worker, 4);
    if (one_in(worker, 3)) {
        options.ttl = random_size(&worker->random, MILLISECOND, SECOND / 2);
        if (one_in(worker, 2))
            key = fresh_key(worker);
    }

    parcel_add(&parcel, usual_sample(worker));
    if (one_in(worker, 2))
        parcel_add(&parcel, from_shelf(worker));
    if (one_in(worker, 4))
        parcel_add(&parcel, sample_private(&worker->random, usual_size(&worker->random)));
    put_parcel(worker, key, &parcel, random_size(&worker->random, 1, LONGEST_NOTE), &options);
}

/* Together these would take several times the limit, so they keep the store full. */
void step_cache(struct worker *worker)
{
    const DLDevice device = usual_device(&worker->random);
    const int64_t size = random_size(&worker->random, 256 * KIB, 8 * MIB);
    struct parcel parcel = { 0 };

    parcel_add(&parcel, sample_new(worker->connection, &worker->random, device, size));
    put_parcel(worker, cached_key(worker), &parcel, 0,
               TPIER_OPTIONS(tpier_put_options, .evictable = true));
}

/* Gives the version, or 0 if there was none in time. */
static uint64_t try_get(struct worker *worker, struct key key, const tpier_get_options *options)
{
    tpier_record *record = NULL;
    const tpier_status status = tpier_key_get(worker->connection, key.text, options, &record);

    if (status == TPIER_ERR_NOT_FOUND)
        return 0;
    assert_ok(status);

    const tpier_record_info *info = tpier_record_describe(record);
    const uint64_t version = info->version;
    require(info->n_meta == 2 && !strcmp(info->meta[0].value, key.text));
    require(!info->meta[1].value[strspn(info->meta[1].value, "n")]);
    require(!options || version > options->newer_than);
    shelve(worker, record_unpack(worker->connection, record));
    tpier_record_release(record);
    board->tallies[TALLY_GETS]++;
    return version;
}

void step_get(struct worker *worker)
{
    if (one_in(worker, 3)) {
        const int64_t index = random_between(&worker->random, 0, LASTING_KEYS - 1);

        require(try_get(worker, key_named(LASTING, index), NULL));
        return;
    }

    const struct key key = one_in(worker, 8) ? cached_key(worker) : passing_key(worker);
    const uint64_t version = try_get(worker, key, NULL);
    if (one_in(worker, 10))
        try_get(worker, key,
                TPIER_OPTIONS(tpier_get_options, .newer_than = version, .timeout = MILLISECOND));
}

void step_delete(struct worker *worker)
{
    const tpier_status status = tpier_key_delete(worker->connection, passing_key(worker).text);

    if (status == TPIER_ERR_NOT_FOUND)
        return;
    assert_ok(status);
    board->tallies[TALLY_DELETES]++;
}

static bool count_key(const tpier_key_info *key, void *count)
{
    *(int *)count += key->n_tensors == 1;
    return true;
}

static bool count_self(const tpier_client_info *client, void *count)
{
    *(int *)count += client->is_self;
    return true;
}

static bool count_channel(const tpier_channel_info *channel, void *count)
{
    *(int *)count += channel->open_senders > 0;
    return true;
}

void step_inspect(struct worker *worker)
{
    tpier_connection *connection = worker->connection;
    int keys = 0;
    int selves = 0;
    int channels = 0;

    assert_ok(tpier_key_list(connection, LASTING, count_key, &keys));
    assert_ok(tpier_connection_list_clients(connection, count_self, &selves));
    assert_ok(tpier_channel_list(connection, LASTING, count_channel, &channels));
    require(keys == LASTING_KEYS && selves == 1 && channels == LASTING_CHANNELS);
    follow_changes(worker);
}
