#include "util/bytes.h"

#include "util/macros.h"

#include <stdlib.h>

enum {
    LEAST_CAPACITY = 256
};

int span_compare(struct span a, struct span b)
{
    size_t common = MIN(a.size, b.size);
    int order = common ? memcmp(a.data, b.data, common) : 0;

    return order ? order : COMPARE(a.size, b.size);
}

bool span_starts_with(struct span whole, struct span prefix)
{
    whole.size = MIN(whole.size, prefix.size);
    return span_compare(whole, prefix) == 0;
}

void buffer_deinit(struct buffer *buffer)
{
    free(buffer->data);
    *buffer = (struct buffer){ 0 };
}

bool buffer_reserve(struct buffer *buffer, size_t extra)
{
    if (extra <= buffer->capacity - buffer->size)
        return true;
    if (extra > SIZE_MAX / 2 - buffer->size)
        return false;

    size_t capacity = MAX(buffer->size + extra, MAX(2 * buffer->capacity, LEAST_CAPACITY));
    uint8_t *data = realloc(buffer->data, capacity);
    if (!data)
        return false;
    buffer->data = data;
    buffer->capacity = capacity;
    return true;
}
