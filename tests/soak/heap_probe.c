#include "tests/soak/heap_probe.h"

#include "util/system.h"

#include <malloc.h>
#include <stdlib.h>
#include <unistd.h>

#ifdef __SANITIZE_ADDRESS__
/* GCC ships no header for it. */
size_t __sanitizer_get_current_allocated_bytes(void);

uint64_t heap_in_use(void)
{
    return __sanitizer_get_current_allocated_bytes();
}
#else
uint64_t heap_in_use(void)
{
    const struct mallinfo2 heap = mallinfo2();

    return heap.uordblks + heap.hblkhd;
}
#endif

static void *answer(void *argument)
{
    const int socket = (int)(intptr_t)argument;

    while (read(socket, &(char){ 0 }, 1) == 1)
        if (write(socket, &(uint64_t){ heap_in_use() }, sizeof(uint64_t)) < 0)
            break;
    return NULL;
}

__attribute__((constructor)) static void start_probe(void)
{
    const char *socket = getenv(HEAP_PROBE_VARIABLE);
    pthread_t thread;

    if (socket && thread_start(&thread, answer, (void *)strtol(socket, NULL, 10)) == TPIER_OK)
        pthread_detach(thread);
}
