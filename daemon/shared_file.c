#include "daemon/shared_file.h"

#include "util/system.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

tpier_status shared_file_create(const char *name, uint64_t size, int *fd)
{
    /* A memfd starts with mode 0777, which would let any user reopen it through /proc. */
    *fd = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (*fd >= 0 && fchmod(*fd, 0600) == 0 && ftruncate(*fd, (off_t)size) == 0)
        return TPIER_OK;
    fd_close(fd);
    return error_set_errno(TPIER_ERR_SYSTEM, "the daemon cannot create shared memory");
}

tpier_status shared_file_seal(int fd, int more_seals)
{
    if (fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL | more_seals) < 0)
        return error_set_errno(TPIER_ERR_SYSTEM, "the daemon cannot seal shared memory");
    return TPIER_OK;
}

tpier_status shared_file_copy(int fd, int *copy)
{
    *copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    if (*copy < 0)
        return error_set_errno(TPIER_ERR_SYSTEM, "the daemon cannot send shared memory");
    return TPIER_OK;
}
