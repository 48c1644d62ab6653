/* Bash's quoting, without any of its expansions. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct shell_line {
    char **words; /* unquoted; the last is being typed, and may be empty */
    size_t n_words;
    char quote;       /* that is open at the end, or 0 */
    bool is_escaping; /* it ends in a backslash */
};

void shell_line_parse(struct shell_line *line, const char *text);
void shell_line_deinit(struct shell_line *line);

/* What to type at the end of the line so that its word gains `text`, or NULL. The caller frees it.
 */
char *shell_line_continue(const struct shell_line *line, const char *text);
