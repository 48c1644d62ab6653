/* Preloaded into tpier, this raises $SIGNAL_MIDWAY once half of a large write is in the file. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's names are reserved
size_t fwrite(const void *data, size_t size, size_t count, FILE *stream)
{
    const char *number = getenv("SIGNAL_MIDWAY");

    if (!number || size < BUFSIZ)
        return fwrite_unlocked(data, size, count, stream);
    if (fwrite_unlocked(data, size / 2, 1, stream) == 1 && fflush(stream) == 0)
        raise((int)strtol(number, NULL, 10));
    return 0;
}
