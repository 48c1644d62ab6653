/* The library's exports. */
#include "tests/sim/driver/settings.h"
#include "tests/sim/driver/sim.h"
#include "tests/sim/tally.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

__attribute__((visibility("default"))) struct tally sim_tally;

/* For a process whose memory a test cannot read. */
__attribute__((destructor)) static void save_tally(void)
{
    const char *path = getenv("TPIER_SIM_TALLY");
    FILE *file = path ? fopen(path, "wbe") : NULL;

    if (path && (!file || fwrite(&sim_tally, sizeof sim_tally, 1, file) != 1 || fclose(file)))
        sim_abort("cannot write the tally to %s", path);
}

#define DESCRIBE_CALL(name, version) { "cu" #name, version, (void *)sim_##name },

static const struct call {
    const char *symbol;
    int version;
    void *function;
} calls[] = { SIMULATED_CALLS(DESCRIBE_CALL) };

/* A later version may have another signature, so each call is served at one version alone. */
static CUdriverProcAddressQueryResult find(const char *symbol, int version, void **function)
{
    for (const struct call *call = calls; call < calls + ARRAY_SIZE(calls); call++) {
        if (strcmp(symbol, call->symbol) != 0 || version > call->version)
            continue;
        if (version < call->version)
            return CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT;
        *function = call->function;
        return CU_GET_PROC_ADDRESS_SUCCESS;
    }
    return CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
}

__attribute__((visibility("default"))) CUresult
cuGetProcAddress_v2(const char *symbol, void **pfn, int cudaVersion, cuuint64_t flags,
                    CUdriverProcAddressQueryResult *symbolStatus)
{
    if (!symbol || !pfn || cudaVersion > settings_driver_version())
        return CUDA_ERROR_INVALID_VALUE;
    if (flags > CU_GET_PROC_ADDRESS_LEGACY_STREAM)
        return CUDA_ERROR_NOT_SUPPORTED;
    *pfn = NULL;

    CUdriverProcAddressQueryResult status = find(symbol, cudaVersion, pfn);
    if (symbolStatus)
        *symbolStatus = status;
    return CUDA_SUCCESS;
}
