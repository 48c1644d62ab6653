/* Replies and events into the library. The first step's bytes choose calls; the rest answer them.
 */
#include "tests/fuzz/script.h"
#include "tests/fuzz/usage.h"

static const DLDataType byte = { kDLUInt, 8, 1 };
static const int64_t shape[] = { 2, 3 };

static const char *socket_path;
static tpier_connection *connection;
static tpier_record *kept; /* across later calls and events */

static bool use_key(const tpier_key_info *key, void *unused)
{
    use_text(key->key);
    return !unused;
}

static bool use_change(const char *key, void *unused)
{
    use_text(key);
    return !unused;
}

static bool use_gpu(const tpier_gpu_info *gpu, void *unused)
{
    use_text(gpu->uuid);
    use_text(gpu->name);
    return !unused;
}

static bool use_client(const tpier_client_info *client, void *unused)
{
    use_text(client->name);
    return !unused;
}

static bool use_channel(const tpier_channel_info *channel, void *unused)
{
    use_text(channel->name);
    for (size_t i = 0; i < channel->n_senders; i++)
        use_text(channel->senders[i]->name);
    for (size_t i = 0; i < channel->n_groups; i++) {
        use_text(channel->groups[i]->name);
        for (size_t j = 0; j < channel->groups[i]->n_members; j++)
            use_text(channel->groups[i]->members[j]->name);
    }
    return !unused;
}

static tpier_status allocate(void)
{
    tpier_tensor *tensor = NULL;
    const tpier_status status = tpier_tensor_alloc(connection, byte, 2, shape, NULL, &tensor);

    if (!status)
        use_tensor(tensor);
    tpier_tensor_release(tensor);
    return status;
}

static tpier_status get(void)
{
    tpier_record *record;
    const tpier_status status = tpier_key_get(connection, "k", NULL, &record);

    if (!status) {
        tpier_record_release(kept);
        kept = record;
    }
    return status;
}

static tpier_status put(void)
{
    return kept ? tpier_key_put(connection, "k", kept, NULL, &(uint64_t){ 0 }) : TPIER_OK;
}

static tpier_status list_keys(void)
{
    return tpier_key_list(connection, "", use_key, NULL);
}

static tpier_status list_changes(void)
{
    return tpier_key_list_changes(connection, "", &(tpier_key_cursor){ 0 }, 0, use_change, NULL);
}

static tpier_status list_gpus(void)
{
    return tpier_connection_list_gpus(connection, use_gpu, NULL);
}

static tpier_status list_clients(void)
{
    return tpier_connection_list_clients(connection, use_client, NULL);
}

static tpier_status list_channels(void)
{
    return tpier_channel_list(connection, "", use_channel, NULL);
}

static tpier_status count(void)
{
    return tpier_connection_stats(connection, &(tpier_stats){ .size = sizeof(tpier_stats) });
}

static tpier_status describe(void)
{
    tpier_daemon_info info = { .size = sizeof info };
    const tpier_status status = tpier_connection_describe_daemon(connection, &info);

    assert(status || (memchr(info.version, 0, sizeof info.version) &&
                      memchr(info.gpu_problem, 0, sizeof info.gpu_problem)));
    return status;
}

static tpier_status send(void)
{
    tpier_sender *sender = NULL;
    tpier_named_tensor named = { "", NULL };
    tpier_status status =
        tpier_sender_open(connection, "c", NULL, &sender)
            ?: tpier_sender_reserve(sender, &(tpier_tensor_spec){ byte, 2, shape }, 1, NULL, 0,
                                    &named.tensor);

    if (!status) {
        use_tensor(named.tensor);
        status = tpier_sender_send(sender, &named, 1, NULL, 0);
    }
    tpier_tensor_release(named.tensor);
    tpier_sender_release(sender);
    return status;
}

static tpier_status receive(void)
{
    tpier_receiver *receiver = NULL;
    tpier_record *record = NULL;
    const tpier_status status = tpier_receiver_open(connection, "c", NULL, &receiver)
                                    ?: tpier_receiver_recv(receiver, 0, &record);

    tpier_record_release(record);
    tpier_receiver_release(receiver);
    return status;
}

/* seeds.py has the same order. */
static tpier_status (*const calls[])(void) = {
    allocate,     get,           put,   list_keys, list_changes, list_gpus,
    list_clients, list_channels, count, describe,  send,         receive,
};

static void make_calls(struct span choices)
{
    for (size_t i = 0; i < choices.size; i++) {
        if (calls[choices.data[i] % ARRAY_SIZE(calls)]())
            use_text(tpier_last_error());
        if (kept)
            use_record(kept);
    }
    tpier_record_release(kept);
    kept = NULL;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct reader steps = { .rest = { data, size } };
    struct step first;

    step_read(&steps, &first);
    socket_path = socket_path ?: script_listen();
    script_begin(steps);
    if (!tpier_connection_open(TPIER_OPTIONS(tpier_connection_options, .socket = socket_path),
                               &connection)) {
        make_calls(first.body);
        tpier_connection_release(connection);
    }
    script_end();
    return 0;
}
