/*
 * Buffers in each kind of memory, with guard bytes on both sides. They are written and read
 * without tensorpier's copies, so that those can be checked.
 */
#pragma once

#include "tests/support/daemon.h"

enum place {
    SHARED_HOST,
    PRIVATE_HOST,
    SHARED_GPU,
    PRIVATE_GPU,
    SECOND_GPU,
};

enum {
    GUARD_BYTES = 256
};

/* Every way that a copy can go: through the daemon first, and then in the client. */
struct route {
    enum place dst;
    enum place src;
};

enum {
    DAEMON_ROUTES = 5,
    ROUTES = 11
};
extern const struct route routes[ROUTES];

struct guarded {
    enum place place;
    size_t size;
    tpier_tensor *whole; /* of bytes, with the guards */
};

/* Skips the test in a build without CUDA. Does not initialise the driver. */
void require_gpu(void);

/* Also skips the test on a real GPU. */
void require_simulator(const char *reason);

DLDevice device_of(enum place place);

/* Skips the test if there is no such place. `contents` has `size` bytes. */
struct guarded guarded_new(tpier_connection *connection, enum place place, const void *contents,
                           size_t size);

/* Asserts that the buffer equals `expected`, and its guards are whole. Frees it. */
void guarded_check_and_free(struct guarded *buffer, const void *expected);

/* A view whose first element is `byte_offset` into the buffer. */
tpier_tensor *guarded_view(const struct guarded *buffer, DLDataType dtype, int64_t byte_offset,
                           int ndim, const int64_t *shape, const int64_t *strides);

/* Reads memory by its address, as a consumer of an export would. */
void read_memory(DLDevice device, const void *address, void *out, size_t size);
