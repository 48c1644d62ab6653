/* A tensorpier channel, on the daemon that $TPIER_SOCKET names. */
#include "bench/channels/c/link.h"

#include <tpier.h>

#define must(call) ((call) ? fail(#call, tpier_last_error()) : (void)0)

static const int64_t spins[] = {
    [WAITING_DEFAULT] = 0,
    [WAITING_POLLING] = TPIER_FOREVER,
    [WAITING_SLEEPING] = TPIER_NO_SPIN,
};

static tpier_connection *connection;

static tpier_sender *sender;
static int64_t n_elements;
static tpier_tensor *reserved;

static tpier_receiver *receiver;
static tpier_record *taken;

static void connect_once(void)
{
    if (!connection)
        must(tpier_connection_open(TPIER_OPTIONS(tpier_connection_options, .never_start = true),
                                   &connection));
}

static void *data_of(const tpier_tensor *tensor)
{
    void *data = NULL;

    must(tpier_tensor_data(tensor, &data));
    return data;
}

void sender_open(const char *link, const struct link_options *options)
{
    const tpier_sender_options *settings =
        TPIER_OPTIONS(tpier_sender_options, .capacity = IN_FLIGHT, .spin = spins[options->waiting]);

    connect_once();
    must(tpier_sender_open(connection, link, settings, &sender));
    must(tpier_sender_wait_for_groups(sender, 1, TPIER_FOREVER));
    n_elements = (int64_t)options->n_elements;
}

float *sender_obtain(void)
{
    const tpier_tensor_spec spec = { { kDLFloat, 32, 1 }, 1, &n_elements };

    must(tpier_sender_reserve(sender, &spec, 1, NULL, TPIER_FOREVER, &reserved));
    return data_of(reserved);
}

void sender_send(void)
{
    must(tpier_sender_send(sender, &(tpier_named_tensor){ "", reserved }, 1, NULL, TPIER_FOREVER));
    tpier_tensor_release(reserved);
}

void sender_forward(void)
{
    const tpier_record_info *record = tpier_record_describe(taken);
    const tpier_send_options *settings =
        TPIER_OPTIONS(tpier_send_options, .copy = TPIER_COPY_NEVER);

    must(tpier_sender_send(sender, record->tensors, record->n_tensors, settings, TPIER_FOREVER));
}

void receiver_open(const char *link, const struct link_options *options)
{
    const tpier_receiver_options *settings =
        TPIER_OPTIONS(tpier_receiver_options, .spin = spins[options->waiting]);

    connect_once();
    must(tpier_receiver_open(connection, link, settings, &receiver));
}

const float *receiver_take(void)
{
    must(tpier_receiver_recv(receiver, TPIER_FOREVER, &taken));
    return data_of(tpier_record_describe(taken)->tensors[0].tensor);
}

void receiver_drop(void)
{
    tpier_record_release(taken);
}

void ends_close(void)
{
    tpier_sender_release(sender);
    tpier_receiver_release(receiver);
    tpier_connection_release(connection);
}
