#include "tests/sim/driver/fiber.h"

#include "tests/sim/driver/sim.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>

#define STACK_SIZE (64 * KIB)
#define GUARD_SIZE (64 * KIB) /* at least a page, on any kernel */

/* An odd number of cache lines. Without it, the tops of all stacks would share a few cache sets. */
#define STAGGER ((size_t)7 * 64)
#define MOST_STAGGER (16 * KIB)

/* In fiber_switch.S. */
void *fiber_prepare(void *stack_top, void (*start)(struct fiber *), struct fiber *fiber);
void fiber_switch(void **save_stack_pointer, void *load_stack_pointer);

/* These are NULL unless the process has AddressSanitizer, which must know of each switch. */
__attribute__((weak)) void __sanitizer_start_switch_fiber(void **fake_stack, const void *stack,
                                                          size_t size);
__attribute__((weak)) void __sanitizer_finish_switch_fiber(void *fake_stack, const void **old_stack,
                                                           size_t *old_size);

/* This is also how the bounds of a thread's own stack become known. */
static void announce_arrival(struct fiber *fiber, void *fake_stack)
{
    struct fiber *previous = fiber->entered_from;

    if (__sanitizer_finish_switch_fiber)
        __sanitizer_finish_switch_fiber(fake_stack, &previous->stack, &previous->stack_size);
}

static void start(struct fiber *fiber)
{
    announce_arrival(fiber, NULL);
    fiber->run();
    sim_abort("a fiber has ended");
}

void fiber_init(struct fiber *fiber, void (*run)(void))
{
    static size_t stagger;
    char *guard =
        mmap(NULL, GUARD_SIZE + STACK_SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    if (guard == MAP_FAILED || mprotect(guard + GUARD_SIZE, STACK_SIZE, PROT_READ | PROT_WRITE))
        sim_abort("cannot map a fiber's stack: %s", strerror(errno));
    stagger = (stagger + STAGGER) % MOST_STAGGER;
    fiber->stack = guard + GUARD_SIZE;
    fiber->stack_size = STACK_SIZE;
    fiber->run = run;
    fiber->stack_pointer = fiber_prepare(guard + GUARD_SIZE + STACK_SIZE - stagger, start, fiber);
}

void fiber_transfer(struct fiber *from, struct fiber *to)
{
    void *fake_stack = NULL;

    to->entered_from = from;
    if (__sanitizer_start_switch_fiber)
        __sanitizer_start_switch_fiber(&fake_stack, to->stack, to->stack_size);
    fiber_switch(&from->stack_pointer, to->stack_pointer);
    announce_arrival(from, fake_stack);
}
