/*
 * The whole terminal, borrowed. It is given back as it was on exit(), on any signal that ends the
 * process and can be caught, and for as long as the process is suspended.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Standard output must be a terminal. */
void console_open(void);
void console_close(void);

/* Replaces what is shown by these lines, which must fit. */
void console_draw(const char *lines);

enum console_event {
    CONSOLE_DEADLINE,
    CONSOLE_REDRAW, /* it has changed size, or was given back for a while */
    CONSOLE_QUIT,
};

enum console_event console_wait(int64_t deadline);
