#include "proto/message.h"

#include "proto/limits.h"
#include "util/text.h"

#include <stdio.h>

#define PUT_U32(value) buffer_put_u32(out, value)
#define PUT_U64(value) buffer_put_u64(out, value)
#define PUT_I64(value) buffer_put_u64(out, (uint64_t)(value))
#define PUT_UUID(value) buffer_put(out, &(value), sizeof(value))
#define PUT_BYTES(value) buffer_put_span(out, value)
#define PUT_FIELD(kind, name) PUT_##kind(body->name);

#define GET_U32(field) (field) = reader_u32(in)
#define GET_U64(field) (field) = reader_u64(in)
#define GET_I64(field) (field) = (int64_t)reader_u64(in)
#define GET_UUID(field) reader_get(in, &(field), sizeof(field))
#define GET_BYTES(field) (field) = reader_span(in)
#define GET_FIELD(kind, name) GET_##kind(body->name);

#define SIZE_U32(value) 4
#define SIZE_U64(value) 8
#define SIZE_I64(value) 8
#define SIZE_UUID(value) 16
#define SIZE_BYTES(value) (4 + (value).size)
#define ADD_FIELD_SIZE(kind, name) size += SIZE_##kind(body->name);

/* One case of a switch over a message's type, which applies FIELD to each of its fields. */
#define FOR_FIELDS(NAME, name, FIELD)                              \
    case MSG_##NAME: {                                             \
        __attribute__((unused)) __auto_type body = &message->name; \
        FIELDS_##NAME(FIELD) break;                                \
    }
#define SIZE_CASE(number, NAME, name, role, fds) FOR_FIELDS(NAME, name, ADD_FIELD_SIZE)
#define PUT_CASE(number, NAME, name, role, fds) FOR_FIELDS(NAME, name, PUT_FIELD)
#define GET_CASE(number, NAME, name, role, fds) FOR_FIELDS(NAME, name, GET_FIELD)

#define KIND_CASE(number, NAME, name, role, fds)                      \
    case number: {                                                    \
        static const struct message_kind kind = { #NAME, role, fds }; \
        return &kind;                                                 \
    }

#define DEFINE_ENTRY(NAME, name)                                                          \
    void name##_put(struct buffer *out, const struct name *body)                          \
    {                                                                                     \
        size_t size = 0;                                                                  \
        FIELDS_##NAME(ADD_FIELD_SIZE);                                                    \
        buffer_put_u32(out, (uint32_t)size);                                              \
        FIELDS_##NAME(PUT_FIELD);                                                         \
    }                                                                                     \
    tpier_status name##_read(struct reader *list, struct name *body)                      \
    {                                                                                     \
        struct reader *in = &(struct reader){ .rest = reader_span(list) };                \
        FIELDS_##NAME(GET_FIELD);                                                         \
        return in->failed ? error_set(TPIER_ERR_PROTOCOL, "malformed " #NAME) : TPIER_OK; \
    }
ENTRIES(DEFINE_ENTRY)

struct uuid_name uuid_name(struct uuid uuid)
{
    struct uuid_name name = { "GPU" };
    size_t used = 3;

    for (size_t i = 0; i < sizeof uuid.bytes; i++) {
        bool starts_group = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;

        used += (size_t)snprintf(name.text + used, sizeof name.text - used, "%s%02x",
                                 starts_group ? "-" : "", uuid.bytes[i]);
    }
    return name;
}

const struct message_kind *message_kind(unsigned type)
{
    switch (type) {
        MESSAGES(KIND_CASE)
    default:
        return NULL;
    }
}

struct frame_header frame_header_read(struct reader *in)
{
    struct frame_header header;

    header.size = reader_u32(in);
    header.type = reader_u16(in);
    header.fds = reader_u16(in);
    header.id = reader_u64(in);
    return header;
}

tpier_status frame_check_size(size_t body_size)
{
    if (body_size > LIMIT_FRAME_BYTES)
        return error_set(TPIER_ERR_LIMIT, "%zu bytes pass the limit of %s in a frame", body_size,
                         label_bytes(LIMIT_FRAME_BYTES).text);
    return TPIER_OK;
}

tpier_status message_encode(struct buffer *out, const struct message *message)
{
    size_t size = 0;

    switch (message->type) {
        MESSAGES(SIZE_CASE)
    }

    tpier_status status = frame_check_size(size);
    if (status)
        return status;
    if (!buffer_reserve(out, PROTO_HEADER_SIZE + size))
        return error_no_memory();

    buffer_put_u32(out, (uint32_t)size);
    buffer_put_u16(out, (uint16_t)message->type);
    buffer_put_u16(out, message_kind(message->type)->fds);
    buffer_put_u64(out, message->id);
    switch (message->type) {
        MESSAGES(PUT_CASE)
    }
    return TPIER_OK;
}

static void read_body(struct reader *in, struct message *message)
{
    switch (message->type) {
        MESSAGES(GET_CASE)
    }
}

tpier_status message_decode(const struct frame_header *header, struct span body,
                            struct message *message)
{
    const struct message_kind *kind = message_kind(header->type);

    if (!kind)
        return error_set(TPIER_ERR_UNSUPPORTED, "unknown message type 0x%04x", header->type);

    bool needs_id = kind->role == ROLE_REQUEST || kind->role == ROLE_REPLY;
    if (needs_id != (header->id != 0))
        return error_set(TPIER_ERR_PROTOCOL, "malformed %s frame: its id must %sbe 0", kind->name,
                         needs_id ? "not " : "");
    if (header->fds != kind->fds)
        return error_set(TPIER_ERR_PROTOCOL,
                         "malformed %s frame: it declares %u file descriptors instead of %u",
                         kind->name, header->fds, kind->fds);

    struct reader in = { .rest = body };
    message->type = header->type;
    message->id = header->id;
    read_body(&in, message);

    bool may_grow = kind->role == ROLE_REPLY || kind->role == ROLE_EVENT;
    if (in.failed || (in.rest.size && !may_grow))
        return error_set(TPIER_ERR_PROTOCOL, "malformed %s frame: %zu bytes are too %s", kind->name,
                         body.size, in.failed ? "few" : "many");
    return TPIER_OK;
}
