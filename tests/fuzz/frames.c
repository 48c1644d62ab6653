/* Frames into the daemon's core, from several clients, with pauses and hang-ups. */
#include "tests/fuzz/peers.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    run_core((struct reader){ .rest = { data, size } });
    return 0;
}
