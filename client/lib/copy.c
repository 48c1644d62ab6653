/* The public copy functions: they check everything, and choose where a copy runs. */
#include "client/lib/arguments.h"
#include "client/lib/job.h"
#include "client/lib/local_copy.h"
#include "client/lib/ordering.h"
#include "client/lib/remote_copy.h"

static tpier_status read_term(const char *name, const tpier_term *given, struct copy_term *term)
{
    struct view view;

    term->values = (struct span){ 0 };
    term->ndim = 0;
    if (!given->values && !given->ndim)
        return TPIER_OK;

    tpier_status status =
        view_init(&view, (DLDataType){ DTYPE_FLOAT, 64, 1 }, given->ndim, given->shape);
    if (!status && !given->values && view_count(&view))
        status = error_set(TPIER_ERR_INVALID, "it has a shape, but its values are NULL");
    if (status)
        return error_prefix(status, "the copy's %s", name);
    term->values = (struct span){ (const uint8_t *)given->values, view_bytes(&view) };
    term->ndim = view.ndim;
    memcpy(term->shape, view.shape, (size_t)view.ndim * sizeof *view.shape);
    return TPIER_OK;
}

static tpier_status read_terms(const tpier_term *scale, const tpier_term *shift,
                               struct copy_affine *affine)
{
    return read_term("scale", scale, &affine->scale) ?: read_term("shift", shift, &affine->shift);
}

static tpier_status read_options(const tpier_copy_options *options, struct pairs *pairs)
{
    tpier_copy_options chosen;
    tpier_status status = options_read(&chosen, sizeof chosen, options);

    pairs->stream = chosen.stream;
    return status ? status : read_terms(&chosen.scale, &chosen.shift, &pairs->affine);
}

static tpier_status check_views(const struct view *to, const struct view *from,
                                const struct copy_affine *affine)
{
    return copy_check(to, from) ?: copy_check_affine(to, from, affine);
}

static tpier_status check_pair(const tpier_copy_pair *pair, const struct copy_affine *affine)
{
    const tpier_tensor *dst = pair->dst;
    const tpier_tensor *src = pair->src;
    struct view to;
    struct view from;

    REQUIRE(dst);
    REQUIRE(src);
    if (dst->info.read_only || tpier_tensor_was_sent(dst))
        return error_set(TPIER_ERR_READ_ONLY, "the copy's destination is read-only");
    tensor_get_view(dst, &to);
    tensor_get_view(src, &from);
    return check_views(&to, &from, affine);
}

static void note_memory(const tpier_connection *connection, const tpier_copy_pair *pair,
                        struct pairs *pairs)
{
    if (pair_is_empty(pair))
        return;
    pairs->gpus |= block_gpu_mask(pair->dst->block) | block_gpu_mask(pair->src->block);
    pairs->is_private |= !tpier_connection_shares(connection, pair->dst) ||
                         !tpier_connection_shares(connection, pair->src);
}

/* Waits for the end unless `job` is given, which needs a connection. */
static tpier_status copy_here(tpier_connection *connection, const struct pairs *pairs,
                              tpier_job **job)
{
    struct local_copy *copy;
    tpier_status status = local_copy_new(pairs, &copy);

    if (status)
        return status;
    if (job)
        return job_start_local(connection, copy, job);
    status = local_copy_run(copy);
    local_copy_free(copy);
    return status;
}

tpier_status tpier_tensor_copy(tpier_tensor *dst, const tpier_tensor *src,
                               const tpier_copy_options *options)
{
    const tpier_copy_pair pair = { dst, src };
    struct pairs pairs = { .items = &pair, .count = 1 };
    tpier_status status = read_options(options, &pairs);

    if (!status)
        status = check_pair(&pair, &pairs.affine);
    if (status || pair_is_empty(&pair))
        return status;

    tpier_connection *connection = dst->block->connection;
    note_memory(connection, &pair, &pairs);
    status = await_gpu_work(connection ?: src->block->connection, pairs.gpus, pairs.stream);
    if (status)
        return status;
    if (remote_copy_is_possible(&pairs) && connection_is_usable(connection))
        return remote_copy(connection, &pairs, NULL);
    return copy_here(NULL, &pairs, NULL);
}

static tpier_status check_pairs(const tpier_connection *connection, struct pairs *pairs)
{
    if (pairs->count > LIMIT_COPY_PAIRS)
        return error_set(TPIER_ERR_LIMIT, "%zu pairs pass the limit of %d pairs in a copy",
                         pairs->count, LIMIT_COPY_PAIRS);
    for (size_t i = 0; i < pairs->count; i++) {
        if (pair_repeats(pairs, i))
            continue;

        tpier_status status = check_pair(&pairs->items[i], &pairs->affine);
        if (status)
            return error_prefix(status, "pair %zu", i);
        note_memory(connection, &pairs->items[i], pairs);
    }
    return TPIER_OK;
}

static tpier_status check_open(tpier_connection *connection)
{
    connection_lock(connection);
    const bool closed = connection->closed;
    connection_unlock(connection);
    return closed ? error_set(TPIER_ERR_CLOSED, "the connection was closed") : TPIER_OK;
}

tpier_status tpier_tensor_copy_many(tpier_connection *connection, const tpier_copy_pair *pairs,
                                    size_t n_pairs, const tpier_copy_options *options,
                                    tpier_job **job)
{
    struct pairs all = { .items = pairs, .count = n_pairs };

    REQUIRE(connection);
    if (n_pairs)
        REQUIRE(pairs);

    tpier_status status = check_open(connection);
    if (!status)
        status = read_options(options, &all);
    if (!status)
        status = check_pairs(connection, &all);
    if (!status)
        status = await_gpu_work(connection, all.gpus, all.stream);
    if (status)
        return status;
    return remote_copy_is_possible(&all) ? remote_copy(connection, &all, job)
                                         : copy_here(connection, &all, job);
}

tpier_status tpier_tensor_clone(tpier_connection *connection, const tpier_tensor *src,
                                const tpier_clone_options *options, tpier_tensor **clone)
{
    tpier_clone_options chosen;
    tpier_tensor *created = NULL;
    struct copy_affine affine;
    struct view from;
    struct view to;
    struct uuid gpu;

    REQUIRE(connection);
    REQUIRE(src);
    REQUIRE(clone);
    tensor_get_view(src, &from);

    tpier_status status = options_read(&chosen, sizeof chosen, options);
    if (!status)
        status = view_init(&to, dtype_word(chosen.dtype) ? chosen.dtype : from.dtype, from.ndim,
                           from.shape);
    if (!status)
        status = read_terms(&chosen.scale, &chosen.shift, &affine);
    if (!status)
        status = check_views(&to, &from, &affine);
    if (!status)
        status = tensor_choose_gpu(src, chosen.device, &gpu);
    /* No work can be queued on new memory. */
    if (!status)
        status = await_gpu_work(connection, block_gpu_mask(src->block), chosen.stream);
    if (!status)
        status = tensor_alloc(connection, &to, gpu, false, &created);
    if (!status && !tpier_connection_shares(connection, src))
        block_prefault(created->block);
    if (!status)
        status =
            tpier_tensor_copy(created, src,
                              TPIER_OPTIONS(tpier_copy_options, .scale = chosen.scale,
                                            .shift = chosen.shift, .stream = TPIER_STREAM_NONE));

    if (status)
        tpier_tensor_release(created);
    else
        *clone = created;
    return status;
}
