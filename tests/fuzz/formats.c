/* A whole file, for magics, versions, lengths and the formats that are refused. */
#include "tests/fuzz/stored.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    read_stored(data, size);
    return 0;
}
