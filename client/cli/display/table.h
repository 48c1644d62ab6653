/* Text in aligned columns. Every cell is escaped, so any may hold users' text. */
#pragma once

#include "base.h"

struct table_column {
    const char *title; /* NULL in every column leaves the heading out */
    bool right_aligned;
};

struct table {
    const struct table_column *columns;
    size_t n_columns;
    char **cells; /* row after row */
    size_t n_cells;
    size_t capacity;
};

#define TABLE_OF(column_array) \
    ((struct table){ .columns = (column_array), .n_columns = ARRAY_SIZE(column_array) })

/* Fills the next cell. */
PRINTF_LIKE(2, 3) void table_add(struct table *table, const char *format, ...);

/* Prints to standard output. A table without rows prints nothing. */
void table_print(const struct table *table);

void table_deinit(struct table *table);
