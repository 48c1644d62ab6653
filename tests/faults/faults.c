#include "tests/faults/faults.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#if HAVE_CUDA
#include "gpu/driver.h"
#endif

static struct fault unshared;
struct fault *own_fault = &unshared;

struct fault *fault_map(const char *path)
{
    const int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    void *fault = ftruncate(fd, sizeof(struct fault))
                      ? MAP_FAILED
                      : mmap(NULL, sizeof(struct fault), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

    if (fault == MAP_FAILED)
        abort();
    close(fd);
    return fault;
}

__attribute__((constructor)) static void find_fault_file(void)
{
    const char *path = getenv(FAULT_FILE_VARIABLE);

    if (path)
        own_fault = fault_map(path);
}

static bool is_due(const char *call)
{
    int left = own_fault->countdown;

    while (left && !atomic_compare_exchange_weak(&own_fault->countdown, &left, left - 1)) {
    }
    if (left == 1)
        snprintf(own_fault->failed_call, sizeof own_fault->failed_call, "%s", call);
    return left == 1;
}

/* meson.build lists the same names. */
// NOLINTBEGIN(bugprone-reserved-identifier,bugprone-macro-parentheses)
#define WRAP(type, name, failure, cause, parameters, arguments) \
    type __real_##name parameters;                              \
    type __wrap_##name parameters;                              \
    type __wrap_##name parameters                               \
    {                                                           \
        if (!is_due(#name))                                     \
            return __real_##name arguments;                     \
        errno = cause;                                          \
        return failure;                                         \
    }

// clang-format off
WRAP(void *, malloc, NULL, ENOMEM, (size_t size), (size))
WRAP(void *, calloc, NULL, ENOMEM, (size_t n, size_t size), (n, size))
WRAP(void *, realloc, NULL, ENOMEM, (void *old, size_t size), (old, size))
WRAP(void *, reallocarray, NULL, ENOMEM, (void *old, size_t n, size_t size), (old, n, size))
WRAP(void *, aligned_alloc, NULL, ENOMEM, (size_t alignment, size_t size), (alignment, size))
WRAP(char *, strdup, NULL, ENOMEM, (const char *text), (text))
WRAP(char *, strndup, NULL, ENOMEM, (const char *text, size_t size), (text, size))
WRAP(void *, mmap64, MAP_FAILED, ENOMEM,
     (void *at, size_t size, int protection, int flags, int fd, off_t offset),
     (at, size, protection, flags, fd, offset))
WRAP(int, mprotect, -1, ENOMEM, (void *at, size_t size, int protection), (at, size, protection))
WRAP(int, madvise, -1, ENOMEM, (void *at, size_t size, int advice), (at, size, advice))
WRAP(int, memfd_create, -1, EMFILE, (const char *name, unsigned flags), (name, flags))
WRAP(int, ftruncate64, -1, ENOSPC, (int fd, off_t size), (fd, size))
WRAP(int, fallocate64, -1, ENOSPC, (int fd, int mode, off_t at, off_t size), (fd, mode, at, size))
WRAP(int, fcntl64, -1, EMFILE, (int fd, int command, long argument), (fd, command, argument))
WRAP(int, open64, -1, EMFILE, (const char *path, int flags, mode_t mode), (path, flags, mode))
WRAP(int, fstat64, -1, ENOMEM, (int fd, struct stat *about), (fd, about))
WRAP(int, eventfd, -1, EMFILE, (unsigned count, int flags), (count, flags))
WRAP(int, socket, -1, EMFILE, (int domain, int type, int protocol), (domain, type, protocol))
WRAP(int, socketpair, -1, EMFILE, (int domain, int type, int protocol, int *fds),
     (domain, type, protocol, fds))
WRAP(int, connect, -1, ENOBUFS, (int fd, const void *to, socklen_t size), (fd, to, size))
WRAP(int, accept4, -1, EMFILE, (int fd, void *from, socklen_t *size, int flags),
     (fd, from, size, flags))
WRAP(int, getsockopt, -1, ENOBUFS, (int fd, int level, int name, void *value, socklen_t *size),
     (fd, level, name, value, size))
WRAP(ssize_t, send, -1, ENOBUFS, (int fd, const void *data, size_t size, int flags),
     (fd, data, size, flags))
WRAP(ssize_t, sendmsg, -1, ENOBUFS, (int fd, const struct msghdr *header, int flags),
     (fd, header, flags))
WRAP(int, pthread_create, EAGAIN, EAGAIN,
     (pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *), void *argument),
     (thread, attributes, run, argument))
// clang-format on

/* A poll that finds nothing is no step, or the steps would differ from run to run. */
ssize_t __real_recvmsg(int fd, struct msghdr *header, int flags);
ssize_t __wrap_recvmsg(int fd, struct msghdr *header, int flags);
ssize_t __wrap_recvmsg(int fd, struct msghdr *header, int flags)
{
    const bool is_idle = (flags & MSG_DONTWAIT) && !poll(&(struct pollfd){ fd, POLLIN }, 1, 0);

    if (!is_idle && !is_due("recvmsg"))
        return __real_recvmsg(fd, header, flags);
    errno = is_idle ? EAGAIN : ENOMEM;
    return -1;
}

#if HAVE_CUDA
#define FALLIBLE_CALLS(X)     \
    X(DevicePrimaryCtxRetain) \
    X(CtxPushCurrent)         \
    X(CtxSynchronize)         \
    X(CtxRecordEvent)         \
    X(MemAlloc)               \
    X(MemHostAlloc)           \
    X(MemHostRegister)        \
    X(IpcGetMemHandle)        \
    X(MemcpyHtoDAsync)        \
    X(MemcpyDtoHAsync)        \
    X(MemcpyDtoDAsync)        \
    X(MemsetD8Async)          \
    X(StreamCreate)           \
    X(EventCreate)            \
    X(EventRecord)            \
    X(ModuleLoadData)         \
    X(ModuleGetFunction)      \
    X(LaunchKernel)

static struct driver real;

/* Each argument of these is an integer or a pointer, so one signature can pass them all on. */
#define WORDS long a, long b, long c, long d, long e, long f, long g, long h, long i, long j, long k
#define DEFINE(name)                                                                           \
    static CUresult fallible_##name(WORDS)                                                     \
    {                                                                                          \
        return is_due("cu" #name)                                                              \
                   ? CUDA_ERROR_OUT_OF_MEMORY                                                  \
                   : ((CUresult(*)(WORDS))(void *)real.name)(a, b, c, d, e, f, g, h, i, j, k); \
    }
FALLIBLE_CALLS(DEFINE)

static CUresult fallible_open(CUdeviceptr *address, CUipcMemHandle handle, unsigned flags)
{
    return is_due("cuIpcOpenMemHandle") ? CUDA_ERROR_OUT_OF_MEMORY
                                        : real.IpcOpenMemHandle(address, handle, flags);
}

static void make_driver_fallible(void)
{
    real = cuda_driver;
    cuda_driver.IpcOpenMemHandle = fallible_open;
#define REPLACE(name) cuda_driver.name = (void *)fallible_##name;
    FALLIBLE_CALLS(REPLACE)
}

tpier_status __real_driver_load(void);
tpier_status __wrap_driver_load(void);
tpier_status __wrap_driver_load(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    const tpier_status status = __real_driver_load();

    if (!status)
        pthread_once(&once, make_driver_fallible);
    return status;
}
#endif
// NOLINTEND(bugprone-reserved-identifier,bugprone-macro-parentheses)
