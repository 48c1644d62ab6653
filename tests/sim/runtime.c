/*
 * As much of CUDA's runtime as examples/open_ipc_handle.c calls, over the driver. The real runtime
 * needs the driver's private interfaces, which the simulator lacks.
 */
#include "gpu/driver.h"

#include <cuda_runtime_api.h>
#include <string.h>

/* The two number their errors alike. */
static cudaError_t error_of(CUresult result)
{
    return (cudaError_t)result;
}

const char *cudaGetErrorString(cudaError_t error)
{
    const char *text;

    if (driver_load())
        return error_message();
    return cuda_driver.GetErrorString((CUresult)error, &text) ? "unrecognized error code" : text;
}

cudaError_t cudaGetDeviceCount(int *count)
{
    return driver_load() ? cudaErrorInitializationError
                         : error_of(cuda_driver.DeviceGetCount(count));
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *prop, int device)
{
    memset(prop, 0, sizeof *prop);
    return error_of(cuda_driver.DeviceGetUuid(&prop->uuid, device));
}

cudaError_t cudaSetDevice(int device)
{
    CUcontext context;

    return error_of(cuda_driver.DevicePrimaryCtxRetain(&context, device)
                        ?: cuda_driver.CtxPushCurrent(context));
}

cudaError_t cudaIpcOpenMemHandle(void **devPtr, cudaIpcMemHandle_t handle, unsigned flags)
{
    CUipcMemHandle same;
    CUdeviceptr address = 0;

    _Static_assert(sizeof same == sizeof handle, "the two handles are the same bytes");
    memcpy(&same, &handle, sizeof same);

    CUresult result = cuda_driver.IpcOpenMemHandle(&address, same, flags);
    *devPtr = (void *)address;
    return error_of(result);
}

cudaError_t cudaIpcCloseMemHandle(void *devPtr)
{
    return error_of(cuda_driver.IpcCloseMemHandle((CUdeviceptr)devPtr));
}

cudaError_t cudaMemcpy(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind)
{
    if (kind != cudaMemcpyDeviceToHost)
        return cudaErrorNotSupported;
    return error_of(cuda_driver.MemcpyDtoHAsync(dst, (CUdeviceptr)src, count, NULL)
                        ?: cuda_driver.CtxSynchronize());
}
