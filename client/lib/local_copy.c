#include "client/lib/local_copy.h"

#include "client/lib/copy_on_write.h"
#include "copy/host.h"
#include "copy/stage.h"
#include "util/system.h"
#include "util/text.h"

#include <stdlib.h>

struct local_copy {
    struct copy_batch batch;
    void *_Atomic temporary; /* a forked child must not find it freed and still set */
    size_t n_blocks;
    struct block *blocks[]; /* each with a reference */
};

/* The ids of the shared blocks that are written lie in [least, most]. */
struct written_ids {
    uint64_t least;
    uint64_t most;
};

/* Made on first use, and kept like the contexts that they belong to. */
static struct shared_engine {
    pthread_mutex_t lock;
    struct device_engine *engine;
} engines[MAX_GPUS] = { [0 ... MAX_GPUS - 1] = { PTHREAD_MUTEX_INITIALIZER, NULL } };

/*
 * A shared block has an address in each of its mappings, so it goes by its place in its segment,
 * above any real address. Segments that coincide here cost only a needless temporary.
 */
static uint64_t identity_of(const struct block_address *address)
{
    return (UINT64_C(1) << 62) + (address->segment % (1 << 20) << 40) + address->base;
}

static struct written_ids find_written_ids(const struct pairs *pairs)
{
    struct written_ids ids = { UINT64_MAX, 0 };

    for (size_t i = 0; i < pairs->count; i++) {
        const tpier_tensor *dst = pairs->items[i].dst;

        if (dst->info.shared) {
            ids.least = MIN(ids.least, dst->block->address.id);
            ids.most = MAX(ids.most, dst->block->address.id);
        }
    }
    return ids;
}

static tpier_status take_operand(struct local_copy *copy, const tpier_tensor *tensor,
                                 struct view *view, struct copy_operand *operand)
{
    struct block *block = tensor->block;

    copy->blocks[copy->n_blocks++] = block_ref(block);
    tensor_get_view(tensor, view);
    *operand = (struct copy_operand){ .view = view, .device = COPY_HOST };

    tpier_status status = block->on_gpu ? block_ordinal(block, &operand->device) : TPIER_OK;
    if (!status)
        status = tensor_map(tensor, &operand->base);
    operand->identity = tensor->info.shared ? identity_of(&block->address) : operand->base;
    return status;
}

static tpier_status add_pair(struct local_copy *copy, const tpier_copy_pair *pair,
                             struct written_ids written)
{
    struct view views[2];
    struct copy_operand dst;
    struct copy_operand src;
    tpier_status status = take_operand(copy, pair->dst, &views[0], &dst)
                              ?: take_operand(copy, pair->src, &views[1], &src);

    if (status)
        return status;

    if (pair->src->block->on_gpu)
        block_pin_if_possible(pair->dst->block, true);
    if (pair->dst->block->on_gpu)
        block_pin_if_possible(pair->src->block, !pair->src->info.read_only);

    /* A copy-on-write mapping shows what is written to the block that it came from. */
    uint64_t origin;
    src.has_alias = copy_on_write_origin(pair->src->block, &origin) && origin >= written.least &&
                    origin <= written.most;
    return copy_batch_add(&copy->batch, &dst, &src);
}

static tpier_status prepare(struct local_copy *copy, const struct pairs *pairs)
{
    const struct written_ids written = find_written_ids(pairs);
    struct copy_batch *batch = &copy->batch;
    tpier_status status = copy_batch_set_terms(batch, &pairs->affine);

    for (size_t i = 0; i < pairs->count && !status; i++)
        if (!pair_is_empty(&pairs->items[i]))
            status = add_pair(copy, &pairs->items[i], written);
    if (!status)
        status = copy_batch_plan(batch, TEMPORARY_ON_HOST);
    if (status || !batch->temporary.size)
        return status;

    copy->temporary = malloc(batch->temporary.size);
    if (!copy->temporary)
        return error_set(TPIER_ERR_NO_MEMORY, "out of memory for this copy's temporary of %s",
                         label_bytes(batch->temporary.size).text);
    batch->temporary.base = (uintptr_t)copy->temporary;
    return TPIER_OK;
}

tpier_status local_copy_new(const struct pairs *pairs, struct local_copy **copy)
{
    struct local_copy *created =
        calloc(1, sizeof *created + 2 * pairs->count * sizeof(struct block *));

    if (!created)
        return error_no_memory();

    tpier_status status = prepare(created, pairs);
    if (status)
        local_copy_free(created);
    else
        *copy = created;
    return status;
}

void local_copy_free(struct local_copy *copy)
{
    if (!copy)
        return;
    for (size_t i = 0; i < copy->n_blocks; i++)
        block_unref(copy->blocks[i]);
    copy_batch_deinit(&copy->batch);
    free(copy->temporary);
    free(copy);
}

bool local_copy_is_trivial(const struct local_copy *copy)
{
    return copy_batch_is_trivial(&copy->batch);
}

static tpier_status run_on_gpu(struct copy_stage *stage)
{
    struct shared_engine *shared = &engines[stage->device];
    struct gpu *gpu;
    tpier_status status = gpu_context(stage->device, &gpu);

    for (int64_t step = 0; step < stage->steps && !status; step++) {
        pthread_mutex_lock(&shared->lock);
        if (!shared->engine)
            status = device_engine_new(gpu, &shared->engine);
        if (!status)
            status = device_engine_step(shared->engine, &stage->on_device);
        pthread_mutex_unlock(&shared->lock);
    }
    return status;
}

static void run_host_step(const void *stage, int64_t step)
{
    copy_stage_host_step(stage, step);
}

tpier_status local_copy_run(struct local_copy *copy)
{
    struct copy_stage stage = { .batch = &copy->batch };
    tpier_status status = TPIER_OK;

    cancellation_block();
    while (!status && copy_stage_advance(&stage)) {
        if (stage.device == COPY_HOST)
            host_run_steps(run_host_step, &stage, stage.steps,
                           stage.in_order ? 1 : HOST_COPY_ALL_CPUS);
        else
            status = run_on_gpu(&stage);
    }
    cancellation_unblock();

    /* A job's handle may be kept for long after. */
    free(atomic_exchange(&copy->temporary, NULL));
    return status;
}
