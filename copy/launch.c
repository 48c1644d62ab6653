#include "copy/launch.h"

#include "copy/convert.h"
#include "copy/kernel_image.h"
#include "copy/kernels.h"

/* Many waves on any GPU. Past it, blocks take several tasks each. */
enum {
    MAX_BLOCKS = 1 << 15
};

#define KIND_rows KERNEL_ROWS
#define KIND_transpose KERNEL_TRANSPOSE
#define KIND_general KERNEL_GENERAL
#define DESCRIBE_KERNEL(kind, width) { "copy_" #kind "_" #width, KIND_##kind, width },

static const struct {
    const char *name;
    enum kernel_kind kind;
    unsigned width;
} catalogue[] = { { "copy_convert", KERNEL_CONVERT, 1 }, KERNELS_BY_WIDTH(DESCRIBE_KERNEL) };

tpier_status kernel_set_load(struct kernel_set *set, struct gpu *gpu)
{
    tpier_status status = gpu_module_load(gpu, copy_kernel_image, &set->module);

    for (size_t i = 0; !status && i < ARRAY_SIZE(catalogue); i++)
        status =
            gpu_module_find(gpu, set->module, catalogue[i].name,
                            &set->kernels[catalogue[i].kind][__builtin_ctz(catalogue[i].width)]);
    return status;
}

void kernel_set_unload(struct kernel_set *set, struct gpu *gpu)
{
    gpu_module_unload(gpu, set->module);
    *set = (struct kernel_set){ 0 };
}

static bool scalars_are_aligned(const struct copy_layout *layout)
{
    /* Strides are whole elements, so the first ones decide. */
    return layout->dst % (unsigned)scalar_size(layout->dst_type) == 0 &&
           layout->src % (unsigned)scalar_size(layout->src_type) == 0;
}

static void divide_work(struct kernel_args *args, const struct device_plan *plan)
{
    uint64_t rows = (uint64_t)plan->layout.dims[plan->layout.rank - 2].extent;
    uint64_t columns = (uint64_t)plan->layout.dims[plan->layout.rank - 1].extent;
    uint64_t elements = (uint64_t)plan->bytes >> plan->width_log2;

    if (plan->kind == KERNEL_TRANSPOSE) {
        args->tasks = elements / (rows * columns) * DIV_ROUND_UP(rows, KERNEL_TILE) *
                      DIV_ROUND_UP(columns, KERNEL_TILE);
    } else if (plan->kind == KERNEL_ROWS) {
        /* At least two lanes, so that 16-byte accesses fill a 32-byte sector. */
        uint64_t lanes = 2;

        while (lanes < KERNEL_THREADS && lanes * KERNEL_UNROLL < columns)
            lanes *= 2;
        args->lanes_log2 = __builtin_ctzll(lanes);
        args->items = elements / columns * DIV_ROUND_UP(columns, lanes * KERNEL_UNROLL);
        args->tasks = DIV_ROUND_UP(args->items, KERNEL_THREADS / lanes);
    } else {
        args->items = elements;
        args->tasks = DIV_ROUND_UP(elements, (uint64_t)KERNEL_THREADS * KERNEL_UNROLL);
    }
}

tpier_status kernel_set_queue(const struct kernel_set *set, struct gpu_stream *stream,
                              const struct device_plan *plan)
{
    if (plan->kind == KERNEL_FLAT)
        return gpu_stream_copy(stream, plan->layout.dst, plan->layout.src, (uint64_t)plan->bytes);

    struct kernel_args args = {
        .layout = plan->layout,
        .aligned = scalars_are_aligned(&plan->layout),
    };
    divide_work(&args, plan);

    int width_log2 = plan->kind == KERNEL_CONVERT ? 0 : plan->width_log2;
    return gpu_stream_launch(stream, set->kernels[plan->kind][width_log2],
                             (unsigned)MIN(args.tasks, MAX_BLOCKS), KERNEL_THREADS, &args);
}
