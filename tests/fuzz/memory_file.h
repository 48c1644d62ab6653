#pragma once

#include "tests/fuzz/fuzz.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

/* A sparse memfd, sealed as the daemon seals a segment or a ring. */
static inline int sealed_file(uint64_t size)
{
    const int fd = memfd_create("fuzz", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    const int failed = ftruncate(fd, (off_t)size) || fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK);

    assert(!failed);
    return fd;
}
