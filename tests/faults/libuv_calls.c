/*
 * The calls in which libuv reports that a system call has failed. Its allocations are failed with
 * the daemon's own, since they come through daemon/transport/loop_memory.c.
 */
#include "tests/faults/faults.h"

#include <uv.h>

// clang-format off
WRAP(int, uv_loop_init, UV_EMFILE, EMFILE, (uv_loop_t *loop), (loop))
WRAP(int, uv_async_init, UV_EMFILE, EMFILE, (uv_loop_t *loop, uv_async_t *async, uv_async_cb woken),
     (loop, async, woken))
WRAP(int, uv_poll_init, UV_ENOMEM, ENOMEM, (uv_loop_t *loop, uv_poll_t *poll, int fd),
     (loop, poll, fd))
WRAP(int, uv_signal_init, UV_EMFILE, EMFILE, (uv_loop_t *loop, uv_signal_t *signal), (loop, signal))
// clang-format on
