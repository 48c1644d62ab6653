/*
 * Reads a GPU tensor with CUDA's runtime alone, and writes its bytes to standard output. Its owner
 * gives the arguments, from tpier_tensor_ipc_handle() or from Python:
 *
 *     ipc = tensor.ipc_handle()
 *     words = [ipc.uuid, ipc.handle.hex(), str(ipc.offset), str(tensor.nbytes)]
 *     subprocess.run(["./open_ipc_handle", *words])
 *
 *     nvcc open_ipc_handle.c -o open_ipc_handle
 */
#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static _Noreturn void fail(const char *cause)
{
    fprintf(stderr, "open_ipc_handle: %s\n", cause);
    exit(EXIT_FAILURE);
}

static void must(cudaError_t error)
{
    if (error != cudaSuccess)
        fail(cudaGetErrorString(error));
}

/* Dashes between bytes are skipped. */
static bool read_hex(const char *text, void *bytes, size_t size)
{
    for (size_t i = 0; i < size; i++, text += 2) {
        text += *text == '-';
        if (strspn(text, "0123456789abcdef") < 2)
            return false;
        ((unsigned char *)bytes)[i] =
            (unsigned char)strtoul((char[]){ text[0], text[1], '\0' }, NULL, 16);
    }
    return !*text;
}

static bool read_size(const char *text, size_t *size)
{
    *size = strtoull(text, NULL, 10);
    return *text && !text[strspn(text, "0123456789")];
}

/* A GPU's number depends on CUDA_VISIBLE_DEVICES, but its UUID does not. */
static int find_device(cudaUUID_t uuid)
{
    struct cudaDeviceProp properties;
    int count;

    must(cudaGetDeviceCount(&count));
    for (int device = 0; device < count; device++) {
        must(cudaGetDeviceProperties(&properties, device));
        if (memcmp(&properties.uuid, &uuid, sizeof uuid) == 0)
            return device;
    }
    fail("this process cannot see that GPU");
}

int main(int argc, char **argv)
{
    cudaUUID_t uuid;
    cudaIpcMemHandle_t handle;
    size_t offset;
    size_t size;
    void *base;

    if (argc != 5 || strncmp(argv[1], "GPU", 3) != 0 ||
        !read_hex(argv[1] + 3, &uuid, sizeof uuid) || !read_hex(argv[2], &handle, sizeof handle) ||
        !read_size(argv[3], &offset) || !read_size(argv[4], &size)) {
        fputs("Usage: open_ipc_handle UUID HANDLE OFFSET SIZE\n", stderr);
        return 2;
    }

    char *bytes = malloc(size);
    if (!bytes)
        fail("out of memory");
    must(cudaSetDevice(find_device(uuid)));
    must(cudaIpcOpenMemHandle(&base, handle, cudaIpcMemLazyEnablePeerAccess));
    must(cudaMemcpy(bytes, (char *)base + offset, size, cudaMemcpyDeviceToHost));
    must(cudaIpcCloseMemHandle(base));

    if (fwrite(bytes, 1, size, stdout) != size || fflush(stdout) != 0)
        fail("cannot write the bytes");
    free(bytes);
    return EXIT_SUCCESS;
}
