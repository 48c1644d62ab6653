/* Lines on standard error, with their priority if that is systemd's journal. */
#pragma once

#include "util/macros.h"

#include <syslog.h>

/* Users' text must come through label_quote(). */
PRINTF_LIKE(2, 3) void log_at(int priority, const char *format, ...);

#define log_error(...) log_at(LOG_ERR, __VA_ARGS__)       /* the daemon cannot do its job */
#define log_warning(...) log_at(LOG_WARNING, __VA_ARGS__) /* a client lost something */
#define log_line(...) log_at(LOG_INFO, __VA_ARGS__)
