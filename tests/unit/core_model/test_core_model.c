/*
 * Random requests, forks and deaths of many clients, beside a model. After every step the two agree
 * on each reply, block, byte count, key and channel.
 */
#include "tests/unit/core_model/channels.h"

enum {
    STEPS = 20000
};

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

/* A client pays for its blocks and rings, and a little for each key that it has put. */
static void check_account(int client)
{
    const struct account *account = clients[client].peer->account;
    uint64_t for_blocks = bytes_in_rings(client);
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

    follow_freeing();
    check_blocks();
    check_channels();
    FOR_KEYS(key)
        n_keys += key->version != 0;
    require(core.keys.count == n_keys);
    for (int client = 0; client < CLIENTS; client++) {
        const enum message_type unasked = last_message(clients[client].peer).type;

        require(!unasked || message_kind(unasked)->role == ROLE_EVENT);
        require(clients[client].peer->state != PEER_CUT_OFF);
        check_account(client);
    }
}

static void take_step(int client, bool with_channels)
{
    static void (*const key_steps[])(int client) = {
        allocate, allocate, allocate, release_some, release_some, release_some, release_some,
        put,      put,      put,      get,          get,          copy,         let_time_pass,
    };
    static void (*const channel_steps[])(int client) = {
        open_end, reserve, reserve, send_record, send_record, receive, receive, let_go,
    };
    static void (*const rare_steps[])(int client) = {
        close_end, close_end, close_end, toggle_anchor, delete_channel,
    };

    if (one_in(with_channels ? 100 : 30))
        die(client);
    else if (clients[client].awaited)
        return;
    else if (clients[client].must_resume)
        resume(client);
    else if (one_in(200))
        fork_child(client);
    else if (!with_channels || one_in(3))
        (one_in(40) ? delete_key : key_steps[roll(0, ARRAY_SIZE(key_steps) - 1)])(client);
    else if (one_in(30))
        rare_steps[roll(0, ARRAY_SIZE(rare_steps) - 1)](client);
    else
        channel_steps[roll(0, ARRAY_SIZE(channel_steps) - 1)](client);
}

static void require_all_cases(bool with_channels)
{
    require(seen.refusals && seen.evictions && seen.conflicts && seen.expiries);
    require(seen.wakings && seen.timeouts && seen.copies);
    require(seen.inherited_holds && seen.resumptions);
    if (!with_channels) {
        require(seen.deaths_at_work || core.memory.accounts.limit); /* that keeps jobs too small */
        return;
    }
    require(seen.records && seen.full_channels && seen.reuses && seen.pinned_slots);
    require(seen.forwards && seen.revocations && seen.inherited_slots);
    require(seen.deletions_in_use && seen.deaths_in_channels && seen.kept_by_anchors);
}

START_TEST(the_core_agrees_with_the_model)
{
    const bool with_channels = _i >= 2;

    dice = random_seeded((uint64_t)_i);
    start_core(HOST_LIMIT, _i % 2 ? MIB / 2 : 0);
    observer = greeted_peer();
    for (int client = 0; client < CLIENTS; client++)
        clients[client].peer = greeted_peer();

    for (int step = 0; step < STEPS; step++) {
        take_step((int)roll(0, CLIENTS - 1), with_channels);
        check_all();
    }
    require_all_cases(with_channels);
    stop_core();
    require(RB_EMPTY(&core.memory.accounts.all));
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, the_core_agrees_with_the_model, 0, 6);
}
