/*
 * Maps a checkpoint that another process stored, and has the daemon turn one convolution weight
 * from (out, in, height, width) into channels-last order.
 *
 *     cc permute_weight.c $(pkg-config --cflags --libs tpier) -o permute_weight
 *     tpier put resnet model.safetensors
 *     ./permute_weight resnet layer1.0.conv1.weight permuted
 *     tpier get permuted -o permuted.npy
 */
#include <inttypes.h>
#include <stdio.h>
#include <tpier.h>

static void must(tpier_status status)
{
    if (status != TPIER_OK) {
        fprintf(stderr, "permute_weight: %s\n", tpier_last_error());
        exit(EXIT_FAILURE); /* the daemon takes back whatever this process holds */
    }
}

/* A DLTensor points into the daemon's own memory, on the host or on a GPU. Nothing is copied. */
static void map_all(const tpier_record *checkpoint)
{
    const tpier_record_info *info = tpier_record_describe(checkpoint);
    uint64_t bytes = 0;
    DLTensor mapped = { 0 };

    for (size_t i = 0; i < info->n_tensors; i++) {
        must(tpier_tensor_borrow(info->tensors[i].tensor, &mapped));
        bytes += tpier_tensor_describe(info->tensors[i].tensor)->nbytes;
    }
    printf("mapped %zu tensors, %" PRIu64 " bytes, on the %s\n", info->n_tensors, bytes,
           mapped.device.device_type == kDLCUDA ? "GPU" : "host");
}

int main(int argc, char **argv)
{
    tpier_connection *connection;
    tpier_record *checkpoint;
    tpier_record *result;
    tpier_tensor *view;
    tpier_tensor *packed;

    if (argc != 4) {
        fputs("Usage: permute_weight KEY TENSOR NEW_KEY\n", stderr);
        return 2;
    }
    must(tpier_connection_open(NULL, &connection));
    must(tpier_key_get(connection, argv[1], NULL, &checkpoint));
    map_all(checkpoint);

    const tpier_tensor *weight = tpier_record_find(checkpoint, argv[2]);
    if (!weight) {
        fputs("permute_weight: the checkpoint has no tensor of that name\n", stderr);
        return EXIT_FAILURE;
    }

    /* The view is made here, for nothing. The daemon makes the copy, on the weight's own device. */
    must(tpier_tensor_permute(weight, 4, (const int[]){ 0, 2, 3, 1 }, &view));
    must(tpier_tensor_clone(connection, view, NULL, &packed));

    must(tpier_record_new(&(tpier_named_tensor){ "", packed }, 1, NULL, 0, &result));
    must(tpier_key_put(connection, argv[3], result, NULL, NULL));

    const int64_t *shape = tpier_tensor_describe(packed)->shape;
    printf("stored a tensor of shape (%" PRId64 ", %" PRId64 ", %" PRId64 ", %" PRId64 ")\n",
           shape[0], shape[1], shape[2], shape[3]);

    tpier_record_release(result);
    tpier_tensor_release(packed);
    tpier_tensor_release(view);
    tpier_record_release(checkpoint);
    tpier_connection_release(connection);
    return EXIT_SUCCESS;
}
