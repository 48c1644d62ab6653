#include "daemon/log.h"

#include "util/system.h"

#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#define FREQUENT_LINES_A_MINUTE 100

void log_at(int priority, const char *format, ...)
{
    char text[2 * ERROR_MESSAGE_SIZE];
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (fd_is_journal(STDERR_FILENO))
        fprintf(stderr, "<%d>%s\n", priority, text);
    else
        fprintf(stderr, "tpierd: %s\n", text);
}

bool log_has_room(void)
{
    static int64_t minute_ends_at;
    static unsigned lines;
    const int64_t now = clock_now();

    if (now >= minute_ends_at) {
        minute_ends_at = now + 60 * SECOND;
        lines = 0;
    }
    if (lines == FREQUENT_LINES_A_MINUTE)
        log_warning("too many warnings about clients; leaving them out for up to a minute");
    if (lines <= FREQUENT_LINES_A_MINUTE)
        lines++;
    return lines <= FREQUENT_LINES_A_MINUTE;
}
