#include "daemon/log.h"

#include "util/error.h"

#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* The variable is inherited through redirections, so it names the stream that it means. */
static bool logging_to_journal(void)
{
    const char *journal = getenv("JOURNAL_STREAM");
    struct stat about;
    char ours[48];

    if (!journal || fstat(STDERR_FILENO, &about) < 0)
        return false;
    snprintf(ours, sizeof ours, "%ju:%ju", (uintmax_t)about.st_dev, (uintmax_t)about.st_ino);
    return strcmp(journal, ours) == 0;
}

void log_at(int priority, const char *format, ...)
{
    char text[2 * ERROR_MESSAGE_SIZE];
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (logging_to_journal())
        fprintf(stderr, "<%d>%s\n", priority, text);
    else
        fprintf(stderr, "tpierd: %s\n", text);
}
