/* Names, numbers and users' text, written for people. Text is UTF-8, whatever the locale. */
#pragma once

#include <stdio.h>
#include <tpier.h>

/* A short text returned by value, so that it can be an argument of a format. */
struct phrase {
    char text[TPIER_MAX_DIMS * sizeof ", -9223372036854775808"];
};

/* "1.5 GiB", or "12 B". */
struct phrase phrase_size(uint64_t bytes);

/* As Python writes a tuple: "()", "(2,)" or "(2, 3)". */
struct phrase phrase_tuple(const int64_t *values, int count);

struct phrase phrase_dtype(DLDataType dtype);

/* "cpu", "cuda:0", or "cuda" for a GPU that this process cannot see. */
struct phrase phrase_device(const tpier_tensor *tensor);

/* In quotes, and shortened with "..." if it is long. Printing it still takes print_escaped(). */
struct phrase phrase_quote(const char *text);

/* Prints users' text, with "\xNN" for each byte that is not part of a visible character. */
void print_escaped(FILE *stream, const char *text);

/* The columns that print_escaped() fills. */
size_t escaped_width(const char *text);
