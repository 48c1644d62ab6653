#include "proto/endpoint.h"

#include "util/text.h"

#include <errno.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* `su` leaves the variable pointing at another user's directory. */
static tpier_status find_runtime_directory(const char **directory)
{
    const char *path = secure_getenv("XDG_RUNTIME_DIR");
    struct stat about;

    if (!path || path[0] != '/')
        return TPIER_OK;

    const bool exists = stat(path, &about) == 0;

    /* A passing failure must not send this one process to another daemon. */
    if (!exists && (errno == ENOMEM || errno == EIO))
        return error_set_errno(TPIER_ERR_SYSTEM, "cannot examine $XDG_RUNTIME_DIR");
    if (exists && about.st_uid == geteuid())
        *directory = path;
    return TPIER_OK;
}

tpier_status endpoint_resolve(struct endpoint *endpoint, const char *path)
{
    if (path && !*path)
        return error_set(TPIER_ERR_INVALID, "the socket's path is empty");
    if (!path)
        path = secure_getenv("TPIER_SOCKET");

    *endpoint = (struct endpoint){ .address.sun_family = AF_UNIX, .named = path && *path };

    const char *runtime = NULL;
    tpier_status status = endpoint->named ? TPIER_OK : find_runtime_directory(&runtime);
    if (status)
        return status;

    char *out = endpoint->address.sun_path;
    const size_t room = sizeof endpoint->address.sun_path;
    int length;
    if (endpoint->named)
        length = snprintf(out, room, "%s", path);
    else if (runtime)
        length = snprintf(out, room, "%s/tensorpier/socket", runtime);
    else
        length = snprintf(out, room, "/tmp/tensorpier-%u/socket", geteuid());

    if ((size_t)length >= room)
        return error_set(TPIER_ERR_LIMIT,
                         "the socket path that begins %s has %d bytes; the system's limit is %zu",
                         label_quote(out, room - 1).text, length, room - 1);
    return TPIER_OK;
}

tpier_status endpoint_make_directory(const struct endpoint *endpoint, mode_t mode)
{
    struct sockaddr_un scratch = endpoint->address;
    const char *directory = dirname(scratch.sun_path);
    struct label name = label_quote(directory, strlen(directory));
    struct stat about;

    if ((mkdir(directory, mode) < 0 && errno != EEXIST) || lstat(directory, &about) < 0)
        return error_set_errno(TPIER_ERR_SYSTEM, "cannot create the directory %s", name.text);

    bool is_private = S_ISDIR(about.st_mode) && about.st_uid == geteuid() && !(about.st_mode & 077);
    if (!endpoint->named && !is_private)
        return error_set(TPIER_ERR_PERMISSION,
                         "%s must be a directory of user %u with mode 0700; remove it, or name "
                         "another socket",
                         name.text, geteuid());
    return TPIER_OK;
}

tpier_status socket_peer(int socket, struct ucred *credentials)
{
    socklen_t size = sizeof *credentials;

    if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, credentials, &size) < 0)
        return error_set_errno(TPIER_ERR_SYSTEM, "cannot identify the socket's other end");
    return TPIER_OK;
}

static tpier_status check_option(int fd, int name, int wanted, const char *kind)
{
    int value = -1;

    /* EBADF is an answer too: the descriptor was opened with O_PATH. */
    if (getsockopt(fd, SOL_SOCKET, name, &value, &(socklen_t){ sizeof value }) < 0 &&
        errno != ENOTSOCK && errno != EBADF)
        return error_set_errno(TPIER_ERR_SYSTEM, "cannot examine a socket");
    return value == wanted ? TPIER_OK : error_set(TPIER_ERR_INVALID, "it is not a %s socket", kind);
}

tpier_status socket_check_unix_stream(int fd)
{
    return check_option(fd, SO_DOMAIN, AF_UNIX, "Unix")
               ?: check_option(fd, SO_TYPE, SOCK_STREAM, "stream");
}

tpier_status socket_check_listening(int fd)
{
    return check_option(fd, SO_ACCEPTCONN, 1, "listening");
}
