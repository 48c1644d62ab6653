/* What a process can learn of the devices without a context. */
#include "tests/sim/driver/device.h"

#include "tests/sim/driver/settings.h"

#include <stdio.h>

bool device_exists(CUdevice device)
{
    return device >= 0 && device < settings.visible_count;
}

CUresult sim_DeviceGetCount(int *count)
{
    SIM_ENTER(NEEDS_INIT);
    *count = settings.visible_count;
    return CUDA_SUCCESS;
}

CUresult sim_DeviceGet(CUdevice *device, int ordinal)
{
    SIM_ENTER(NEEDS_INIT);
    if (!device_exists(ordinal))
        return CUDA_ERROR_INVALID_DEVICE;
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult sim_DeviceGetName(char *name, int size, CUdevice device)
{
    SIM_ENTER(NEEDS_INIT);
    if (!device_exists(device))
        return CUDA_ERROR_INVALID_DEVICE;
    if (size <= 0)
        return CUDA_ERROR_INVALID_VALUE;
    snprintf(name, (size_t)size, "Simulated GPU %d", settings.visible[device]);
    return CUDA_SUCCESS;
}

CUresult sim_DeviceGetUuid(CUuuid *uuid, CUdevice device)
{
    SIM_ENTER(NEEDS_INIT);
    if (!device_exists(device))
        return CUDA_ERROR_INVALID_DEVICE;
    *uuid = (CUuuid){ "tpier simulator" };
    uuid->bytes[sizeof uuid->bytes - 1] = (char)settings.visible[device];
    return CUDA_SUCCESS;
}

CUresult sim_DeviceTotalMem(size_t *bytes, CUdevice device)
{
    SIM_ENTER(NEEDS_INIT);
    if (!device_exists(device))
        return CUDA_ERROR_INVALID_DEVICE;
    *bytes = settings.memory;
    return CUDA_SUCCESS;
}
