/* What the driver knows of an address. */
#include "tests/sim/driver/memory.h"
#include "tests/sim/driver/settings.h"

enum {
    INVALID_ORDINAL = -2
};

static unsigned memory_type_of(const struct allocation *allocation)
{
    if (!allocation)
        return 0;
    return allocation_is_on_host(allocation) ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
}

static int ordinal_of(const struct allocation *allocation)
{
    for (int i = 0; allocation && i < settings.visible_count; i++)
        if (settings.visible[i] == allocation->resource.context->device)
            return i;
    return INVALID_ORDINAL;
}

CUresult sim_PointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **values,
                                  CUdeviceptr address)
{
    SIM_ENTER(NEEDS_INIT);

    const struct allocation *allocation = allocation_holding(address);
    for (unsigned i = 0; i < count; i++) {
        if (attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
            *(unsigned *)values[i] = memory_type_of(allocation);
        else if (attributes[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
            *(int *)values[i] = ordinal_of(allocation);
        else
            return CUDA_ERROR_NOT_SUPPORTED;
    }
    return CUDA_SUCCESS;
}
