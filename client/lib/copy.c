#include "copy/copy.h"
#include "client/lib/arguments.h"
#include "client/lib/connection.h"
#include "client/lib/local_copy.h"

static tpier_status ask_daemon(const tpier_tensor *dst, const struct view *to,
                               const tpier_tensor *src, const struct view *from)
{
    struct message request = { .type = MSG_COPY };
    struct buffer descriptors = { 0 };

    descriptor_put(&descriptors, &dst->block->address, to);
    size_t dst_size = descriptors.size;
    descriptor_put(&descriptors, &src->block->address, from);

    struct reader both = { .rest = buffer_span(&descriptors) };
    request.copy.dst = reader_take(&both, dst_size);
    request.copy.src = both.rest;

    tpier_status status = descriptors.failed ? error_no_memory()
                                             : connection_call(dst->block->connection, &request,
                                                               MSG_DONE, NULL, NULL);
    buffer_deinit(&descriptors);
    return status;
}

tpier_status tpier_tensor_copy(tpier_tensor *dst, const tpier_tensor *src,
                               const tpier_copy_options *options)
{
    size_t no_options;
    struct view to;
    struct view from;

    REQUIRE(dst);
    REQUIRE(src);
    if (dst->info.read_only)
        return error_set(TPIER_ERR_READ_ONLY, "the copy's destination is read-only");
    tensor_get_view(dst, &to);
    tensor_get_view(src, &from);

    tpier_status status = options_read(&no_options, sizeof no_options, options);
    if (!status)
        status = copy_check(&to, &from);
    if (status || view_count(&to) == 0)
        return status;
    status = await_gpus(block_gpu_mask(dst->block) | block_gpu_mask(src->block));
    if (status)
        return status;

    tpier_connection *connection = dst->block->connection;
    if (!tpier_connection_shares(connection, src) || !connection_is_usable(connection))
        return local_copy(dst, src);

    tpier_tensor *held = NULL;
    if (src->block->connection != connection)
        status = tensor_hold(connection, src, &held);
    if (!status)
        status = ask_daemon(dst, &to, src, &from);
    tpier_tensor_release(held);
    return status;
}

static tpier_status choose_gpu(const tpier_tensor *src, DLDevice asked, struct uuid *gpu)
{
    const struct block *block = src->block;

    if (asked.device_type || !block->on_gpu)
        return device_resolve(asked, gpu);
    if (!block->segment)
        return gpu_uuid_of(block->foreign_ordinal, gpu);
    *gpu = block->segment->gpu; /* which this process need not see */
    return TPIER_OK;
}

tpier_status tpier_tensor_clone(tpier_connection *connection, const tpier_tensor *src,
                                const tpier_clone_options *options, tpier_tensor **clone)
{
    tpier_clone_options chosen;
    tpier_tensor *created = NULL;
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
        status = copy_check(&to, &from);
    if (!status)
        status = choose_gpu(src, chosen.device, &gpu);
    if (!status)
        status = tensor_alloc(connection, &to, gpu, false, &created);
    if (!status && !tpier_connection_shares(connection, src))
        tensor_prefault(created);
    if (!status)
        status = tpier_tensor_copy(created, src, NULL);

    if (status)
        tpier_tensor_release(created);
    else
        *clone = created;
    return status;
}
