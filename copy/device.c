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

#include <stdlib.h>

#define STAGE_BYTES (4 * MIB)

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

/* A layout cut into pieces that fit a stage. Its `dst` is the host side, whatever the route. */
struct pieces {
    struct copy_layout whole;
    int cut;         /* a piece has part of this dimension, and all of those inside it */
    int64_t portion; /* how much of it */
    int64_t count;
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

static void pieces_init(struct pieces *pieces, const struct copy_layout *layout,
                        enum copy_route route)
{
    struct copy_layout *whole = &pieces->whole;

    *whole = *layout;
    if (route == COPY_TO_DEVICE)
        copy_layout_mirror(whole);
    copy_layout_simplify(whole);
    if (!whole->rank)
        whole->dims[whole->rank++] = (struct copy_dim){ 1, 0, 0 };

    int64_t room = (int64_t)STAGE_BYTES / scalar_size(whole->dst_type);
    int cut = whole->rank - 1;
    for (; cut > 0 && whole->dims[cut].extent <= room; cut--)
        room /= whole->dims[cut].extent;

    pieces->cut = cut;
    pieces->portion = room;
    pieces->count = DIV_ROUND_UP(whole->dims[cut].extent, room);
    for (int i = 0; i < cut; i++)
        pieces->count *= whole->dims[i].extent;
}

static void pieces_get(const struct pieces *pieces, int64_t index, struct copy_layout *piece)
{
    *piece = pieces->whole;
    for (int i = pieces->cut; i >= 0; i--) {
        struct copy_dim *dim = &piece->dims[i];
        int64_t portion = i == pieces->cut ? pieces->portion : 1;
        int64_t portions = DIV_ROUND_UP(dim->extent, portion);
        int64_t start = index % portions * portion;

        piece->dst += (uint64_t)(start * dim->dst);
        piece->src += (uint64_t)(start * dim->src);
        dim->extent = MIN(portion, dim->extent - start);
        index /= portions;
    }
}

/* A piece's way from the device view to the host view, or back. */
struct legs {
    struct copy_layout host; /* between the host view and the pinned buffer */
    struct copy_plan device; /* between the device buffer and the device view */
    uint64_t bytes;          /* that cross the bus */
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
    copy_plan_init(&legs->device, &device, COPY_ALIGNED);
    legs->bytes = (uint64_t)packed;
}

static tpier_status upload(const struct device_engine *engine, struct stage *stage,
                           const struct legs *legs)
{
    bool direct = legs->device.kind == COPY_FLAT;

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
    bool direct = legs->device.kind == COPY_FLAT;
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

    pieces_init(&pieces, layout, route);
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
    struct copy_plan plan;

    if (route != COPY_WITHIN_DEVICE)
        return copy_staged(engine, layout, route);
    copy_plan_init(&plan, layout, COPY_ALIGNED);

    tpier_status status = kernel_set_queue(&engine->kernels, stream, &plan);
    return status ? status : gpu_stream_wait(stream);
}

tpier_status device_engine_zero(struct device_engine *engine, uint64_t address, uint64_t size)
{
    struct gpu_stream *stream = engine->stages[0].stream;
    tpier_status status = gpu_stream_zero(stream, address, size);

    return status ? status : gpu_stream_wait(stream);
}
