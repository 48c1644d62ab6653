#pragma once

#include "util/macros.h"

/* Writes one line to standard error. Users' text must come through label_quote(). */
PRINTF_LIKE(1, 2) void log_line(const char *format, ...);
