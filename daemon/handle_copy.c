/*
 * A copy is one transfer, or two through a temporary: when its views may overlap, and between two
 * GPUs. It keeps its blocks alive, and runs to its end even if its client dies.
 */
#include "copy/copy.h"
#include "copy/host.h"
#include "daemon/handlers.h"

#include <stdlib.h>

/* A copy this small takes less time than waking a worker does. */
enum {
    ELEMENTS_ON_THE_LOOP = 1024,
    BYTES_ON_THE_LOOP = 32 << 10
};

struct operand {
    struct block *block;
    struct view view;
};

struct copy_request {
    struct pending pending;
    struct core *core;
    struct operand dst;
    struct operand src;
    struct operand temporary;
    struct allocation allocation;

    /* The transfer that is running. */
    struct job job;
    struct host_copy on_host;
    struct gpu_pool *gpu;
    struct copy_layout layout;
    enum copy_route route;
};

static struct pool *pool_of(const struct operand *operand)
{
    return operand->block->segment->pool;
}

static struct copy_side side_of(const struct operand *operand)
{
    return (struct copy_side){ &operand->view, block_start(operand->block) };
}

static tpier_status run_on_host(struct job *job, int64_t step)
{
    host_copy_step(&CONTAINER_OF(job, struct copy_request, job)->on_host, step);
    return TPIER_OK;
}

static tpier_status run_on_gpu(struct job *job, int64_t step)
{
    const struct copy_request *copy = CONTAINER_OF(job, struct copy_request, job);

    (void)step;
    return gpu_pool_copy(copy->gpu, &copy->layout, copy->route);
}

static bool is_trivial(const struct host_copy *copy)
{
    const struct copy_plan *plan = &copy->plan;

    return copy->steps == 1 && (plan->bytes >> plan->width_log2 <= ELEMENTS_ON_THE_LOOP ||
                                (plan->kind == COPY_FLAT && plan->bytes <= BYTES_ON_THE_LOOP));
}

static void transfer(struct copy_request *copy, const struct operand *dst,
                     const struct operand *src, void (*then)(struct job *, tpier_status))
{
    const bool to_host = pool_is_host(pool_of(dst));
    const bool from_host = pool_is_host(pool_of(src));

    copy_layout_init(&copy->layout, side_of(dst), side_of(src));
    copy->job.finish = then;
    if (!to_host || !from_host) {
        copy->gpu = gpu_pool_of(pool_of(to_host ? src : dst));
        copy->route = copy_route_between(to_host, from_host);
        copy->job.run = run_on_gpu;
        copy->job.steps = 1;
        lane_submit(&copy->gpu->lane, &copy->job);
        return;
    }

    host_copy_init(&copy->on_host, &copy->layout, tile_kernels_best());
    if (is_trivial(&copy->on_host)) {
        then(&copy->job, run_on_host(&copy->job, 0));
        return;
    }
    copy->job.run = run_on_host;
    copy->job.steps = copy->on_host.steps;
    lane_submit(&copy->core->copiers, &copy->job);
}

static void finish(struct job *job, tpier_status status)
{
    struct copy_request *copy = CONTAINER_OF(job, struct copy_request, job);
    struct peer *peer = pending_end(&copy->pending);

    if (!status) {
        copy->core->copies++;
        copy->core->bytes_copied += view_bytes(&copy->dst.view);
    }
    if (peer)
        peer_send_status(peer, copy->pending.id, status);
    block_unref(copy->temporary.block);
    block_unref(copy->src.block);
    block_unref(copy->dst.block);
    free(copy);
}

static void leave_temporary(struct job *job, tpier_status status)
{
    struct copy_request *copy = CONTAINER_OF(job, struct copy_request, job);

    if (status)
        finish(job, status);
    else
        transfer(copy, &copy->dst, &copy->temporary, finish);
}

static void enter_temporary(struct allocation *allocation, tpier_status status)
{
    struct copy_request *copy = CONTAINER_OF(allocation, struct copy_request, allocation);

    copy->temporary.block = allocation->block;
    if (status) {
        name_largest_holders(copy->core, allocation->pool, status);
        finish(&copy->job, error_prefix(status, "this copy needs a temporary"));
    } else {
        transfer(copy, &copy->temporary, &copy->src, leave_temporary);
    }
}

static void go_through_temporary(struct copy_request *copy, struct pool *pool)
{
    copy_temporary_view(&copy->src.view, &copy->temporary.view);
    copy->allocation = (struct allocation){
        .pool = pool,
        .size = view_bytes(&copy->temporary.view),
        .done = enter_temporary,
    };
    pool->ops->allocate(&copy->allocation);
}

static void start(struct copy_request *copy)
{
    struct pool *to = pool_of(&copy->dst);
    struct pool *from = pool_of(&copy->src);
    enum copy_overlap overlap =
        copy_overlap(side_of(&copy->dst), side_of(&copy->src), copy->dst.block == copy->src.block);

    if (overlap == COPY_CHANGES_NOTHING)
        finish(&copy->job, TPIER_OK);
    else if (overlap == COPY_MAY_OVERLAP)
        go_through_temporary(copy, from);
    else if (to != from && !pool_is_host(to) && !pool_is_host(from))
        go_through_temporary(copy, &copy->core->host.pool);
    else
        transfer(copy, &copy->dst, &copy->src, finish);
}

static tpier_status read_operand(struct peer *peer, struct span bytes, bool is_dst,
                                 struct operand *operand)
{
    struct descriptor descriptor;
    struct hold *hold;
    tpier_status status = descriptor_decode(bytes, &descriptor);

    if (!status)
        status = holds_find(&peer->holds, &descriptor.block, &hold);
    if (!status && is_dst && !hold->writable)
        status = error_set(TPIER_ERR_READ_ONLY, "it is read-only");
    if (status)
        return error_prefix(status, "the copy's %s", is_dst ? "destination" : "source");
    *operand = (struct operand){ hold->block, descriptor.view };
    return TPIER_OK;
}

tpier_status handle_copy(struct core *core, struct peer *peer, const struct message *request)
{
    struct copy_request *copy = malloc(sizeof *copy);

    if (!copy)
        return error_no_memory();

    tpier_status status = read_operand(peer, request->copy.dst, true, &copy->dst);
    if (!status)
        status = read_operand(peer, request->copy.src, false, &copy->src);
    if (!status)
        status = copy_check(&copy->dst.view, &copy->src.view);
    if (!status)
        status = pending_begin(&copy->pending, peer, request->id);
    if (status) {
        free(copy);
        return status;
    }

    copy->core = core;
    copy->temporary.block = NULL;
    block_ref(copy->dst.block);
    block_ref(copy->src.block);
    start(copy);
    return TPIER_OK;
}
