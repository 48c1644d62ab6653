#include "display/table.h"

#include "phrase.h"

#include <stdarg.h>

enum {
    COLUMN_GAP = 2,
    FIRST_CAPACITY = 64,
};

void table_add(struct table *table, const char *format, ...)
{
    va_list arguments;
    char *cell;

    if (table->n_cells == table->capacity) {
        table->capacity = table->capacity ? 2 * table->capacity : FIRST_CAPACITY;
        table->cells = allocated(reallocarray(table->cells, table->capacity, sizeof *table->cells));
    }
    va_start(arguments, format);
    table->cells[table->n_cells++] =
        allocated(vasprintf(&cell, format, arguments) < 0 ? NULL : cell);
    va_end(arguments);
}

static void print_cell(const struct table *table, const size_t *widths, size_t column,
                       const char *text)
{
    int padding = (int)(widths[column] - escaped_width(text));
    int before = table->columns[column].right_aligned ? padding : 0;

    printf("%*s", before, "");
    print_escaped(stdout, text);
    if (column + 1 < table->n_columns)
        printf("%*s", padding - before + COLUMN_GAP, "");
    else
        putchar('\n');
}

static size_t measure_column(const struct table *table, size_t column)
{
    const char *title = table->columns[column].title;
    size_t widest = title ? escaped_width(title) : 0;

    for (size_t i = column; i < table->n_cells; i += table->n_columns) {
        size_t width = escaped_width(table->cells[i]);

        widest = width > widest ? width : widest;
    }
    return widest;
}

void table_print(const struct table *table)
{
    if (!table->n_cells || !table->n_columns)
        return;

    size_t *widths = allocate_array(table->n_columns, sizeof *widths);
    for (size_t column = 0; column < table->n_columns; column++)
        widths[column] = measure_column(table, column);
    for (size_t column = 0; column < table->n_columns && table->columns[column].title; column++)
        print_cell(table, widths, column, table->columns[column].title);
    for (size_t i = 0; i < table->n_cells; i++)
        print_cell(table, widths, i % table->n_columns, table->cells[i]);
    free(widths);
}

void table_deinit(struct table *table)
{
    for (size_t i = 0; i < table->n_cells; i++)
        free(table->cells[i]);
    free(table->cells);
    *table = (struct table){ 0 };
}
