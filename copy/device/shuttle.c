#include "copy/device/shuttle.h"

#include "copy/convert.h"
#include "copy/device/parcel.h"
#include "copy/device/plan.h"

#include <stdlib.h>

enum {
    PARCEL_ALIGNMENT = 32,
    MOST_UNPACKINGS = 256,
    TABLE_ENTRIES = 2048,
    ENTRY_ELEMENTS = 4 * STRIDED_BLOCK_ELEMENTS,
    LEAST_DIRECT_BYTES = 256 << 10, /* a smaller DMA is mostly overhead */
};

#define TERMS_BYTES (2 * SHUTTLE_TERM_VALUES * sizeof(double))
#define TABLE_BYTES (TABLE_ENTRIES * sizeof(struct batch_entry))

/* A part of the two buffers, which fills from its start. What precedes `queued` has had its DMA. */
struct bay {
    struct staging start;
    uint64_t size;
    uint64_t used;
    uint64_t queued;
};

struct shuttle {
    struct kernel_set *kernels;
    struct gpu_stream *stream;
    bool busy;
    struct staging memory; /* of all three bays */
    struct bay inbound;
    struct bay outbound;
    struct bay table;
    size_t n_unpackings;
    struct copy_layout unpackings[MOST_UNPACKINGS];
};

static struct staging staging_at(struct staging start, uint64_t offset)
{
    return (struct staging){ (char *)start.pinned + offset, start.device + offset };
}

tpier_status shuttle_new(struct kernel_set *kernels, struct shuttle **shuttle)
{
    struct shuttle *created = calloc(1, sizeof *created);

    if (!created)
        return error_no_memory();
    created->kernels = kernels;
    created->inbound.size = SHUTTLE_HOST_BYTES + TERMS_BYTES;
    created->outbound.size = SHUTTLE_HOST_BYTES;
    created->table.size = TABLE_BYTES;

    const uint64_t size = created->inbound.size + created->outbound.size + created->table.size;
    tpier_status status = gpu_stream_new(kernels->gpu, &created->stream);
    if (!status)
        status = gpu_pinned_alloc(kernels->gpu, size, &created->memory.pinned);
    if (!status)
        status = gpu_memory_alloc(kernels->gpu, size, &created->memory.device);
    if (status) {
        shuttle_free(created);
        return status;
    }
    created->inbound.start = created->memory;
    created->outbound.start = staging_at(created->inbound.start, created->inbound.size);
    created->table.start = staging_at(created->outbound.start, created->outbound.size);
    *shuttle = created;
    return TPIER_OK;
}

void shuttle_free(struct shuttle *shuttle)
{
    if (!shuttle)
        return;
    gpu_memory_free(shuttle->kernels->gpu, shuttle->memory.device);
    gpu_pinned_free(shuttle->kernels->gpu, shuttle->memory.pinned);
    gpu_stream_free(shuttle->stream);
    free(shuttle);
}

static uint64_t padded(uint64_t size)
{
    return ROUND_UP(size, PARCEL_ALIGNMENT);
}

static bool bay_has_room(const struct bay *bay, uint64_t size)
{
    return size <= bay->size - bay->used;
}

static struct staging bay_claim(struct bay *bay, uint64_t size)
{
    bay->used += size;
    return staging_at(bay->start, bay->used - size);
}

/* Gives the part that awaits its DMA, which the caller must queue, and returns its size. */
static uint64_t bay_take_backlog(struct bay *bay, struct staging *backlog)
{
    const uint64_t size = bay->used - bay->queued;

    *backlog = staging_at(bay->start, bay->queued);
    bay->queued = bay->used;
    return size;
}

static tpier_status upload(struct shuttle *shuttle, struct bay *bay)
{
    struct staging backlog;
    const uint64_t size = bay_take_backlog(bay, &backlog);

    return size ? gpu_stream_upload(shuttle->stream, backlog.device, backlog.pinned, size)
                : TPIER_OK;
}

static tpier_status download(struct shuttle *shuttle, struct bay *bay)
{
    struct staging backlog;
    const uint64_t size = bay_take_backlog(bay, &backlog);

    return size ? gpu_stream_download(shuttle->stream, backlog.pinned, backlog.device, size)
                : TPIER_OK;
}

static tpier_status run_table(struct shuttle *shuttle)
{
    struct bay *table = &shuttle->table;
    const uint64_t first = table->start.device + table->queued;
    const unsigned entries = (unsigned)((table->used - table->queued) / sizeof(struct batch_entry));

    if (!entries)
        return TPIER_OK;
    return upload(shuttle, table)
               ?: kernel_set_queue_batch(shuttle->kernels, shuttle->stream, first, entries);
}

tpier_status shuttle_flush(struct shuttle *shuttle)
{
    return upload(shuttle, &shuttle->inbound) ?: run_table(shuttle) ?: download(shuttle, &shuttle->outbound);
}

bool shuttle_has_room(const struct shuttle *shuttle, const struct copy_layout *piece,
                      enum copy_route route)
{
    const uint64_t most_entries = BATCH_MOST_ELEMENTS / ENTRY_ELEMENTS;
    uint64_t inbound = layout_is_affine(piece) ? padded(parcel_terms_size(piece)) : 0;

    if (route == COPY_TO_DEVICE)
        inbound += padded(parcel_size(piece, true));
    if (route == COPY_FROM_DEVICE &&
        (shuttle->n_unpackings == MOST_UNPACKINGS ||
         !bay_has_room(&shuttle->outbound, padded(parcel_size(piece, false)))))
        return false;
    return bay_has_room(&shuttle->inbound, inbound) &&
           bay_has_room(&shuttle->table, most_entries * sizeof(struct batch_entry));
}

static void add_to_table(struct shuttle *shuttle, const struct shape *shape)
{
    struct batch_entry whole;

    batch_entry_init(&whole, shape);
    for (uint32_t first = 0; first < whole.end; first += ENTRY_ELEMENTS) {
        struct batch_entry *entry = bay_claim(&shuttle->table, sizeof *entry).pinned;

        *entry = whole;
        entry->first = first;
        entry->end = MIN(first + ENTRY_ELEMENTS, whole.end);
    }
}

/* The device view has the order of the parcel, which is its bay's last, so the DMA joins them. */
static tpier_status transfer_directly(struct shuttle *shuttle, const struct shape *shape,
                                      enum copy_route route)
{
    struct bay *bay = route == COPY_TO_DEVICE ? &shuttle->inbound : &shuttle->outbound;
    const uint64_t size = (uint64_t)(shape->elements * shape->dst_width);

    bay->used -= padded(size);

    tpier_status status = shuttle_flush(shuttle);
    void *pinned = bay_claim(bay, padded(size)).pinned;

    bay->queued = bay->used;
    if (status)
        return status;
    if (route == COPY_TO_DEVICE)
        return gpu_stream_upload(shuttle->stream, shape->layout.dst, pinned, size);
    return gpu_stream_download(shuttle->stream, pinned, shape->layout.src, size);
}

/* Leaves a piece that lies wholly on the device. */
static void bring_to_device(struct shuttle *shuttle, struct copy_layout *piece,
                            enum copy_route route)
{
    if (layout_is_affine(piece))
        parcel_pack_terms(piece, bay_claim(&shuttle->inbound, padded(parcel_terms_size(piece))));
    if (route == COPY_TO_DEVICE)
        parcel_pack_source(piece, bay_claim(&shuttle->inbound, padded(parcel_size(piece, true))));
    if (route == COPY_FROM_DEVICE)
        parcel_divert_destination(piece,
                                  bay_claim(&shuttle->outbound, padded(parcel_size(piece, false))),
                                  &shuttle->unpackings[shuttle->n_unpackings++]);
}

/* Its size if it is one stretch of bytes on both sides, and otherwise 0. */
static uint64_t flat_size(const struct copy_layout *piece)
{
    uint64_t size = 1;

    for (int i = 0; i < piece->rank; i++) {
        const struct copy_dim *dim = &piece->dims[i];

        if (dim->extent > 1 && (dim->dst != 1 || dim->src != 1))
            return 0;
        size *= (uint64_t)dim->extent;
    }
    return piece->dst_type == SCALAR_BYTE ? size : 0;
}

static bool is_worth_a_dma(uint64_t size, bool alone)
{
    return alone || size >= LEAST_DIRECT_BYTES;
}

/* The size of a piece whose host side the GPU can take just as it lies, and otherwise 0. */
static uint64_t size_in_place(const struct copy_layout *piece, enum copy_route route, bool alone)
{
    const uint64_t size = route == COPY_WITHIN_DEVICE ? 0 : flat_size(piece);
    const uint64_t on_host = route == COPY_TO_DEVICE ? piece->src : piece->dst;

    return size && is_worth_a_dma(size, alone) && gpu_host_is_registered(on_host, size) ? size : 0;
}

tpier_status shuttle_add(struct shuttle *shuttle, struct copy_layout *piece, enum copy_route route,
                         bool alone)
{
    const uint64_t in_place = size_in_place(piece, route, alone);
    struct shape shape;

    shuttle->busy = true;
    if (in_place && route == COPY_TO_DEVICE)
        return gpu_stream_upload(shuttle->stream, piece->dst, (void *)(uintptr_t)piece->src,
                                 in_place);
    if (in_place)
        return gpu_stream_download(shuttle->stream, (void *)(uintptr_t)piece->dst, piece->src,
                                   in_place);

    bring_to_device(shuttle, piece, route);
    shape_init(&shape, piece);
    if (route != COPY_WITHIN_DEVICE && shape_is_flat(&shape) &&
        is_worth_a_dma((uint64_t)(shape.elements * shape.dst_width), alone))
        return transfer_directly(shuttle, &shape, route);
    if (!alone && suits_a_batch(&shape)) {
        add_to_table(shuttle, &shape);
        return TPIER_OK;
    }
    return upload(shuttle, &shuttle->inbound)
               ?: kernel_set_queue_copy(shuttle->kernels, shuttle->stream, &shape);
}

tpier_status shuttle_finish(struct shuttle *shuttle, bool abandon)
{
    const tpier_status status = shuttle->busy ? gpu_stream_wait(shuttle->stream) : TPIER_OK;

    for (size_t i = 0; i < shuttle->n_unpackings && !abandon && !status; i++)
        parcel_unpack(&shuttle->unpackings[i]);

    shuttle->inbound.used = shuttle->inbound.queued = 0;
    shuttle->outbound.used = shuttle->outbound.queued = 0;
    shuttle->table.used = shuttle->table.queued = 0;
    shuttle->n_unpackings = 0;
    shuttle->busy = false;
    return status;
}

tpier_status shuttle_zero(struct shuttle *shuttle, uint64_t address, uint64_t size)
{
    return gpu_stream_zero(shuttle->stream, address, size) ?: gpu_stream_wait(shuttle->stream);
}
