/* A .safetensors header, a NUL, and the data. */
#include "tests/fuzz/stored.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    read_framed("", 0, sizeof(uint64_t), data, size);
    return 0;
}
