#pragma once

/* Gives a path, the caller's to free, in a new directory that exit() removes with its files. */
char *scratch_path(const char *name);
