/* Coroutines that switch without a system call, which swapcontext() makes every time. */
#pragma once

#include <stddef.h>

/* A fiber never ends, and its stack lasts as long as the process. Any thread may resume it. */
struct fiber {
    void *stack;
    void (*run)(void);
    void *stack_pointer;
    void *resumer_stack_pointer;
    const void *resumer_stack; /* for AddressSanitizer */
    size_t resumer_stack_size;
};

void fiber_init(struct fiber *fiber, void (*run)(void));

/* Runs the fiber until it yields. */
void fiber_resume(struct fiber *fiber);
void fiber_yield(struct fiber *fiber);
