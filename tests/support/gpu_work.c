#include "tests/support/gpu_work.h"

#include <pthread.h>
#include <signal.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

static void *tell_own_id(void *socket)
{
    const pid_t id = gettid();

    send((int)(intptr_t)socket, &id, sizeof id, MSG_NOSIGNAL);
    pause();
    return NULL;
}

void child_prepare_to_linger(const struct child *child)
{
    pthread_t thread;

    ck_assert_int_eq(pthread_create(&thread, NULL, tell_own_id, (void *)(intptr_t)child->socket),
                     0);
}

/* A traced thread stays a zombie until its tracer reaps it, and its process lasts as long. */
pid_t child_kill_slowly(const struct child *child)
{
    pid_t thread;

    ck_assert_int_eq(recv(child->socket, &thread, sizeof thread, MSG_WAITALL), sizeof thread);
    if (ptrace(PTRACE_SEIZE, thread, NULL, NULL) < 0)
        skip_test("needs ptrace()");
    kill(child->pid, SIGKILL);
    return thread;
}

void child_finish_dying(struct child *child, pid_t lingering)
{
    ck_assert_int_eq(waitpid(lingering, NULL, __WALL), lingering);
    child_kill(child);
}

#ifdef CUDA_SIM_DIR

static void CUDA_CB await_opening(void *opened)
{
    while (sem_wait(opened) < 0)
        continue;
}

void gate_close(struct gate *gate)
{
    sem_init(&gate->opened, 0, 0);
    assert_cuda(cu.StreamCreate(&gate->stream, CU_STREAM_NON_BLOCKING));
    assert_cuda(cu.LaunchHostFunc(gate->stream, await_opening, &gate->opened));
}

void gate_open(struct gate *gate)
{
    sem_post(&gate->opened);
    assert_cuda(cu.StreamSynchronize(gate->stream));
    assert_cuda(cu.StreamDestroy(gate->stream));
}

bool driver_sees_pinned(const void *address)
{
    unsigned flags;

    return cu.MemHostGetFlags(&flags, (void *)address) == CUDA_SUCCESS;
}

#endif
