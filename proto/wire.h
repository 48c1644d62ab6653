/*
 * Frames and their file descriptors on a Unix stream socket. An outbox and an inbox are plain
 * buffers; only outbox_send() and inbox_receive() touch a socket.
 */
#pragma once

#include "proto/message.h"

#include <sys/types.h>

/* All zeros is an empty outbox. */
struct outbox {
    struct buffer bytes;
    size_t sent;
    struct buffer attachments; /* the descriptors not yet sent, in order */
};

void outbox_deinit(struct outbox *outbox);

/* Queues a message, whole or not at all. Takes `fd` (-1 for none), on failure too. */
MUST_USE tpier_status outbox_push(struct outbox *outbox, const struct message *message, int fd);

static inline size_t outbox_pending(const struct outbox *outbox)
{
    return outbox->bytes.size - outbox->sent;
}

size_t outbox_pending_fds(const struct outbox *outbox);

/* Sends what the socket takes without waiting. Returns 0, or the errno of a failure. */
MUST_USE int outbox_send(struct outbox *outbox, int socket);

enum {
    INBOX_MAX_FDS = 8
};

/* All zeros is an empty inbox. */
struct inbox {
    struct buffer bytes;
    size_t consumed;
    int fds[INBOX_MAX_FDS]; /* -1 stands for one that the kernel could not deliver */
    unsigned n_fds;
    bool flooded; /* more descriptors came than frames can account for */
    pid_t sender; /* of the latest bytes, if the socket has SO_PASSCRED */
};

void inbox_deinit(struct inbox *inbox);

static inline size_t inbox_pending(const struct inbox *inbox)
{
    return inbox->bytes.size - inbox->consumed;
}

static inline bool inbox_is_full(const struct inbox *inbox)
{
    return inbox->bytes.size == inbox->bytes.capacity;
}

/* Makes room for the next read. Spans into the inbox are invalid afterwards. */
MUST_USE tpier_status inbox_prepare(struct inbox *inbox);

/* One recvmsg() into a prepared inbox, with its result and errno. Allocates nothing. */
MUST_USE ssize_t inbox_receive(struct inbox *inbox, int socket, int flags);

/* Gives the next frame's header, if that much has arrived. */
bool inbox_peek(const struct inbox *inbox, struct frame_header *header);

/* Removes the frame that inbox_peek() showed, if all of it has arrived. */
bool inbox_take(struct inbox *inbox, const struct frame_header *header, struct span *body);

/* Hands over the oldest descriptor, which is -1 if it was lost. False if none came. */
bool inbox_take_fd(struct inbox *inbox, int *fd);

/* Drops up to `size` bytes, and returns how many there were. */
size_t inbox_skip(struct inbox *inbox, size_t size);

/* Frees a large buffer that holds little. Spans into the inbox are invalid afterwards. */
void inbox_trim(struct inbox *inbox);
