/* Host memory that the caller has mapped, and asks the driver to pin. */
#include "tests/sim/driver/memory.h"
#include "tests/sim/driver/settings.h"
#include "tests/sim/tally.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

static bool is_mapped(uint64_t start, uint64_t end, bool writable)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    char *line = NULL;
    size_t capacity = 0;

    if (!maps)
        sim_abort("cannot read /proc/self/maps");
    while (start < end && getline(&line, &capacity, maps) > 0) {
        char *rest;
        const uint64_t low = strtoull(line, &rest, 16);
        const uint64_t high = strtoull(rest + 1, &rest, 16);

        if (low <= start && start < high && rest[1] == 'r' && (!writable || rest[2] == 'w'))
            start = high;
    }
    free(line);
    fclose(maps);
    return start >= end;
}

/* A device keeps the pages, whatever becomes of their mapping. Only shared ones can be aliased. */
static uint8_t *alias_of(void *memory, size_t size)
{
    void *alias = mremap(memory, 0, size, MREMAP_MAYMOVE);

    return alias == MAP_FAILED ? memory : alias;
}

CUresult sim_MemHostRegister(void *memory, size_t size, unsigned flags)
{
    SIM_ENTER(NEEDS_SAFETY);

    const unsigned known =
        CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP | CU_MEMHOSTREGISTER_READ_ONLY;
    const bool read_only = flags & CU_MEMHOSTREGISTER_READ_ONLY;
    const uint64_t start = (uintptr_t)memory;

    if (!memory || !size || flags & ~known)
        return CUDA_ERROR_INVALID_VALUE;
    if (settings.registration < (read_only ? REGISTRATION_FULL : REGISTRATION_WRITABLE_ONLY))
        return CUDA_ERROR_NOT_SUPPORTED;
    if (allocation_meeting(start, size))
        return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    if (!is_mapped(start, start + size, !read_only))
        return CUDA_ERROR_INVALID_VALUE;

    struct allocation *allocation =
        allocation_adopt(ALLOCATION_REGISTERED, start, size, alias_of(memory, size));
    allocation->read_only = read_only;
    allocation->portable = flags & CU_MEMHOSTREGISTER_PORTABLE;
    sim_tally.registrations++;
    sim_tally.registered += size;
    return CUDA_SUCCESS;
}

CUresult sim_MemHostUnregister(void *memory)
{
    SIM_ENTER(NEEDS_NO_CAPTURE);

    struct allocation *allocation = allocation_holding((uintptr_t)memory);
    if (!allocation || allocation->kind != ALLOCATION_REGISTERED)
        return CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
    if (allocation->address != (uintptr_t)memory)
        return CUDA_ERROR_INVALID_VALUE;
    if (!is_mapped(allocation->address, allocation->address + allocation->size, false))
        sim_abort("the memory at %#" PRIx64 " was unmapped while it was registered",
                  allocation->address);
    sim_tally.registered -= allocation->size;
    allocation_release(allocation);
    return CUDA_SUCCESS;
}

/* It succeeds for pinned memory alone, which is all that tests ask of it. */
CUresult sim_MemHostGetFlags(unsigned *flags, void *memory)
{
    SIM_ENTER(NEEDS_CONTEXT);

    const struct allocation *allocation = allocation_holding((uintptr_t)memory);
    if (!allocation || !allocation_is_on_host(allocation))
        return CUDA_ERROR_INVALID_VALUE;
    *flags = allocation->portable ? CU_MEMHOSTALLOC_PORTABLE : 0;
    return CUDA_SUCCESS;
}
