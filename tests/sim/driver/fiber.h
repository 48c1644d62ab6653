/* Coroutines that switch without a system call, which swapcontext() makes every time. */
#pragma once

#include <stddef.h>

/*
 * A fiber never ends, and its stack lasts as long as the process. It may move between threads. One
 * that is all zeros can stand for a thread's own stack, by being the `from` of a transfer.
 */
struct fiber {
    void (*run)(void);
    void *stack_pointer;

    /* For AddressSanitizer. */
    const void *stack;
    size_t stack_size;
    struct fiber *entered_from;
};

void fiber_init(struct fiber *fiber, void (*run)(void));

/* Suspends `from`, which is running, and continues `to`, which is another. */
void fiber_transfer(struct fiber *from, struct fiber *to);
