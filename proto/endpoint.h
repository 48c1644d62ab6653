/* Where the daemon listens. Both sides resolve it the same way. */
#pragma once

#include "util/error.h"

#include <stdbool.h>
#include <sys/socket.h>
#include <sys/un.h>

struct endpoint {
    struct sockaddr_un address;
    bool named; /* someone chose this path; otherwise it is the user's private default */
};

/* Takes `path`, else $TPIER_SOCKET, else the default. Creates nothing. */
MUST_USE tpier_status endpoint_resolve(struct endpoint *endpoint, const char *path);

/* Creates the socket's directory if it is missing. The default one must be this user's alone. */
MUST_USE tpier_status endpoint_make_directory(const struct endpoint *endpoint, mode_t mode);

/* Who is at the other end of a connected socket. */
MUST_USE tpier_status socket_peer(int socket, struct ucred *credentials);

/* TPIER_ERR_INVALID if it is not one, and TPIER_ERR_SYSTEM if the kernel would not say. */
MUST_USE tpier_status socket_check_unix_stream(int fd);
MUST_USE tpier_status socket_check_listening(int fd);
