/* Reads a COPY request, and checks all of it before any byte moves. */
#include "daemon/copy_job.h"
#include "daemon/handlers.h"

#include <inttypes.h>

/* The destinations, or the sources. Neighbouring pairs mostly name the same block. */
struct side_reader {
    bool is_dst;
    struct block *block;
    struct descriptor descriptor;
    struct copy_operand operand;
};

static tpier_status read_term(struct span shape, struct span values, struct copy_term *term)
{
    struct reader in = { .rest = shape };
    tpier_status status = view_check_rank((int64_t)(shape.size / sizeof(int64_t)));

    if (status)
        return status;
    term->values = values;
    for (term->ndim = 0; in.rest.size >= sizeof(int64_t); term->ndim++)
        term->shape[term->ndim] = (int64_t)reader_u64(&in);
    if (in.rest.size)
        return error_set(TPIER_ERR_PROTOCOL, "malformed COPY frame: a shape has stray bytes");
    return TPIER_OK;
}

static int device_of(const struct core *core, struct pool *pool)
{
    return pool_is_host(pool) ? COPY_HOST : (int)(gpu_pool_of(pool) - core->gpus.pools);
}

static tpier_status change_block(struct copy_job *copy, struct peer *peer, struct side_reader *side)
{
    struct access access;
    tpier_status status = holds_find(peer, &side->descriptor.block, &access);

    if (status)
        return status;
    if (side->is_dst && !access.writable)
        return error_set(TPIER_ERR_READ_ONLY, "it is read-only");
    side->block = access.block;
    side->operand = (struct copy_operand){
        .view = &side->descriptor.view,
        .base = block_start(access.block),
        .identity = block_start(access.block),
        .device = device_of(copy->core, access.block->segment->pool),
    };
    return copy_job_keep(copy, access.block);
}

static tpier_status read_side(struct copy_job *copy, struct peer *peer, struct reader *in,
                              struct side_reader *side)
{
    const struct block_address *address = &side->descriptor.block;
    tpier_status status = descriptor_read(in, &side->descriptor);

    if (!status && (!side->block || memcmp(address, &side->block->address, sizeof *address) != 0))
        status = change_block(copy, peer, side);
    if (status)
        return error_prefix(status, "the copy's %s", side->is_dst ? "destination" : "source");
    return TPIER_OK;
}

static tpier_status read_pairs(struct copy_job *copy, struct peer *peer, struct span pairs,
                               const struct copy_affine *affine)
{
    struct side_reader dst = { .is_dst = true };
    struct side_reader src = { .is_dst = false };

    for (struct reader in = { .rest = pairs }; in.rest.size; copy->n_pairs++) {
        if (copy->n_pairs == LIMIT_COPY_PAIRS)
            return error_set(TPIER_ERR_LIMIT, "this request passes the limit of %d pairs in a copy",
                             LIMIT_COPY_PAIRS);

        tpier_status status = read_side(copy, peer, &in, &dst) ?: read_side(copy, peer, &in, &src);
        if (!status)
            status = copy_check(dst.operand.view, src.operand.view);
        if (!status)
            status = copy_check_affine(dst.operand.view, src.operand.view, affine);
        if (!status)
            status = copy_batch_add(&copy->batch, &dst.operand, &src.operand);
        if (status)
            return error_prefix(status, "pair %" PRIu64, copy->n_pairs);
    }
    return TPIER_OK;
}

tpier_status handle_copy(struct core *core, struct peer *peer, const struct message *request)
{
    const struct msg_copy *body = &request->copy;
    struct copy_job *copy = copy_job_new(core);
    struct copy_affine affine;

    if (!copy)
        return error_no_memory();

    tpier_status status = read_term(body->scale_shape, body->scale, &affine.scale);
    if (!status)
        status = read_term(body->shift_shape, body->shift, &affine.shift);
    if (!status)
        status = copy_batch_set_terms(&copy->batch, &affine);
    if (!status)
        status = read_pairs(copy, peer, body->pairs, &affine);
    if (!status)
        status = copy_job_start(copy, peer, request->id);
    if (status)
        copy_job_free(copy);
    return status;
}
