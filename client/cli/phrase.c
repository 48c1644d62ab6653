#include "phrase.h"

#include <inttypes.h>
#include <string.h>
#include <wchar.h>

enum {
    QUOTE_LIMIT = 256,
    ESCAPE_WIDTH = sizeof "\\xff" - 1,
};

struct phrase phrase_size(uint64_t bytes)
{
    struct phrase phrase;
    double scaled = (double)bytes / 1024;
    int unit = 0;

    for (; scaled >= 1024; unit++)
        scaled /= 1024;
    if (bytes < 1024)
        snprintf(phrase.text, sizeof phrase.text, "%" PRIu64 " B", bytes);
    else
        snprintf(phrase.text, sizeof phrase.text, "%.1f %ciB", scaled, "KMGTPE"[unit]);
    return phrase;
}

struct phrase phrase_tuple(const int64_t *values, int count)
{
    struct phrase phrase = { "(" };
    size_t used = 1;

    for (int i = 0; i < count; i++)
        used += (size_t)snprintf(phrase.text + used, sizeof phrase.text - used, "%s%" PRId64,
                                 i ? ", " : "", values[i]);
    snprintf(phrase.text + used, sizeof phrase.text - used, "%s)", count == 1 ? "," : "");
    return phrase;
}

struct phrase phrase_dtype(DLDataType dtype)
{
    struct phrase phrase;

    tpier_dtype_format(dtype, phrase.text);
    return phrase;
}

struct phrase phrase_device(const tpier_tensor *tensor)
{
    DLDevice device = tpier_tensor_device(tensor);
    struct phrase phrase;

    if (device.device_type == kDLCUDAHost)
        return (struct phrase){ "pinned" };
    if (device.device_type != kDLCUDA)
        return (struct phrase){ "cpu" };
    if (device.device_id < 0)
        return (struct phrase){ "cuda" };
    snprintf(phrase.text, sizeof phrase.text, "cuda:%d", device.device_id);
    return phrase;
}

struct phrase phrase_quote(const char *text)
{
    struct phrase phrase;
    size_t length = strnlen(text, QUOTE_LIMIT);

    /* Cut before a character, not at one of its continuation bytes. */
    while (length && (text[length] & 0xc0) == 0x80)
        length--;
    snprintf(phrase.text, sizeof phrase.text, "'%.*s%s'", (int)length, text,
             text[length] ? "..." : "");
    return phrase;
}

/* These count as printable, yet reorder the rest of the line. */
static bool changes_direction(wchar_t character)
{
    return (character >= 0x202a && character <= 0x202e) ||
           (character >= 0x2066 && character <= 0x2069);
}

struct glyph {
    size_t length;
    size_t width;
    bool escaped;
};

static struct glyph first_glyph(const char *text)
{
    mbstate_t state = { 0 };
    wchar_t character;
    size_t available = strnlen(text, MB_CUR_MAX);
    size_t length = mbrtowc(&character, text, available, &state);
    int width = length <= available && !changes_direction(character) ? wcwidth(character) : -1;

    if (width < 0)
        return (struct glyph){ .length = 1, .width = ESCAPE_WIDTH, .escaped = true };
    return (struct glyph){ .length = length, .width = (size_t)width };
}

void print_escaped(FILE *stream, const char *text)
{
    while (*text) {
        struct glyph glyph = first_glyph(text);

        if (glyph.escaped)
            fprintf(stream, "\\x%02x", (unsigned char)*text);
        else
            fwrite(text, 1, glyph.length, stream);
        text += glyph.length;
    }
}

size_t escaped_width(const char *text)
{
    size_t width = 0;

    while (*text) {
        struct glyph glyph = first_glyph(text);

        width += glyph.width;
        text += glyph.length;
    }
    return width;
}
