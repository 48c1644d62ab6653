#include "daemon/log.h"

#include "util/system.h"

#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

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
