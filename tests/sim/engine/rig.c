#include "tests/sim/engine/rig.h"

#include <stdlib.h>
#include <string.h>

enum {
    MOST_ARENAS = 5, /* on each side, so that a batch spans several allocations */
    SAMPLE_ALIGNMENT = 256,
};

#define FAR_REACH (4 * GIB)

/* Samples' buffers, on the host and the device alike, except that slabs may lie further apart. */
struct arena {
    size_t size;
    uint8_t *host;
    uint64_t device;
    size_t lead; /* before the first slab */
    size_t slab;
    size_t gaps;
    size_t gap;
};

struct placement {
    const struct sample *sample;
    struct copy_layout layout;
    struct arena *dst;
    struct arena *src;
    size_t dst_offset;
    size_t src_offset;
};

void rig_init(struct rig *rig, uint64_t seed)
{
    *rig = (struct rig){ .random = random_seeded(seed) };
    framework_start(0);
    ck_assert_int_eq(gpu_open(0, &rig->gpu), TPIER_OK);
    ck_assert_int_eq(device_engine_new(rig->gpu, &rig->engine), TPIER_OK);
}

void rig_deinit(struct rig *rig)
{
    device_engine_free(rig->engine);
    gpu_close(rig->gpu);
}

static void *allocate(size_t size)
{
    void *memory = malloc(size);

    ck_assert_ptr_nonnull(memory);
    return memory;
}

static size_t arena_reserve(struct arena *arena, size_t size)
{
    const size_t offset = ROUND_UP(arena->size, SAMPLE_ALIGNMENT);

    arena->size = offset + size;
    return offset;
}

static int64_t *stride_of(struct copy_layout *layout, int dim, bool of_dst)
{
    return of_dst ? &layout->dims[dim].dst : &layout->dims[dim].src;
}

/* Puts gaps between the slabs of a side's outermost dimension, unless they are too many. */
static void stretch(struct arena *arena, struct copy_layout *layout, bool of_dst)
{
    uint64_t *first = of_dst ? &layout->dst : &layout->src;
    size_t lowest = *first;
    int outermost = -1;

    for (int i = 0; i < layout->rank; i++) {
        const int64_t stride = *stride_of(layout, i, of_dst);

        lowest -= (size_t)(stride < 0 ? (layout->dims[i].extent - 1) * -stride : 0);
        if (layout->dims[i].extent > 1 && (size_t)llabs(stride) > arena->slab) {
            arena->slab = (size_t)llabs(stride);
            outermost = i;
        }
    }
    if (arena->slab <= 1 || layout->dims[outermost].extent > 512)
        return;

    int64_t *stride = stride_of(layout, outermost, of_dst);
    arena->lead = lowest;
    arena->gaps = (size_t)layout->dims[outermost].extent - 1;
    arena->gap = ROUND_UP(FAR_REACH / arena->gaps, SAMPLE_ALIGNMENT);
    *first += *stride < 0 ? arena->gaps * arena->gap : 0;
    *stride += *stride < 0 ? -(int64_t)arena->gap : (int64_t)arena->gap;
}

static void arena_transfer(const struct arena *arena, uint8_t *host, bool upload)
{
    for (size_t i = 0, start = 0, end; i <= arena->gaps; i++, start = end) {
        const uint64_t device = arena->device + start + i * arena->gap;

        end = i < arena->gaps ? arena->lead + (i + 1) * arena->slab : arena->size;
        assert_cuda(upload ? cu.MemcpyHtoD(device, host + start, end - start)
                           : cu.MemcpyDtoH(host + start, device, end - start));
    }
}

static void arena_allocate(struct arena *arena, struct rig *rig)
{
    arena->host = allocate(arena->size);
    random_fill(&rig->random, arena->host, arena->size);
    ck_assert_int_eq(
        gpu_memory_alloc(rig->gpu, arena->size + arena->gaps * arena->gap, &arena->device),
        TPIER_OK);
}

static void place(struct placement *at, const struct sample *sample, struct arena *dst,
                  struct arena *src)
{
    *at = (struct placement){
        sample,
        sample->layout,
        dst,
        src,
        arena_reserve(dst, sample->dst_size),
        arena_reserve(src, sample->src_size),
    };
    if (sample->far_dst && sample->route != COPY_FROM_DEVICE)
        stretch(dst, &at->layout, true);
    if (sample->far_src && sample->route != COPY_TO_DEVICE)
        stretch(src, &at->layout, false);
}

static enum copy_route get_placed(void *context, size_t index, struct copy_layout *layout)
{
    const struct placement *at = (const struct placement *)context + index;
    const enum copy_route route = at->sample->route;

    *layout = at->layout;
    layout->dst +=
        at->dst_offset + (route == COPY_FROM_DEVICE ? (uintptr_t)at->dst->host : at->dst->device);
    layout->src +=
        at->src_offset + (route == COPY_TO_DEVICE ? (uintptr_t)at->src->host : at->src->device);
    return route;
}

static bool run_steps(struct rig *rig, struct placement *placements, size_t count)
{
    struct tally *tally = framework_tally();
    struct device_batch batch;
    tpier_status status = TPIER_OK;

    /* An upload from pageable memory may return before it has landed. */
    assert_cuda(cu.CtxSynchronize());
    if (tally)
        *tally = (struct tally){ 0 };
    device_batch_init(&batch, count, get_placed, placements);
    for (int64_t step = 0; step < batch.steps && !status; step++) {
        if (step > 0 && rig->between_steps)
            rig->between_steps(rig);
        status = device_engine_step(rig->engine, &batch);
    }
    if (status)
        ck_assert_msg(strstr(error_message(), "CUDA_ERROR_ILLEGAL_ADDRESS"), "%s", error_message());
    if (tally)
        rig->tally = *tally;
    rig->steps = batch.steps;
    return status == TPIER_OK;
}

/* `initial` is what both halves of the arena held. Only one of them is each sample's destination.
 */
static bool arena_is_right(const struct arena *arena, const uint8_t *initial,
                           const struct placement *placements, size_t count)
{
    uint8_t *expected_on_host = memcpy(allocate(arena->size), initial, arena->size);
    uint8_t *expected_on_device = memcpy(allocate(arena->size), initial, arena->size);
    uint8_t *on_device = allocate(arena->size);

    for (const struct placement *at = placements; at < placements + count; at++) {
        uint8_t *expected =
            at->sample->route == COPY_FROM_DEVICE ? expected_on_host : expected_on_device;

        if (at->dst == arena)
            sample_copy_naively(at->sample, expected + at->dst_offset,
                                at->src->host + at->src_offset);
    }
    arena_transfer(arena, on_device, false);

    const bool right = memcmp(arena->host, expected_on_host, arena->size) == 0 &&
                       memcmp(on_device, expected_on_device, arena->size) == 0;
    free(on_device);
    free(expected_on_device);
    free(expected_on_host);
    return right;
}

enum outcome rig_run(struct rig *rig, const struct sample *samples, size_t count)
{
    const size_t arenas = MIN(count, MOST_ARENAS);
    struct placement *placements = allocate(count * sizeof *placements);
    struct arena dsts[MOST_ARENAS] = { 0 };
    struct arena srcs[MOST_ARENAS] = { 0 };
    uint8_t *initial[MOST_ARENAS];

    for (size_t i = 0; i < count; i++)
        place(&placements[i], &samples[i], &dsts[i % arenas], &srcs[i % arenas]);
    for (size_t i = 0; i < arenas; i++) {
        arena_allocate(&dsts[i], rig);
        arena_allocate(&srcs[i], rig);
        initial[i] = memcpy(allocate(dsts[i].size), dsts[i].host, dsts[i].size);
    }
    for (const struct placement *at = placements; at < placements + count; at++)
        if (at->sample->src_bytes)
            memcpy(at->src->host + at->src_offset, at->sample->src_bytes, at->sample->src_size);
    for (size_t i = 0; i < arenas; i++) {
        arena_transfer(&dsts[i], dsts[i].host, true);
        arena_transfer(&srcs[i], srcs[i].host, true);
    }

    enum outcome outcome = run_steps(rig, placements, count) ? CORRECT : DEVICE_FAULT;
    for (size_t i = 0; i < arenas && outcome == CORRECT; i++)
        if (!arena_is_right(&dsts[i], initial[i], placements, count))
            outcome = WRONG_BYTES;

    for (size_t i = 0; i < arenas; i++) {
        gpu_memory_free(rig->gpu, dsts[i].device);
        gpu_memory_free(rig->gpu, srcs[i].device);
        free(dsts[i].host);
        free(srcs[i].host);
        free(initial[i]);
    }
    free(placements);
    return outcome;
}

enum outcome rig_run_recipe(struct rig *rig, const struct recipe *recipe, enum copy_route route)
{
    struct sample sample;

    sample_init(&sample, recipe, route, &rig->random);

    const enum outcome outcome = rig_run(rig, &sample, 1);
    sample_deinit(&sample);
    return outcome;
}

uint64_t tally_launches(const struct tally *tally)
{
    uint64_t launches = 0;

    for (int id = 0; id < KERNEL_COUNT; id++)
        launches += tally->kernels[id].launches;
    return launches;
}

const char *kernel_name(enum kernel_id id)
{
#define NAME_KERNEL(name, ...) #name,
    static const char *const names[] = { KERNELS(NAME_KERNEL) };

    return names[id];
}
