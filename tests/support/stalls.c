#include "tests/support/stalls.h"

#include "tests/support/places.h"
#include "util/system.h"

#include <errno.h>
#include <stdlib.h>
#include <time.h>

#define SHORT_STALL (8 * MILLISECOND)

void take_away(const char *call)
{
    require_simulator("takes a call away from the simulator");
    setenv("TPIER_SIM_SKIP", call, true);
}

int count_gpus(void)
{
    int count;

    framework_load();
    assert_cuda(cu.Init(0));
    assert_cuda(cu.DeviceGetCount(&count));
    return count;
}

CUstream side_stream(int ordinal)
{
    CUstream stream;

    framework_start(ordinal);
    assert_cuda(cu.StreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    return stream;
}

static void CUDA_CB hold_back(void *argument)
{
    struct stall *stall = argument;

    if (stall->length == SHORT)
        nanosleep(&(struct timespec){ .tv_nsec = SHORT_STALL }, NULL);
    while (stall->length == LONG && sem_wait(&stall->ended) && errno == EINTR)
        continue;
    stall->is_over = true;
}

void stall_begin(struct stall *stall, CUstream stream, enum stall_length length)
{
    stall->stream = stream;
    stall->length = length;
    stall->is_over = false;
    ck_assert_int_eq(sem_init(&stall->ended, 0, 0), 0);
    assert_cuda(cu.LaunchHostFunc(stream, hold_back, stall));
}

void stall_finish(struct stall *stall)
{
    sem_post(&stall->ended);
    assert_cuda(cu.StreamSynchronize(stall->stream));
    assert_cuda(cu.CtxSynchronize());
}

bool shows(tpier_connection *connection, const tpier_tensor *tensor, int value)
{
    tpier_tensor *on_host = NULL;

    assert_ok(tpier_tensor_clone(
        connection, tensor,
        TPIER_OPTIONS(tpier_clone_options, .device = HOST, .stream = TPIER_STREAM_NONE), &on_host));

    const bool same = is_filled(connection, on_host, value);
    tpier_tensor_release(on_host);
    return same;
}
