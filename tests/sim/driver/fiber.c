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
// NOLINTBEGIN(bugprone-reserved-identifier)
__attribute__((weak)) void __sanitizer_start_switch_fiber(void **fake_stack, const void *stack,
                                                          size_t size);
__attribute__((weak)) void __sanitizer_finish_switch_fiber(void *fake_stack, const void **old_stack,
                                                           size_t *old_size);
// NOLINTEND(bugprone-reserved-identifier)

static void announce_departure(void **fake_stack, const void *new_stack, size_t new_size)
{
    if (__sanitizer_start_switch_fiber)
        __sanitizer_start_switch_fiber(fake_stack, new_stack, new_size);
}

static void announce_arrival(void *fake_stack, const void **old_stack, size_t *old_size)
{
    if (__sanitizer_finish_switch_fiber)
        __sanitizer_finish_switch_fiber(fake_stack, old_stack, old_size);
}

static void start(struct fiber *fiber)
{
    announce_arrival(NULL, &fiber->resumer_stack, &fiber->resumer_stack_size);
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
    fiber->run = run;
    fiber->stack_pointer = fiber_prepare(guard + GUARD_SIZE + STACK_SIZE - stagger, start, fiber);
}

void fiber_resume(struct fiber *fiber)
{
    void *fake_stack = NULL;

    announce_departure(&fake_stack, fiber->stack, STACK_SIZE);
    fiber_switch(&fiber->resumer_stack_pointer, fiber->stack_pointer);
    announce_arrival(fake_stack, NULL, NULL);
}

void fiber_yield(struct fiber *fiber)
{
    void *fake_stack = NULL;

    announce_departure(&fake_stack, fiber->resumer_stack, fiber->resumer_stack_size);
    fiber_switch(&fiber->stack_pointer, fiber->resumer_stack_pointer);
    announce_arrival(fake_stack, &fiber->resumer_stack, &fiber->resumer_stack_size);
}
