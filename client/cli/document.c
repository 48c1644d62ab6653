#include "document.h"

enum {
    PARSE_BUDGET_MIB = 512, /* enough for as many ordinary tensors as a record can hold */
    MALLOC_OVERHEAD = 16,
};

static size_t budget = SIZE_MAX;

/* Never returns NULL: jansson's lexer ignores that, and goes on with a token that lacks its end. */
static void *allocate_within_budget(size_t size)
{
    if (size + MALLOC_OVERHEAD > budget) {
        complain("the file's JSON header needs more than the limit of %d MiB of memory",
                 PARSE_BUDGET_MIB);
        exit(STATUS_FAILED);
    }
    budget -= size + MALLOC_OVERHEAD;
    return allocated(malloc(size));
}

void document_setup(void)
{
    json_set_alloc_funcs(allocate_within_budget, free);
}

bool document_parse(const char *text, size_t size, json_t **document)
{
    json_error_t error;

    budget = (size_t)PARSE_BUDGET_MIB << 20;
    *document = json_loadb(text, size, JSON_REJECT_DUPLICATES, &error);
    budget = SIZE_MAX;

    if (*document)
        return true;
    if (json_error_code(&error) == json_error_null_character)
        return fail("a string holds a NUL character, at byte %d", error.position);
    return fail("%s, at byte %d", error.text, error.position);
}

void document_print(const json_t *document)
{
    json_dumpf(document, stdout, JSON_INDENT(2) | JSON_ENSURE_ASCII);
    putchar('\n');
}
