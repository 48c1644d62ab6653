#include "tests/sim/driver/sim.h"

#include "tests/sim/driver/capture.h"
#include "tests/sim/driver/settings.h"
#include "tests/sim/driver/stream.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

CUresult sticky_fault;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_once_t init_once = PTHREAD_ONCE_INIT;

/* Read without the lock, which a forked child may have inherited from a thread that it lacks. */
static atomic_bool initialised;

static void forget_init(void)
{
    initialised = false;
}

static void init(void)
{
    settings_read();
    if (pthread_atfork(NULL, NULL, forget_init))
        sim_abort("out of memory");
    initialised = settings.visible_count > 0;
}

CUresult sim_Init(unsigned flags)
{
    if (flags)
        return CUDA_ERROR_INVALID_VALUE;
    pthread_once(&init_once, init);
    if (!settings.visible_count)
        return CUDA_ERROR_NO_DEVICE;
    return initialised ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

static CUresult check(enum precondition precondition)
{
    if (precondition >= NEEDS_NO_FAULT && sticky_fault)
        return sticky_fault;

    CUresult result = precondition >= NEEDS_CONTEXT ? context_check_current() : CUDA_SUCCESS;
    if (!result && precondition >= NEEDS_NO_CAPTURE)
        result = capture_check_context_call(context_current());
    if (!result && precondition >= NEEDS_SAFETY)
        result = capture_check_unsafe_call();
    return result;
}

CUresult sim_enter(enum precondition precondition)
{
    if (!initialised)
        return CUDA_ERROR_NOT_INITIALIZED;
    sim_lock();

    CUresult refusal = stream_owns_this_thread() ? CUDA_ERROR_NOT_PERMITTED : check(precondition);
    if (refusal)
        sim_unlock();
    return refusal;
}

void sim_leave(const CUresult *refusal)
{
    if (!*refusal)
        sim_unlock();
}

void sim_lock(void)
{
    pthread_mutex_lock(&lock);
}

void sim_unlock(void)
{
    pthread_mutex_unlock(&lock);
}

void sim_wait(pthread_cond_t *condition)
{
    pthread_cond_wait(condition, &lock);
}

void sim_abort(const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    fputs("CUDA simulator: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    abort();
}

void *sim_new(size_t size)
{
    void *memory = calloc(1, size);

    if (!memory)
        sim_abort("out of memory");
    return memory;
}
