/*
 * A copy between the host and a GPU goes piece by piece through staging buffers:
 *
 *     host view <-CPU-> pinned buffer <-DMA-> device buffer <-kernel-> device view
 *
 * A piece is packed in the host side's own order and dtype, so the CPU does the least and the GPU
 * permutes and converts. Where the device side has that order too, the DMA reaches it directly.
 * Two stages take turns, so the CPU works on one piece while the GPU works on the other.
 */
#include "copy/device.h"

#include "copy/convert.h"
#include "copy/host.h"
#include "copy/launch.h"
#include "copy/pieces.h"
#include "copy/plan.h"

#include <stdlib.h>

#define STAGE_BYTES (4 * MIB)

/* Costs are in bytes moved within the device. A step should take a few milliseconds at most. */
#define STEP_COST ((int64_t)GIB)
#define BUS_COST 32          /* of a byte to or from the host */
#define COPY_COST (64 << 10) /* of planning one copy */

enum {
    STAGES = 2
};

struct stage {
    struct gpu_stream *stream;
    void *pinned;
    uint64_t device;
    bool must_unpack; /* once the stream has finished */
    struct copy_layout unpack;
};

struct device_engine {
    struct gpu *gpu;
    struct kernel_set kernels;
    struct stage stages[STAGES];
};

tpier_status device_engine_new(struct gpu *gpu, struct device_engine **engine)
{
    struct device_engine *created = calloc(1, sizeof *created);

    if (!created)
        return error_no_memory();
    created->gpu = gpu;

    tpier_status status = kernel_set_load(&created->kernels, gpu);
    for (int i = 0; i < STAGES && !status; i++) {
        struct stage *stage = &created->stages[i];

        status = gpu_stream_new(gpu, &stage->stream);
        if (!status)
            status = gpu_pinned_alloc(gpu, STAGE_BYTES, &stage->pinned);
        if (!status)
            status = gpu_memory_alloc(gpu, STAGE_BYTES, &stage->device);
    }
    if (status) {
        device_engine_free(created);
        return status;
    }
    *engine = created;
    return TPIER_OK;
}

void device_engine_free(struct device_engine *engine)
{
    if (!engine)
        return;
    for (int i = 0; i < STAGES; i++) {
        gpu_memory_free(engine->gpu, engine->stages[i].device);
        gpu_pinned_free(engine->gpu, engine->stages[i].pinned);
        gpu_stream_free(engine->stages[i].stream);
    }
    kernel_set_unload(&engine->kernels, engine->gpu);
    free(engine);
}

/* A piece's way from the device view to the host view, or back. */
struct legs {
    struct copy_layout host;   /* between the host view and the pinned buffer */
    struct device_plan device; /* between the device buffer and the device view */
    uint64_t bytes;            /* that cross the bus */
};

static void legs_init(struct legs *legs, const struct copy_layout *piece, const struct stage *stage,
                      enum copy_route route)
{
    struct copy_layout *host = &legs->host;
    struct copy_layout device = *piece;
    int64_t element_size = scalar_size(piece->dst_type);
    int64_t packed = element_size;

    *host = *piece;
    host->src = (uintptr_t)stage->pinned;
    device.dst = stage->device;
    for (int i = piece->rank - 1; i >= 0; i--) {
        host->dims[i].src = device.dims[i].dst = packed;
        packed *= piece->dims[i].extent;
    }
    if (host->dst_type != SCALAR_BYTE) {
        host->dst_type = host->src_type = SCALAR_BYTE;
        host->dims[host->rank++] = (struct copy_dim){ element_size, 1, 1 };
    }

    if (route == COPY_TO_DEVICE) {
        copy_layout_mirror(host);
        copy_layout_mirror(&device);
    }
    device_plan_init(&legs->device, &device);
    legs->bytes = (uint64_t)packed;
}

static tpier_status upload(const struct device_engine *engine, struct stage *stage,
                           const struct legs *legs)
{
    bool direct = legs->device.kind == KERNEL_FLAT;

    host_copy_run(&legs->host, 1);

    tpier_status status =
        gpu_stream_upload(stage->stream, direct ? legs->device.layout.dst : stage->device,
                          stage->pinned, legs->bytes);
    if (status || direct)
        return status;
    return kernel_set_queue(&engine->kernels, stage->stream, &legs->device);
}

static tpier_status download(const struct device_engine *engine, struct stage *stage,
                             const struct legs *legs)
{
    bool direct = legs->device.kind == KERNEL_FLAT;
    tpier_status status =
        direct ? TPIER_OK : kernel_set_queue(&engine->kernels, stage->stream, &legs->device);

    if (!status)
        status = gpu_stream_download(stage->stream, stage->pinned,
                                     direct ? legs->device.layout.src : stage->device, legs->bytes);
    stage->must_unpack = !status;
    stage->unpack = legs->host;
    return status;
}

static tpier_status stage_finish(struct stage *stage)
{
    tpier_status status = gpu_stream_wait(stage->stream);

    if (!status && stage->must_unpack)
        host_copy_run(&stage->unpack, 1);
    stage->must_unpack = false;
    return status;
}

static tpier_status copy_staged(struct device_engine *engine, const struct copy_layout *layout,
                                enum copy_route route)
{
    struct pieces pieces;
    struct error failure = { .status = TPIER_OK };
    int64_t next = 0;

    /* The pieces' `dst` is the host side, whatever the route. */
    struct copy_layout whole = *layout;
    if (route == COPY_TO_DEVICE)
        copy_layout_mirror(&whole);
    pieces_init(&pieces, &whole, (int64_t)STAGE_BYTES / scalar_size(whole.dst_type));
    for (; next < pieces.count && !failure.status; next++) {
        struct stage *stage = &engine->stages[next % STAGES];
        struct copy_layout piece;
        struct legs legs;
        tpier_status status = next < STAGES ? TPIER_OK : stage_finish(stage);

        pieces_get(&pieces, next, &piece);
        legs_init(&legs, &piece, stage, route);
        if (!status)
            status = (route == COPY_TO_DEVICE ? upload : download)(engine, stage, &legs);
        error_save(&failure, status);
    }

    /* After a failure too: the caller may reuse the memory as soon as this returns. */
    for (int64_t i = MAX(next - STAGES, 0); i < next; i++)
        error_save(&failure, stage_finish(&engine->stages[i % STAGES]));
    return error_restore(&failure);
}

tpier_status device_engine_copy(struct device_engine *engine, const struct copy_layout *layout,
                                enum copy_route route)
{
    struct gpu_stream *stream = engine->stages[0].stream;
    struct device_plan plan;

    if (route != COPY_WITHIN_DEVICE)
        return copy_staged(engine, layout, route);
    device_plan_init(&plan, layout);

    tpier_status status = kernel_set_queue(&engine->kernels, stream, &plan);
    return status ? status : gpu_stream_wait(stream);
}

tpier_status device_engine_zero(struct device_engine *engine, uint64_t address, uint64_t size)
{
    struct gpu_stream *stream = engine->stages[0].stream;
    tpier_status status = gpu_stream_zero(stream, address, size);

    return status ? status : gpu_stream_wait(stream);
}

/* What moving one element costs, in bytes moved within the device. */
static int64_t element_cost(const struct copy_layout *layout, enum copy_route route)
{
    int64_t size = MAX(scalar_size(layout->dst_type), scalar_size(layout->src_type));

    return route == COPY_WITHIN_DEVICE ? size : size * BUS_COST;
}

static int64_t layout_cost(const struct copy_layout *layout, enum copy_route route)
{
    int64_t cost = element_cost(layout, route);

    for (int i = 0; i < layout->rank; i++)
        cost *= layout->dims[i].extent;
    return cost;
}

void device_batch_init(struct device_batch *batch, size_t count, device_batch_getter get,
                       void *context)
{
    int64_t cost = 0;

    for (size_t i = 0; i < count; i++) {
        struct copy_layout layout;
        enum copy_route route = get(context, i, &layout);

        cost += COPY_COST + layout_cost(&layout, route);
    }
    *batch = (struct device_batch){
        .steps = MAX(DIV_ROUND_UP(cost, STEP_COST), 1),
        .count = count,
        .get = get,
        .context = context,
    };
}

tpier_status device_engine_step(struct device_engine *engine, struct device_batch *batch)
{
    tpier_status status = TPIER_OK;

    batch->credit += STEP_COST;
    while (!status && batch->credit > 0 && batch->next_copy < batch->count) {
        struct copy_layout layout;
        struct pieces pieces;
        enum copy_route route = batch->get(batch->context, batch->next_copy, &layout);

        pieces_init(&pieces, &layout, STEP_COST / element_cost(&layout, route));
        pieces_get(&pieces, batch->next_piece++, &layout);
        batch->credit -= layout_cost(&layout, route);
        if (batch->next_piece == pieces.count) {
            batch->credit -= COPY_COST;
            batch->next_copy++;
            batch->next_piece = 0;
        }
        status = device_engine_copy(engine, &layout, route);
    }
    return status;
}
