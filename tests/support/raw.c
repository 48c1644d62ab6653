#include "tests/support/raw.h"

#include "proto/endpoint.h"
#include "util/system.h"

#include <poll.h>
#include <stdio.h>

struct raw raw_connect(void)
{
    struct raw raw = { .socket = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), .segment_fd = -1 };
    struct endpoint endpoint;

    if (!daemon_pid)
        daemon_start(NULL);
    assert_ok(endpoint_resolve(&endpoint, socket_path));
    ck_assert_int_eq(connect(raw.socket, &endpoint.address, sizeof endpoint.address), 0);
    return raw;
}

struct raw raw_greeted(void)
{
    struct raw raw = raw_connect();
    struct message hello = {
        .type = MSG_HELLO,
        .hello = { PROTO_MAGIC, PROTO_VERSION, 0, span_of_string("raw") },
    };

    ck_assert_int_eq(raw_call(&raw, hello).type, MSG_WELCOME);
    return raw;
}

void raw_close(struct raw *raw)
{
    fd_close(&raw->socket);
    fd_close(&raw->segment_fd);
    inbox_deinit(&raw->inbox);
}

void raw_write(struct raw *raw, const void *bytes, size_t size)
{
    ck_assert_int_eq(send(raw->socket, bytes, size, MSG_NOSIGNAL), size);
}

void raw_write_header(struct raw *raw, struct frame_header header)
{
    struct buffer bytes = { 0 };

    buffer_put_u32(&bytes, header.size);
    buffer_put_u16(&bytes, header.type);
    buffer_put_u16(&bytes, header.fds);
    buffer_put_u64(&bytes, header.id);
    raw_write(raw, bytes.data, bytes.size);
    buffer_deinit(&bytes);
}

void raw_send(struct raw *raw, struct message message, int fd)
{
    struct outbox outbox = { 0 };

    if (message_kind(message.type)->role == ROLE_REQUEST)
        message.id = ++raw->last_id;
    assert_ok(outbox_push(&outbox, &message, fd));
    while (outbox_pending(&outbox)) {
        poll(&(struct pollfd){ .fd = raw->socket, .events = POLLOUT }, 1, -1);
        ck_assert_int_eq(outbox_send(&outbox, raw->socket), 0);
    }
    outbox_deinit(&outbox);
}

struct message raw_receive(struct raw *raw)
{
    for (;;) {
        struct frame_header header;
        struct message message;
        struct span body;

        while (!inbox_peek(&raw->inbox, &header) || !inbox_take(&raw->inbox, &header, &body)) {
            assert_ok(inbox_prepare(&raw->inbox));
            ck_assert_int_gt(inbox_receive(&raw->inbox, raw->socket, 0), 0);
        }
        assert_ok(message_decode(&header, body, &message));
        if (header.fds) {
            fd_close(&raw->segment_fd);
            ck_assert(inbox_take_fd(&raw->inbox, &raw->segment_fd));
        }
        if (message.type == MSG_FATAL || message_kind(message.type)->role != ROLE_EVENT)
            return message;
    }
}

struct message raw_call(struct raw *raw, struct message request)
{
    raw_send(raw, request, -1);
    return raw_receive(raw);
}

void assert_refusal(struct message message, enum message_type type, tpier_status status,
                    const char *text)
{
    char said[ERROR_MESSAGE_SIZE];

    ck_assert_int_eq(message.type, type);

    struct span span = type == MSG_FATAL ? message.fatal.text : message.failed.text;
    snprintf(said, sizeof said, "%.*s", (int)span.size, span.data);
    assert_contains(said, text);
    ck_assert_int_eq(type == MSG_FATAL ? message.fatal.status : message.failed.status, status);
}

void assert_cut_off(struct raw *raw, tpier_status status, const char *text)
{
    assert_refusal(raw_receive(raw), MSG_FATAL, status, text);
    ck_assert_int_le(recv(raw->socket, &(char){ 0 }, 1, 0), 0);
}

struct descriptor raw_alloc(struct raw *raw, int64_t bytes)
{
    struct message request = {
        .type = MSG_ALLOC,
        .alloc = { .dtype = dtype_word(UINT8), .shape = { (uint8_t *)&bytes, sizeof bytes } },
    };
    struct message reply = raw_call(raw, request);
    struct descriptor descriptor;

    ck_assert_int_eq(reply.type, MSG_TENSOR);
    assert_ok(descriptor_decode(reply.tensor.descriptor, &descriptor));
    return descriptor;
}
