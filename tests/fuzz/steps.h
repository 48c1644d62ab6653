/* The input of a target that has state: steps, each a u8 action, a u16 type, a u16 size and a body.
 */
#pragma once

#include "proto/message.h"
#include "tests/fuzz/fuzz.h"

struct step {
    uint8_t action;
    uint16_t type;
    struct span body;
};

/* A body that runs past the end is cut short, since that still reaches a parser. */
static inline bool step_read(struct reader *in, struct step *step)
{
    step->action = 0;
    reader_get(in, &step->action, 1);
    step->type = reader_u16(in);

    const size_t size = reader_u16(in);
    step->body = reader_take(in, MIN(size, in->rest.size));
    return !in->failed;
}

/* Puts the body behind the header that its type calls for. */
static inline void step_put_frame(struct buffer *out, const struct step *step, uint64_t id)
{
    const struct message_kind *kind = message_kind(step->type);

    buffer_put_u32(out, (uint32_t)step->body.size);
    buffer_put_u16(out, step->type);
    buffer_put_u16(out, kind ? kind->fds : 0);
    buffer_put_u64(out, kind && (kind->role == ROLE_NOTICE || kind->role == ROLE_EVENT) ? 0 : id);
    buffer_put(out, step->body.data, step->body.size);
}
