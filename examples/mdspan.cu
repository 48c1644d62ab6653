/*
 * Passes a permuted view of the daemon's GPU memory to a kernel, as a cuda::std::mdspan.
 *
 *     nvcc -std=c++17 mdspan.cu $(pkg-config --cflags --libs tpier) -o mdspan && ./mdspan
 */
#include <cstdio>
#include <tpier_mdspan.hpp>

using Planes = tpier::mdspan<float, 3, int32_t>;

static void must(tpier_status status)
{
    if (status != TPIER_OK) {
        fprintf(stderr, "mdspan: %s\n", tpier_last_error());
        exit(EXIT_FAILURE);
    }
}

/* It sees planes of colour, however they lie in memory. */
__global__ void paint(Planes planes)
{
    const int32_t y = blockIdx.x;
    const int32_t x = threadIdx.x;

    for (int32_t colour = 0; colour < planes.extent(0); colour++)
        planes(colour, y, x) = 100.0f * colour + 10.0f * y + x;
}

int main()
{
    const int64_t shape[] = { 4, 5, 3 }; /* height, width, colour */
    const int colour_first[] = { 2, 0, 1 };
    const tpier_alloc_options on_gpu = { sizeof on_gpu, { kDLCUDA, 0 } };
    const tpier_clone_options to_host = { sizeof to_host, { kDLCPU, 0 } };
    tpier_connection *connection;
    tpier_tensor *image;
    tpier_tensor *permuted;
    tpier_tensor *result;
    Planes planes;
    tpier::mdspan<const float, 3> pixels;

    must(tpier_connection_open(nullptr, &connection));
    must(tpier_tensor_alloc(connection, tpier::dtype_of<float>::value, 3, shape, &on_gpu, &image));
    must(tpier_tensor_permute(image, 3, colour_first, &permuted));
    must(tpier::make_mdspan(permuted, &planes));

    paint<<<planes.extent(1), planes.extent(2)>>>(planes);
    if (cudaError_t error = cudaGetLastError()) {
        fprintf(stderr, "mdspan: %s\n", cudaGetErrorString(error));
        return EXIT_FAILURE;
    }

    /* The copy waits for the kernel. The same type then serves on the host. */
    must(tpier_tensor_clone(connection, image, &to_host, &result));
    must(tpier::make_mdspan(result, &pixels));
    printf("pixel (3, 4) is %g %g %g\n", pixels(3, 4, 0), pixels(3, 4, 1), pixels(3, 4, 2));

    tpier_tensor_release(result);
    tpier_tensor_release(permuted);
    tpier_tensor_release(image);
    tpier_connection_release(connection);
    return EXIT_SUCCESS;
}
