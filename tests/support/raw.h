/* A client that speaks frames directly, so that it can say what the library never would. */
#pragma once

#include "proto/record.h"
#include "proto/wire.h"
#include "tests/support/daemon.h"

struct raw {
    struct inbox inbox;
    uint64_t last_id;
    int socket;
    int segment_fd; /* the latest descriptor received */
};

struct raw raw_connect(void); /* says nothing */
struct raw raw_greeted(void);
void raw_close(struct raw *raw);

void raw_write(struct raw *raw, const void *bytes, size_t size);
void raw_write_header(struct raw *raw, struct frame_header header);

/* Gives a request its id. Takes `fd` (-1 for none). */
void raw_send(struct raw *raw, struct message message, int fd);

/* The next reply, or FATAL. It is valid until the next read. */
struct message raw_receive(struct raw *raw);
struct message raw_call(struct raw *raw, struct message request);

/* The message must be of `type`, FAILED or FATAL, and carry that status and text. */
void assert_refusal(struct message message, enum message_type type, tpier_status status,
                    const char *text);

/* The daemon must say why, and then hang up. */
void assert_cut_off(struct raw *raw, tpier_status status, const char *text);

struct descriptor raw_alloc(struct raw *raw, int64_t bytes);
