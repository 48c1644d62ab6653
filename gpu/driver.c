#include "gpu/driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>

struct driver cuda_driver;

static pthread_once_t load_once = PTHREAD_ONCE_INIT;
static struct error load_failure;
static atomic_bool forked_after_init;

static tpier_status too_old(const char *symbol)
{
    return error_set(TPIER_ERR_DEVICE, "the NVIDIA driver lacks %s; install one for CUDA %d",
                     symbol, CUDA_VERSION / 1000);
}

static tpier_status find_calls(PFN_cuGetProcAddress_v12000 find)
{
#define DESCRIBE_CALL(name, version) { "cu" #name, version, (void **)&cuda_driver.name },
    static const struct {
        const char *symbol;
        int version;
        void **slot;
    } calls[] = { DRIVER_CALLS(DESCRIBE_CALL) };

    for (size_t i = 0; i < ARRAY_SIZE(calls); i++) {
        CUresult result = find(calls[i].symbol, calls[i].slot, calls[i].version,
                               CU_GET_PROC_ADDRESS_LEGACY_STREAM, NULL);

        if (result == CUDA_ERROR_STUB_LIBRARY)
            return error_set(TPIER_ERR_DEVICE,
                             "no GPU: libcuda.so.1 is the Toolkit's stub, not an NVIDIA driver");
        /* An unknown symbol is a success with NULL. */
        if (result != CUDA_SUCCESS || !*calls[i].slot)
            return too_old(calls[i].symbol);
    }
    return TPIER_OK;
}

static void note_fork(void)
{
    forked_after_init = true;
}

static tpier_status open_driver(void)
{
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);

    if (!library)
        return error_set(TPIER_ERR_DEVICE, "no GPU: the NVIDIA driver is not installed (%s)",
                         dlerror());

    PFN_cuGetProcAddress_v12000 find = dlsym(library, "cuGetProcAddress_v2");
    tpier_status status = find ? find_calls(find) : too_old("cuGetProcAddress_v2");
    if (status)
        return status;
    if (pthread_atfork(NULL, NULL, note_fork))
        return error_no_memory();
    return driver_check(cuda_driver.Init(0), "no GPU: cannot initialise CUDA");
}

static void load(void)
{
    error_save(&load_failure, open_driver());
}

tpier_status driver_load(void)
{
    if (forked_after_init)
        return error_set(TPIER_ERR_DEVICE,
                         "CUDA cannot be used in a process forked after CUDA started; start this "
                         "process with exec, or fork before the first use of a GPU");
    pthread_once(&load_once, load);
    return error_restore(&load_failure);
}

tpier_status driver_check(CUresult result, const char *doing)
{
    const char *name;
    const char *meaning;

    if (result == CUDA_SUCCESS)
        return TPIER_OK;

    tpier_status status = result == CUDA_ERROR_OUT_OF_MEMORY ? TPIER_ERR_FULL : TPIER_ERR_DEVICE;
    if (cuda_driver.GetErrorName(result, &name) || cuda_driver.GetErrorString(result, &meaning))
        return error_set(status, "%s: CUDA error %d", doing, (int)result);
    return error_set(status, "%s: %s (%s)", doing, meaning, name);
}
