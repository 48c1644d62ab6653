#include "client/lib/local_copy.h"

#include "copy/copy.h"
#include "copy/device.h"
#include "copy/host.h"
#include "util/system.h"

#include <stdlib.h>

enum {
    HOST = -1
};

struct operand {
    struct view view;
    uint64_t base;
    int device; /* an ordinal, or HOST */
};

/* Made on first use, and kept like the contexts that they belong to. */
static struct shared_engine {
    pthread_mutex_t lock;
    struct device_engine *engine;
} engines[MAX_GPUS] = { [0 ... MAX_GPUS - 1] = { PTHREAD_MUTEX_INITIALIZER, NULL } };

static struct copy_side side_of(const struct operand *operand)
{
    return (struct copy_side){ &operand->view, operand->base };
}

static tpier_status copy_on_gpu(int ordinal, const struct copy_layout *layout,
                                enum copy_route route)
{
    struct gpu *gpu;
    tpier_status status = gpu_context(ordinal, &gpu);

    if (status)
        return status;

    struct shared_engine *shared = &engines[ordinal];
    pthread_mutex_lock(&shared->lock);
    if (!shared->engine)
        status = device_engine_new(gpu, &shared->engine);
    if (!status)
        status = device_engine_copy(shared->engine, layout, route);
    pthread_mutex_unlock(&shared->lock);
    return status;
}

static tpier_status transfer(const struct operand *dst, const struct operand *src)
{
    struct copy_layout layout;

    copy_layout_init(&layout, side_of(dst), side_of(src));
    if (dst->device != HOST || src->device != HOST)
        return copy_on_gpu(MAX(dst->device, src->device), &layout,
                           copy_route_between(dst->device == HOST, src->device == HOST));
    host_copy_run(&layout, HOST_COPY_ALL_CPUS);
    return TPIER_OK;
}

static tpier_status transfer_through_temporary(const struct operand *dst, const struct operand *src)
{
    struct operand temporary = { .device = HOST };

    copy_temporary_view(&src->view, &temporary.view);

    void *memory = malloc(view_bytes(&temporary.view));
    if (!memory)
        return error_set(TPIER_ERR_NO_MEMORY, "out of memory for this copy's temporary");
    temporary.base = (uintptr_t)memory;

    tpier_status status = transfer(&temporary, src) ?: transfer(dst, &temporary);
    free(memory);
    return status;
}

static tpier_status operand_init(struct operand *operand, const tpier_tensor *tensor)
{
    tensor_get_view(tensor, &operand->view);
    operand->device = HOST;

    tpier_status status =
        tensor->block->on_gpu ? block_ordinal(tensor->block, &operand->device) : TPIER_OK;
    return status ? status : tensor_map(tensor, &operand->base);
}

tpier_status local_copy(const tpier_tensor *dst, const tpier_tensor *src)
{
    struct operand to;
    struct operand from;
    tpier_status status = operand_init(&to, dst) ?: operand_init(&from, src);

    if (status)
        return status;

    enum copy_overlap overlap =
        copy_overlap(side_of(&to), side_of(&from), to.device == from.device);
    if (overlap == COPY_CHANGES_NOTHING)
        return TPIER_OK;

    /* A shared block has an address in each of its mappings, the copy-on-write ones included. */
    const struct block *read = src->block->origin ? src->block->origin : src->block;
    bool aliased = dst->info.shared && read->address.id == dst->block->address.id;
    bool between_gpus = to.device != from.device && to.device != HOST && from.device != HOST;
    if (overlap == COPY_MAY_OVERLAP || aliased || between_gpus)
        return transfer_through_temporary(&to, &from);
    return transfer(&to, &from);
}
