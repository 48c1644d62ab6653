#include "tests/faults/scenarios.h"

#include "util/system.h"

#include <pthread.h>

/* Large enough for the daemon's workers, and for a mapping in place of a copy. */
enum {
    ROWS = 96,
    COLUMNS = 1024
};

#define PATIENTLY (30 * SECOND)

static tpier_status make(tpier_connection *connection, DLDevice device, int64_t rows,
                         int64_t columns, tpier_tensor **tensor)
{
    return tpier_tensor_alloc(connection, INT32, DIMS(rows, columns),
                              TPIER_OPTIONS(tpier_alloc_options, .device = device, .zeroed = true),
                              tensor);
}

static tpier_status import(int32_t *values, int64_t rows, int64_t columns, tpier_tensor **tensor)
{
    const DLTensor described = { values, HOST, 2, INT32, (int64_t[]){ rows, columns } };

    return tpier_tensor_import(&described, NULL, tensor);
}

/* A tensor in this process's own memory, whose elements count up. */
static tpier_status counting(int64_t rows, tpier_tensor **tensor)
{
    static int32_t values[ROWS * COLUMNS];

    for (int32_t i = 0; !values[ROWS * COLUMNS - 1]; i++)
        values[i] = i;
    return import(values, rows, rows == 1 ? 8 : COLUMNS, tensor);
}

static tpier_status check_counting(const tpier_tensor *tensor)
{
    static int32_t values[ROWS * COLUMNS];
    const int64_t *shape = tpier_tensor_describe(tensor)->shape;
    tpier_tensor *copy = NULL;

    memset(values, 0xff, sizeof values);

    tpier_status status =
        import(values, shape[0], shape[1], &copy) ?: tpier_tensor_copy(copy, tensor, NULL);
    for (int32_t i = 0; !status && i < shape[0] * shape[1]; i++)
        require(values[i] == i);
    tpier_tensor_release(copy);
    return status;
}

static bool count_key(const tpier_key_info *key, void *count)
{
    *(int *)count += strcmp(key->key, SCENARIO_NAME) == 0;
    return true;
}

static tpier_status use_a_key(tpier_connection *connection, DLDevice device)
{
    const tpier_meta meta = { "step", "7" };
    tpier_named_tensor tensors[] = { { "shared" }, { "private" } };
    tpier_record *put = NULL;
    tpier_record *got = NULL;
    tpier_tensor *scratch = NULL;
    int listed = 0;

    tpier_status status =
        counting(ROWS, &tensors[1].tensor)
            ?: make(connection, device, ROWS, COLUMNS, &tensors[0].tensor)
            ?: tpier_tensor_copy(tensors[0].tensor, tensors[1].tensor, NULL)
            ?: tpier_record_new(tensors, 2, &meta, 1, &put)
            ?: tpier_key_put(connection, SCENARIO_NAME, put, NULL, NULL)
            ?: tpier_key_list(connection, "", count_key, &listed)
            ?: tpier_key_get(connection, SCENARIO_NAME, NULL, &got)
            ?: check_counting(tpier_record_find(got, "shared"))
            ?: tpier_tensor_copy_on_write(tpier_record_find(got, "private"), &scratch)
            ?: check_counting(scratch) ?: tpier_key_delete(connection, SCENARIO_NAME);

    require(status || listed == 1);
    tpier_tensor_release(scratch);
    tpier_record_release(got);
    tpier_record_release(put);
    tpier_tensor_release(tensors[0].tensor);
    tpier_tensor_release(tensors[1].tensor);
    return status;
}

static tpier_status transpose_twice(tpier_connection *connection, DLDevice device)
{
    const tpier_clone_options *there = TPIER_OPTIONS(tpier_clone_options, .device = device);
    tpier_tensor *t[6] = { NULL };
    tpier_job *job = NULL;

    tpier_status status =
        counting(ROWS, &t[0]) ?: tpier_tensor_permute(t[0], 2, NULL, &t[1])
            ?: tpier_tensor_clone(connection, t[1], there, &t[2])
            ?: tpier_tensor_permute(t[2], 2, NULL, &t[3])
            ?: make(connection, device, ROWS, COLUMNS, &t[4])
            ?: tpier_tensor_copy_many(connection, &(tpier_copy_pair){ t[4], t[3] }, 1, NULL, &job)
            ?: tpier_job_wait(job, PATIENTLY)
            ?: tpier_tensor_clone(connection, t[4], TPIER_OPTIONS(tpier_clone_options, .device = HOST), &t[5])
            ?: check_counting(t[5]);

    tpier_job_release(job);
    for (size_t i = 0; i < ARRAY_SIZE(t); i++)
        tpier_tensor_release(t[i]);
    return status;
}

static tpier_status pass_on(tpier_sender *sender, tpier_receiver *receiver, tpier_tensor *tensor)
{
    tpier_record *record = NULL;
    tpier_status status =
        tpier_sender_send(sender, &(tpier_named_tensor){ "", tensor }, 1, NULL, PATIENTLY)
            ?: tpier_receiver_recv(receiver, PATIENTLY, &record)
            ?: check_counting(tpier_record_find(record, ""));

    tpier_record_release(record);
    return status;
}

static tpier_status use_a_channel(tpier_connection *connection, DLDevice device)
{
    const tpier_tensor_spec spec = { INT32, DIMS(ROWS, COLUMNS) };
    tpier_tensor *private = NULL;
    tpier_tensor *reserved = NULL;
    tpier_tensor *shared = NULL;
    tpier_sender *sender = NULL;
    tpier_receiver *receiver = NULL;
    int anchor = -1;
    int polled;

    tpier_status status =
        tpier_channel_anchor(connection, SCENARIO_NAME, &anchor)
            ?: tpier_receiver_open(connection, SCENARIO_NAME, TPIER_OPTIONS(tpier_receiver_options, .writable = true), &receiver)
            ?: tpier_sender_open(connection, SCENARIO_NAME, NULL, &sender)
            ?: tpier_receiver_fd(receiver, &polled) ?: counting(ROWS, &private)
            ?: tpier_sender_reserve(sender, &spec, 1, TPIER_OPTIONS(tpier_reserve_options, .device = device), PATIENTLY, &reserved)
            ?: tpier_tensor_copy(reserved, private, NULL)
            ?: pass_on(sender, receiver, reserved) ?: pass_on(sender, receiver, private)
            ?: tpier_tensor_clone(connection, private, TPIER_OPTIONS(tpier_clone_options, .device = device), &shared)
            ?: pass_on(sender, receiver, shared);

    tpier_tensor_release(shared);
    tpier_tensor_release(reserved);
    tpier_tensor_release(private);
    tpier_sender_release(sender);
    tpier_receiver_release(receiver);
    fd_close(&anchor);
    return status;
}

/* If it fails, it closes the connection, so that the requester hears of it. */
struct server {
    tpier_connection *connection;
    tpier_receiver *receiver;
    tpier_tensor *answer;
};

static void *serve_one(void *argument)
{
    const struct server *server = argument;
    tpier_record *request = NULL;
    tpier_record *reply = NULL;

    if (tpier_receiver_recv(server->receiver, PATIENTLY, &request)
            ?: tpier_record_new(&(tpier_named_tensor){ "", server->answer }, 1, NULL, 0, &reply)
            ?: tpier_record_reply(request, reply, NULL, NULL))
        tpier_connection_close(server->connection);
    tpier_record_release(reply);
    tpier_record_release(request);
    return NULL;
}

static tpier_status make_a_request(tpier_connection *connection, DLDevice device)
{
    struct server server = { connection };
    tpier_sender *sender = NULL;
    tpier_record *reply = NULL;
    pthread_t thread;

    (void)device;
    tpier_status status =
        counting(1, &server.answer)
            ?: tpier_receiver_open(connection, SCENARIO_NAME, NULL, &server.receiver)
            ?: tpier_sender_open(connection, SCENARIO_NAME, NULL, &sender)
            ?: thread_start(&thread, serve_one, &server);
    if (!status) {
        status = tpier_sender_request(sender, &(tpier_named_tensor){ "", server.answer }, 1, NULL,
                                      PATIENTLY, &reply)
                     ?: check_counting(tpier_record_find(reply, ""));
        tpier_receiver_close(server.receiver);
        pthread_join(thread, NULL);
    }
    tpier_record_release(reply);
    tpier_sender_release(sender);
    tpier_receiver_release(server.receiver);
    tpier_tensor_release(server.answer);
    return status;
}

const struct scenario scenarios[N_SCENARIOS] = {
    { "a key", use_a_key, { kDLCPU } },
    { "copies", transpose_twice, { kDLCPU } },
    { "a channel", use_a_channel, { kDLCPU } },
    { "a request", make_a_request, { kDLCPU } },
    { "a pinned key", use_a_key, { kDLCUDAHost } },
    { "copies on a GPU", transpose_twice, { kDLCUDA } },
    { "a channel on a GPU", use_a_channel, { kDLCUDA } },
};
