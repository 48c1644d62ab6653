/* The work of bash's completion, so that its script knows no grammar and evaluates no name. */
#pragma once

/* tpier.bash runs `tpier --complete LINE WORD`. */
#define COMPLETION_WORD "--complete"

/*
 * `line` is the command up to the cursor, and `replaced` the end of it that bash will replace.
 * Prints the replacements, quoted, one to a line. Returns the exit status, which is 3 to ask for
 * files.
 */
int completion_print(const char *line, const char *replaced);
