/* jansson, set up so that none of its constructors can fail and no document can exhaust memory. */
#pragma once

#include "base.h"

#include <jansson.h>

/* Call this before any other function of jansson's. */
void document_setup(void);

/* Parses untrusted text, and refuses duplicate keys. */
MUST_USE bool document_parse(const char *text, size_t size, json_t **document);

/* Prints a document to standard output, in ASCII so that no control character gets through. */
void document_print(const json_t *document);

static inline void document_set_count(json_t *object, const char *field, uint64_t count)
{
    json_object_set_new(object, field, json_integer((json_int_t)count));
}
