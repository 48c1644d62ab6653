/* Requests and replies, for any number of threads on one socket. */
#include "client/lib/connection.h"
#include "client/lib/record.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <sys/socket.h>

/*
 * Most replies come sooner than a sleeping CPU wakes, so a reader polls briefly first. Where that
 * does not pay, as on a busy machine or for long requests, it soon stops trying.
 */
#define POLL_BEFORE_SLEEP (MILLISECOND / 25)
enum {
    READS_AFTER_FAILED_POLL = 256
};

struct call {
    LIST_ENTRY(call) link;
    uint64_t id;
    enum message_type expected;
    reply_handler handler;
    void *context;
    pthread_cond_t wake;
    bool done;
    int64_t began_at;
    int64_t asked_at; /* whether to go on waiting */
    struct error failure;
};

static void call_end(struct call *call, tpier_status status)
{
    error_save(&call->failure, status);
    call->done = true;
    LIST_REMOVE(call, link);
    pthread_cond_signal(&call->wake);
}

void connection_fail(tpier_connection *connection, tpier_status status)
{
    struct call *call;
    struct call *next;

    error_save(&connection->failure, status);
    outbox_deinit(&connection->outbox);
    LIST_FOREACH_SAFE(call, &connection->calls, link, next)
        call_end(call, error_restore(&connection->failure));

    /* This wakes a thread that is reading. Closing would give up the blocks still held. */
    shutdown(connection->socket, SHUT_RD);
}

void connection_forget_calls(tpier_connection *connection)
{
    struct call *call;

    LIST_FOREACH(call, &connection->calls, link) {
        error_save(&call->failure, error_set(TPIER_ERR_INTERRUPTED, "the process forked"));
        call->done = true;
    }
    LIST_INIT(&connection->calls);
    connection->n_abandoned = 0;
}

void connection_notify(tpier_connection *connection, const struct message *notice, int fd)
{
    tpier_status status = TPIER_OK;

    if (connection->failure.status)
        fd_close(&fd);
    else
        status = outbox_push(&connection->outbox, notice, fd);
    if (status)
        connection_fail(connection, status);
}

void connection_send(tpier_connection *connection)
{
    int failure = outbox_send(&connection->outbox, connection->socket);

    /* If the daemon has hung up, it may have said why, which the next read will find. */
    errno = failure;
    if (failure == EPIPE || failure == ECONNRESET)
        outbox_deinit(&connection->outbox);
    else if (failure)
        connection_fail(connection,
                        error_set_errno(TPIER_ERR_CONNECTION, "cannot reach the daemon"));
}

static tpier_status reported_failure(uint32_t status, struct span text)
{
    return error_set(status ? (tpier_status)status : TPIER_ERR_PROTOCOL, "%.*s",
                     (int)MIN(text.size, ERROR_MESSAGE_SIZE), (const char *)text.data);
}

/* Gives back the holds in a reply that nobody waits for any more. */
static tpier_status discard_reply(tpier_connection *connection, const struct message *reply)
{
    struct descriptor descriptor;

    if (reply->type == MSG_RECORD)
        return record_decline(connection, &reply->record);
    if (reply->type != MSG_TENSOR)
        return TPIER_OK;

    tpier_status status = descriptor_decode(reply->tensor.descriptor, &descriptor);
    if (!status)
        ledger_decline(connection, &descriptor.block);
    return status;
}

static tpier_status handle_reply(tpier_connection *connection, const struct message *reply)
{
    struct call *call;

    LIST_FOREACH(call, &connection->calls, link)
        if (call->id == reply->id)
            break;
    if (!call && reply->id && connection->n_abandoned) {
        connection->n_abandoned--;
        return discard_reply(connection, reply);
    }
    if (!call || (reply->type != call->expected && reply->type != MSG_FAILED))
        return error_set(TPIER_ERR_PROTOCOL, "the daemon sent %s for request %" PRIu64 " unasked",
                         message_kind(reply->type)->name, reply->id);

    if (reply->type == MSG_FAILED)
        call_end(call, reported_failure(reply->failed.status, reply->failed.text));
    else
        call_end(call, call->handler ? call->handler(connection, reply, call->context) : TPIER_OK);

    /* A forked child that has had a reply has holds of its own. */
    fd_close(&connection->parent_socket);
    return TPIER_OK;
}

static tpier_status handle_message(tpier_connection *connection, const struct message *message)
{
    int fd;

    switch (message->type) {
    case MSG_HOST_SEGMENT:
        if (!inbox_take_fd(&connection->inbox, &fd))
            return error_set(TPIER_ERR_PROTOCOL,
                             "the daemon sent a segment without its descriptor");
        return ledger_add_host_segment(&connection->ledger, &message->host_segment, fd);
    case MSG_CUDA_SEGMENT:
        return ledger_add_cuda_segment(&connection->ledger, &message->cuda_segment);
    case MSG_SEGMENT_GONE:
        return ledger_remove_segment(&connection->ledger, message->segment_gone.segment);
    case MSG_FATAL:
        return reported_failure(message->fatal.status, message->fatal.text);
    default:
        return handle_reply(connection, message);
    }
}

static tpier_status handle_frames(tpier_connection *connection)
{
    struct frame_header header;
    struct message message;
    struct span body;
    tpier_status status = TPIER_OK;

    while (!status && inbox_peek(&connection->inbox, &header)) {
        status = frame_check_size(header.size);
        if (status || !inbox_take(&connection->inbox, &header, &body))
            break;
        status = message_decode(&header, body, &message);
        if (!status)
            status = handle_message(connection, &message);
    }
    inbox_trim(&connection->inbox);
    return status;
}

static bool ticks(const tpier_connection *connection)
{
    return connection->interrupted || !connection->greeted;
}

/* Waits, without the lock, until there is room to send or something to read. */
static void await_socket(tpier_connection *connection)
{
    struct pollfd socket = { .fd = connection->socket, .events = POLLIN | POLLOUT };

    int timeout = ticks(connection) ? (int)(WAIT_TICK / MILLISECOND) : -1;
    connection_unlock(connection);
    poll(&socket, 1, timeout);
    connection_lock(connection);
}

/* For the reader, without the lock. */
static ssize_t receive(tpier_connection *connection, bool wait)
{
    if (wait && connection->reads_without_polling) {
        connection->reads_without_polling--;
    } else if (wait) {
        const int64_t give_up_at = clock_now() + POLL_BEFORE_SLEEP;

        do {
            ssize_t received = inbox_receive(&connection->inbox, connection->socket, MSG_DONTWAIT);

            if (received >= 0 || errno != EAGAIN)
                return received;
        } while (clock_now() < give_up_at);
        connection->reads_without_polling = READS_AFTER_FAILED_POLL;
    }
    return inbox_receive(&connection->inbox, connection->socket, wait ? 0 : MSG_DONTWAIT);
}

/* Reads once, without the lock, and handles what came on behalf of every caller. */
static tpier_status read_for_all(tpier_connection *connection, bool wait)
{
    tpier_status status = inbox_prepare(&connection->inbox);

    if (status)
        return status;

    connection->has_reader = true;
    connection_unlock(connection);
    ssize_t received = receive(connection, wait);
    int failure = received < 0 ? errno : 0;
    connection_lock(connection);
    connection->has_reader = false;

    if (received > 0)
        return handle_frames(connection);
    if (failure == EAGAIN || failure == EINTR)
        return TPIER_OK;
    return error_set(TPIER_ERR_CONNECTION, "the daemon has gone");
}

static void await_turn(tpier_connection *connection, struct call *call)
{
    if (ticks(connection))
        cond_wait_until(&call->wake, &connection->lock, clock_now() + WAIT_TICK);
    else
        pthread_cond_wait(&call->wake, &connection->lock);
}

static void pass_on_reading(tpier_connection *connection, const struct call *from)
{
    struct call *next = LIST_FIRST(&connection->calls);

    if (next && next == from)
        next = LIST_NEXT(next, link);
    if (next && !connection->has_reader)
        pthread_cond_signal(&next->wake);
}

bool connection_collect_abandoned(tpier_connection *connection)
{
    if (!connection->n_abandoned || connection->failure.status)
        return false;
    if (!connection->has_reader) {
        tpier_status status = read_for_all(connection, false);

        if (status)
            connection_fail(connection, status);
        pass_on_reading(connection, NULL);
    }
    return true;
}

/* Ends a call that should not go on. Its reply is discarded whenever it comes. */
static void reconsider(tpier_connection *connection, struct call *call)
{
    const int64_t now = clock_now();
    bool interrupted = false;

    if (now - call->asked_at < WAIT_TICK / 2)
        return;
    call->asked_at = now;
    if (connection->interrupted) {
        pass_on_reading(connection, call);
        connection_unlock(connection);
        interrupted = connection->interrupted(connection->context);
        connection_lock(connection);
    }

    if (call->done)
        return;
    if (interrupted) {
        call_end(call, error_set(TPIER_ERR_INTERRUPTED, "the wait was interrupted"));
        connection_notify(connection,
                          &(struct message){ .type = MSG_CANCEL, .cancel = { call->id } }, -1);
    } else if (connection->closed) {
        call_end(call, error_set(TPIER_ERR_CLOSED, "the connection was closed"));
    } else if (!connection->greeted && now - call->began_at > CONNECT_TIMEOUT) {
        call_end(call, error_set(TPIER_ERR_CONNECTION, "the daemon does not answer"));
    }
    connection->n_abandoned += call->done;
}

static void await_reply(tpier_connection *connection, struct call *call)
{
    call->began_at = call->asked_at = clock_now();
    for (connection_send(connection); !call->done; connection_send(connection)) {
        /* The daemon may not read on until its replies have been read, so never only write. */
        bool sending = outbox_pending(&connection->outbox);

        if (sending)
            await_socket(connection);
        if (!call->done && !connection->has_reader) {
            tpier_status status = read_for_all(connection, !sending);

            if (status)
                connection_fail(connection, status);
        } else if (!call->done && !sending) {
            await_turn(connection, call);
        }
        if (!call->done && ticks(connection))
            reconsider(connection, call);
    }
    pass_on_reading(connection, call);
    if ((outbox_pending(&connection->outbox) || connection->n_abandoned) && connection->greeted)
        reaper_wake(connection);
}

static tpier_status queue_request(tpier_connection *connection, struct message *request)
{
    if (connection->closed)
        return error_set(TPIER_ERR_CLOSED, "the connection was closed");
    ledger_queue_notices(connection);
    request->id = ++connection->last_id;
    return error_restore(&connection->failure) ?: outbox_push(&connection->outbox, request, -1);
}

tpier_status connection_call(tpier_connection *connection, struct message *request,
                             enum message_type expected, reply_handler handler, void *context)
{
    struct call call;

    call.expected = expected;
    call.handler = handler;
    call.context = context;
    call.wake = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    call.done = false;
    call.failure.status = TPIER_OK;

    cancellation_block(); /* the call is on this stack, and other threads point to it */
    connection_lock(connection);
    error_save(&call.failure, queue_request(connection, request));
    if (!call.failure.status) {
        call.id = request->id;
        LIST_INSERT_HEAD(&connection->calls, &call, link);
        await_reply(connection, &call);
    }
    connection_unlock(connection);
    cancellation_unblock();
    pthread_cond_destroy(&call.wake);
    return error_restore(&call.failure);
}
