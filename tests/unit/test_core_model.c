/*
 * Random requests and deaths of many clients, beside a model that has only arrays. After every step
 * the two agree on each reply, block, byte count and key. Channels have a model of their own.
 */
#include "tests/support/core_rig.h"
#include "tests/support/random.h"

enum {
    CLIENTS = 12,
    KEYS = 24,
    MOST_BLOCKS = 256,
    MOST_TENSORS = 3,
    NOBODY = -1,
    STEPS = 20000,
};

#define HOST_LIMIT (2 * MIB)
#define BYTE ((DLDataType){ DTYPE_UINT, 8, 1 })

static struct model_block {
    struct block_address address; /* its id is 0 while this place is free */
    uint8_t value;                /* of every byte */
    int payer;                    /* the client that made it, while that lives */
    uint64_t holds[CLIENTS];
    bool writable[CLIENTS];
} blocks[MOST_BLOCKS];

static struct model_key {
    uint64_t version; /* 0 if absent */
    struct model_block *tensors[MOST_TENSORS];
    int n_tensors;
    uint32_t flags; /* PUT_* */
    int writer;     /* while it lives */
    int64_t expires_at;
} keys[KEYS];

static struct model_client {
    struct peer *peer;
    struct model_key *awaited; /* it says nothing else meanwhile */
    int64_t deadline;
} clients[CLIENTS];

static struct peer *observer;
static struct random dice;
static uint64_t last_version;

/* What the runs are for, so that one that stops reaching a case fails. */
static struct {
    int refusals, evictions, conflicts, expiries, wakings, timeouts, copies, deaths_at_work;
} seen;

#define FOR_BLOCKS(block)                                                           \
    for (struct model_block *block = blocks; block < blocks + MOST_BLOCKS; block++) \
        if (block->address.id)
#define FOR_KEYS(key) for (struct model_key *key = keys; key < keys + KEYS; key++)

static int64_t roll(int64_t least, int64_t most)
{
    return random_between(&dice, least, most);
}

static bool one_in(int64_t n)
{
    return roll(1, n) == 1;
}

static struct span name_of(const struct model_key *key)
{
    static const uint8_t letters[KEYS + 1] = "abcdefghijklmnopqrstuvwx";

    return (struct span){ &letters[key - keys], 1 };
}

static struct view view_of(int64_t size)
{
    struct view view;

    require(!view_init(&view, BYTE, 1, &size));
    return view;
}

static uint8_t *bytes_of(const struct model_block *block)
{
    const struct block *real = memory_find_block(&core.memory, &block->address);

    require(real);
    return (uint8_t *)(uintptr_t)block_start(real);
}

/* ---- The model's rules */

static bool has_block(const struct model_key *key, const struct model_block *block)
{
    for (int i = 0; key->version && i < key->n_tensors; i++)
        if (key->tensors[i] == block)
            return true;
    return false;
}

static bool is_held(const struct model_block *block)
{
    for (int client = 0; client < CLIENTS; client++)
        if (block->holds[client])
            return true;
    return false;
}

static bool is_kept(const struct model_block *block, bool by_evictable_keys_too)
{
    FOR_KEYS(key)
        if (has_block(key, block) && (by_evictable_keys_too || !(key->flags & PUT_EVICTABLE)))
            return true;
    return is_held(block);
}

static void forget_dead_blocks(void)
{
    FOR_BLOCKS(block)
        if (!is_kept(block, true))
            *block = (struct model_block){ 0 };
}

static uint64_t bytes_used(void)
{
    uint64_t used = 0;

    FOR_BLOCKS(block)
        used += block_footprint(block->address.size);
    return used;
}

static void add_hold(int client, struct model_block *block, bool writable)
{
    block->writable[client] = writable || (block->holds[client] && block->writable[client]);
    block->holds[client]++;
}

/* NULL if there is none. NOBODY takes any block. */
static struct model_block *pick_block(int client)
{
    const int64_t first = roll(0, MOST_BLOCKS - 1);

    for (int i = 0; i < MOST_BLOCKS; i++) {
        struct model_block *block = &blocks[(first + i) % MOST_BLOCKS];

        if (block->address.id && (client == NOBODY || block->holds[client]))
            return block;
    }
    return NULL;
}

/* ---- Replies */

static void require_status(struct message reply, tpier_status status)
{
    const bool failed = reply.type == MSG_FAILED;

    if (failed ? reply.failed.status != status : status || reply.type != MSG_DONE)
        ck_abort_msg("expected status %d, but got a message of type %#x: %.*s", status, reply.type,
                     failed ? (int)reply.failed.text.size : 0,
                     failed ? (const char *)reply.failed.text.data : "");
}

static void require_record(struct message reply, const struct model_key *key)
{
    struct record_reader reader;

    require(reply.type == MSG_RECORD && reply.record.version == key->version);
    require(!(reply.record.flags & RECORD_WRITABLE) == !(key->flags & PUT_WRITABLE));
    require(!record_read_begin(&reader, reply.record.record));
    require(reader.n_tensors == (uint32_t)key->n_tensors);
    for (int i = 0; i < key->n_tensors; i++) {
        struct descriptor descriptor;
        struct span name;

        require(!record_read_tensor(&reader, &name, &descriptor));
        require(memcmp(&descriptor.block, &key->tensors[i]->address, sizeof descriptor.block) == 0);
    }
}

static void take_record(int client, const struct model_key *key)
{
    require_record(last_message(clients[client].peer), key);
    for (int i = 0; i < key->n_tensors; i++)
        add_hold(client, key->tensors[i], key->flags & PUT_WRITABLE);
}

static bool daemon_has(const struct model_key *key)
{
    say(observer,
        (struct message){ .type = MSG_GET, .get = { .key = name_of(key), .flags = GET_PEEK } });

    const struct message reply = last_message(observer);
    if (reply.type == MSG_FAILED) {
        require_status(reply, TPIER_ERR_NOT_FOUND);
        return false;
    }
    require_record(reply, key);
    for (int i = 0; i < key->n_tensors; i++)
        release(observer, key->tensors[i]->address.id);
    return true;
}

/* Which keys go is the daemon's choice, within the rules. */
static void follow_evictions(bool were_called_for)
{
    FOR_KEYS(key) {
        if (!key->version || daemon_has(key))
            continue;
        require(were_called_for && (key->flags & PUT_EVICTABLE));
        for (int i = 0; i < key->n_tensors; i++)
            require(!is_held(key->tensors[i]));
        key->version = 0;
        seen.evictions++;
    }
    forget_dead_blocks();
}

/* ---- Steps */

static void ask_for(int client, int64_t size, bool zeroed)
{
    say(clients[client].peer, (struct message){ .type = MSG_ALLOC,
                                                .alloc = { .flags = zeroed ? ALLOC_ZEROED : 0,
                                                           .dtype = dtype_word(BYTE),
                                                           .shape = { (uint8_t *)&size, 8 } } });
}

static void allocate(int client)
{
    const int64_t size = roll(0, INT64_C(1) << roll(8, 21));
    const uint64_t footprint = block_footprint((uint64_t)size);
    const bool fits = bytes_used() + footprint <= HOST_LIMIT &&
                      account_has_room(clients[client].peer->account, footprint) &&
                      footprint <= (core.memory.accounts.limit ?: HOST_LIMIT);
    const bool zeroed = one_in(2);
    struct model_block *block = blocks;
    struct descriptor descriptor;

    while (block->address.id)
        if (++block == blocks + MOST_BLOCKS)
            return;
    ask_for(client, size, zeroed);

    const struct message reply = last_message(clients[client].peer);
    if (reply.type == MSG_FAILED) {
        require_status(reply, TPIER_ERR_FULL);
        require(!fits);
        follow_evictions(false);
        seen.refusals++;
        return;
    }
    require(reply.type == MSG_TENSOR && !descriptor_decode(reply.tensor.descriptor, &descriptor));
    require(descriptor.block.size == (uint64_t)size);
    follow_evictions(!fits);

    *block = (struct model_block){ descriptor.block, (uint8_t)roll(1, 255), client };
    add_hold(client, block, true);
    uint8_t *bytes = bytes_of(block);
    require(!zeroed || !size || (!bytes[0] && memcmp(bytes, bytes + 1, (size_t)size - 1) == 0));
    memset(bytes, block->value, (size_t)size);
}

static void release_some(int client)
{
    struct model_block *block;

    for (int64_t n = roll(1, 4); n && (block = pick_block(client)); n--) {
        release(clients[client].peer, block->address.id);
        block->holds[client]--;
    }
}

static void wake_waiters(const struct model_key *key)
{
    for (int client = 0; client < CLIENTS; client++)
        if (clients[client].awaited == key) {
            take_record(client, key);
            clients[client].awaited = NULL;
            seen.wakings++;
        }
}

/* Returns the status that the record deserves. */
static tpier_status make_record(int client, struct model_key *value, struct buffer *record)
{
    tpier_status status = TPIER_OK;

    for (int64_t n = roll(0, MOST_TENSORS); n; n--)
        if ((value->tensors[value->n_tensors] = pick_block(one_in(20) ? NOBODY : client)))
            value->n_tensors++;
    record_put_begin(record, (uint32_t)value->n_tensors, 0);
    for (int i = 0; i < value->n_tensors; i++) {
        const struct model_block *block = value->tensors[i];
        const struct view view = view_of((int64_t)block->address.size);

        record_put_tensor(record, name_of(&keys[i]), &block->address, &view);
        if (!status && !block->holds[client])
            status = TPIER_ERR_INVALID;
        if (!status && (value->flags & PUT_WRITABLE) && !block->writable[client])
            status = TPIER_ERR_READ_ONLY;
    }
    return status;
}

static void put(int client)
{
    struct model_key *key = &keys[roll(0, KEYS - 1)];
    struct peer *peer = clients[client].peer;
    const int64_t ttl = one_in(4) ? roll(1, 3 * SECOND) : 0;
    struct model_key value = { .flags = (uint32_t)roll(0, 15), .writer = client };
    struct buffer record = { 0 };

    tpier_status status = make_record(client, &value, &record);
    const uint64_t if_version = key->version + (!status && one_in(4));
    if ((value.flags & PUT_IF_VERSION) && if_version != key->version) {
        status = TPIER_ERR_CONFLICT;
        seen.conflicts++;
    }
    /* A process that is past its limit may be refused, or lose keys. allocate() covers that. */
    if (!account_has_room(peer->account, 0)) {
        buffer_deinit(&record);
        return;
    }
    say(peer, (struct message){
                  .type = MSG_PUT,
                  .put = { name_of(key), value.flags, if_version, buffer_span(&record), ttl } });
    buffer_deinit(&record);

    const struct message reply = last_message(peer);
    if (status) {
        require_status(reply, status);
        return;
    }
    require(reply.type == MSG_STORED && reply.stored.version > last_version);
    value.version = last_version = reply.stored.version;
    value.expires_at = ttl ? core.memory.now + ttl : NEVER;
    *key = value;
    wake_waiters(key);
}

static void get(int client)
{
    struct model_key *key = &keys[roll(0, KEYS - 1)];
    const uint64_t newer_than = one_in(4) ? key->version : 0;
    const int64_t timeout = one_in(3) ? roll(1, SECOND) : 0;

    say(clients[client].peer,
        (struct message){ .type = MSG_GET, .get = { name_of(key), newer_than, timeout } });
    if (key->version > newer_than) {
        take_record(client, key);
    } else if (timeout) {
        clients[client].awaited = key;
        clients[client].deadline = core.memory.now + timeout;
    } else {
        require_status(last_message(clients[client].peer), TPIER_ERR_NOT_FOUND);
    }
}

static void delete_key(int client)
{
    struct model_key *key = &keys[roll(0, KEYS - 1)];

    say(clients[client].peer, (struct message){ .type = MSG_DELETE, .delete = { name_of(key) } });
    require_status(last_message(clients[client].peer),
                   key->version ? TPIER_OK : TPIER_ERR_NOT_FOUND);
    key->version = 0;
}

/* Asks for one block's first byte to be broadcast over another. Gives that, or NULL. */
static struct model_block *start_copy(int client)
{
    struct model_block *dst = pick_block(client);
    const struct model_block *src = pick_block(client);
    struct buffer pairs = { 0 };

    if (!dst || dst == src || !src->address.size || !dst->address.size)
        return NULL;

    const struct view whole = view_of((int64_t)dst->address.size);
    const struct view first = view_of(1);
    descriptor_put(&pairs, &dst->address, &whole);
    descriptor_put(&pairs, &src->address, &first);
    buffer_put_u32(&pairs, 0);
    say(clients[client].peer,
        (struct message){ .type = MSG_COPY, .copy = { .pairs = buffer_span(&pairs) } });
    buffer_deinit(&pairs);
    if (dst->writable[client])
        dst->value = src->value;
    return dst;
}

static void copy(int client)
{
    const struct model_block *dst = start_copy(client);

    if (dst)
        require_status(last_message(clients[client].peer),
                       dst->writable[client] ? TPIER_OK : TPIER_ERR_READ_ONLY);
    seen.copies += dst && dst->writable[client];
}

static void die(int client)
{
    struct model_block *copied = clients[client].awaited || one_in(2) ? NULL : start_copy(client);
    const bool allocates = one_in(2) && !clients[client].awaited &&
                           bytes_used() + MIB <= HOST_LIMIT && !core.memory.accounts.limit;

    if (allocates)
        ask_for(client, MIB, true);
    seen.deaths_at_work += core.memory.workers.unfinished > 0;
    peer_free(clients[client].peer);
    finish_jobs();
    clients[client] = (struct model_client){ greeted_peer() };

    FOR_KEYS(key)
        if (key->writer == client) {
            key->writer = NOBODY;
            key->version = key->flags & PUT_EPHEMERAL ? 0 : key->version;
        }
    FOR_BLOCKS(block) {
        block->holds[client] = 0;
        block->payer = block->payer == client ? NOBODY : block->payer;
    }
    /* Nobody was told that the copy ended, so it may have got anywhere. */
    if (copied && is_kept(copied, true))
        memset(bytes_of(copied), copied->value, copied->address.size);
}

static void let_time_pass(int client)
{
    (void)client;
    pass(roll(1, one_in(30) ? 20 * SECOND : SECOND / 5));
    FOR_KEYS(key)
        if (key->version && key->expires_at <= core.memory.now) {
            key->version = 0;
            seen.expiries++;
        }
    for (struct model_client *each = clients; each < clients + CLIENTS; each++)
        if (each->awaited && each->deadline <= core.memory.now) {
            require_status(last_message(each->peer), TPIER_ERR_NOT_FOUND);
            each->awaited = NULL;
            seen.timeouts++;
        }
}

/* ---- What must hold after each step */

static void check_blocks(void)
{
    uint64_t count = 0;

    FOR_BLOCKS(block) {
        const struct block_address *address = &block->address;
        const uint8_t *bytes = bytes_of(block);

        count++;
        require(!address->size ||
                (bytes[0] == block->value && bytes[address->size / 2] == block->value &&
                 bytes[address->size - 1] == block->value));
        for (const struct model_block *other = blocks; other < block; other++)
            require(!other->address.id || other->address.segment != address->segment ||
                    other->address.base + block_footprint(other->address.size) <= address->base ||
                    address->base + block_footprint(address->size) <= other->address.base);
    }
    require(core.memory.n_blocks == count);
    require(core.host.pool.used == bytes_used() && bytes_used() <= HOST_LIMIT);
}

/* A client pays for its blocks, and a little for each key that it has put. */
static void check_account(int client)
{
    const struct account *account = clients[client].peer->account;
    uint64_t for_blocks = 0;
    uint64_t n_keys = 0;

    FOR_BLOCKS(block)
        for_blocks += block->payer == client ? block_footprint(block->address.size) : 0;
    FOR_KEYS(key)
        n_keys += key->version && key->writer == client;
    require(account
                ? for_blocks + n_keys <= account->used && account->used <= for_blocks + n_keys * KIB
                : !core.memory.accounts.limit || !(for_blocks + n_keys));
}

static void check_all(void)
{
    uint64_t n_keys = 0;

    forget_dead_blocks();
    check_blocks();
    FOR_KEYS(key)
        n_keys += key->version != 0;
    require(core.keys.count == n_keys);
    for (int client = 0; client < CLIENTS; client++) {
        const enum message_type unasked = last_message(clients[client].peer).type;

        require(!unasked || message_kind(unasked)->role == ROLE_EVENT);
        check_account(client);
    }
}

START_TEST(the_core_agrees_with_the_model)
{
    static void (*const steps[])(int client) = {
        allocate, allocate, allocate, release_some, release_some, release_some, release_some,
        put,      put,      put,      get,          get,          copy,         let_time_pass,
    };

    dice = random_seeded((uint64_t)_i);
    start_core(HOST_LIMIT, _i % 2 ? MIB / 2 : 0);
    observer = greeted_peer();
    for (int client = 0; client < CLIENTS; client++)
        clients[client].peer = greeted_peer();

    for (int step = 0; step < STEPS; step++) {
        const int client = (int)roll(0, CLIENTS - 1);

        if (one_in(30))
            die(client);
        else if (!clients[client].awaited)
            (one_in(40) ? delete_key : steps[roll(0, ARRAY_SIZE(steps) - 1)])(client);
        check_all();
    }
    require(seen.refusals && seen.evictions && seen.conflicts && seen.expiries);
    require(seen.wakings && seen.timeouts && seen.copies);
    require(seen.deaths_at_work || core.memory.accounts.limit); /* which keeps jobs too small */
    stop_core();
    require(RB_EMPTY(&core.memory.accounts.all));
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, the_core_agrees_with_the_model, 0, 4);
}
