/*
 * A link joins a peer to its socket. It polls with libuv but reads and writes by itself, because
 * libuv's streams neither send memfds nor notice lost descriptors.
 */
#pragma once

#include "daemon/core.h"

#include <uv.h>

struct links {
    uv_loop_t *loop;
    struct core *core;
    void (*settle)(struct links *links); /* called after each event */
};

/* Takes `socket`, on failure too. */
MUST_USE tpier_status link_open(struct links *links, struct peer *peer, int socket);

/* Sends what the dirty peers have to send, and links the ones that a fork has made. */
void links_flush(struct links *links);

/* Closes every link, and leaves the peers to the core. */
void links_close(struct links *links);
