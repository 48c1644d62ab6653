/* Permuted copies on a GPU, against a plain copy of the same tensors. */
#include "bench/harness.h"
#include "util/macros.h"

#include <stdio.h>
#include <string.h>

static const struct layout {
    const char *name;
    const char *dtype;
    int ndim;
    int64_t shape[4];
    int axes[4];
} layouts[] = {
    { "4096x4096 float32, transposed", "float32", 2, { 4096, 4096 }, { 1, 0 } },
    { "4097x4099 float32, transposed", "float32", 2, { 4097, 4099 }, { 1, 0 } },
    { "8192x8192 uint8, transposed", "uint8", 2, { 8192, 8192 }, { 1, 0 } },
    { "4096x8192 float16, transposed", "float16", 2, { 4096, 8192 }, { 1, 0 } },
    { "4096x2048 float64, transposed", "float64", 2, { 4096, 2048 }, { 1, 0 } },
    { "32x64x112x112 float32, to NHWC", "float32", 4, { 32, 64, 112, 112 }, { 0, 2, 3, 1 } },
    { "4x2048x32x128 float16, (0,2,1,3)", "float16", 4, { 4, 2048, 32, 128 }, { 0, 2, 1, 3 } },
    { "256x224x224x3 uint8, to NCHW", "uint8", 4, { 256, 224, 224, 3 }, { 0, 3, 1, 2 } },
};

struct operands {
    tpier_tensor *src;
    tpier_tensor *permuted; /* a view of src */
    tpier_tensor *dst;
    tpier_tensor *dst_as_src; /* a view of dst, with the shape of src */
};

static struct operands operands_new(tpier_connection *connection, const struct layout *layout,
                                    DLDevice device, int64_t scale)
{
    struct operands operands = { 0 };
    int64_t shape[ARRAY_SIZE(layout->shape)];
    DLDataType dtype;

    memcpy(shape, layout->shape, sizeof shape);
    shape[0] *= scale;
    must(tpier_dtype_parse(layout->dtype, &dtype));
    must(tpier_tensor_alloc(connection, dtype, layout->ndim, shape,
                            TPIER_OPTIONS(tpier_alloc_options, .device = device, .zeroed = true),
                            &operands.src));
    must(tpier_tensor_permute(operands.src, layout->ndim, layout->axes, &operands.permuted));
    must(tpier_tensor_clone(connection, operands.permuted, NULL, &operands.dst));
    must(tpier_tensor_reshape(operands.dst, layout->ndim, shape, &operands.dst_as_src));
    return operands;
}

static void permute(void *context)
{
    const struct operands *operands = context;

    must(tpier_tensor_copy(operands->dst, operands->permuted, NULL));
}

static void copy_flat(void *context)
{
    const struct operands *operands = context;

    must(tpier_tensor_copy(operands->dst_as_src, operands->src, NULL));
}

/* Prints the figures without ending the line, frees the operands, and returns the ratio. */
static double compare(const char *name, struct operands *operands, void (*baseline)(void *))
{
    const double gigabytes = (double)tpier_tensor_describe(operands->src)->nbytes / 1e9;
    struct contender ours = { .run = permute, .context = operands };
    struct contender plain = { .run = baseline, .context = operands };

    race(&ours, &plain, 7, 3);
    printf("%-34s %19.1f %19.1f %6.0f%%", name, gigabytes / ours.median, gigabytes / plain.median,
           100 * plain.median / ours.median);
    tpier_tensor_release(operands->dst_as_src);
    tpier_tensor_release(operands->dst);
    tpier_tensor_release(operands->permuted);
    tpier_tensor_release(operands->src);
    return plain.median / ours.median;
}

static bool name_first_gpu(const tpier_gpu_info *gpu, void *unused)
{
    (void)unused;
    if (gpu->device_id == 0)
        printf("\ncuda:0 is %s. The first extent of each shape is multiplied by 8.\n", gpu->name);
    return true;
}

void bench_gpu_copies(void)
{
    struct daemon daemon = daemon_start();

    must(tpier_connection_list_gpus(daemon.connection, name_first_gpu, NULL));
    printf("%-34s %19s %19s %7s\n", "copies on cuda:0: GB/s", "tensorpier", "device to device",
           "ratio");
    for (size_t i = 0; i < ARRAY_SIZE(layouts); i++) {
        struct operands operands =
            operands_new(daemon.connection, &layouts[i], (DLDevice){ kDLCUDA, 0 }, 8);

        compare(layouts[i].name, &operands, copy_flat);
        putchar('\n');
    }
    daemon_stop(&daemon);
}
