/*
 * The strided copy kernels. The simulator under tests/ compiles this same file for the CPU, so it
 * uses no warp intrinsics and no inline PTX.
 *
 * Offsets are always 64-bit. Grids have one dimension, since the others stop at 65,535 blocks.
 */
#include "copy/convert.h"
#include "copy/kernels.h"

namespace
{

template <int Width> struct alignas(Width) element {
    uint32_t words[Width / 4];
};
template <> struct element<1> {
    uint8_t byte;
};
template <> struct element<2> {
    uint16_t half;
};

struct place {
    uint64_t dst;
    uint64_t src;

    __device__ place along(const copy_dim &dim, uint64_t steps) const
    {
        return { dst + steps * dim.dst, src + steps * dim.src };
    }
};

/* Divides `index` in place and returns the remainder. 64-bit division is several times slower. */
__device__ __forceinline__ uint64_t divide(uint64_t &index, uint64_t divisor)
{
    const uint64_t dividend = index;

    index = (dividend | divisor) >> 32 == 0 ? uint32_t(dividend) / uint32_t(divisor)
                                            : dividend / divisor;
    return dividend - index * divisor;
}

/* The addresses of the `index`th position, in row-major order, of the first `rank` dimensions. */
__device__ __forceinline__ place locate(const copy_layout &layout, int rank, uint64_t index)
{
    place at = { layout.dst, layout.src };

#pragma unroll 1
    for (int i = rank - 1; i > 0; i--)
        at = at.along(layout.dims[i], divide(index, layout.dims[i].extent));
    return rank > 0 ? at.along(layout.dims[0], index) : at;
}

template <typename T> __device__ __forceinline__ T &global(uint64_t address)
{
    return *reinterpret_cast<T *>(address);
}

/* A group of neighbouring threads takes a piece of a row, and locates it once. */
template <typename T> __device__ __forceinline__ void rows(const kernel_args &args)
{
    const copy_layout &layout = args.layout;
    const uint64_t length = layout.dims[layout.rank - 1].extent;
    const unsigned lanes = 1U << args.lanes_log2;
    const unsigned piece_length = lanes * KERNEL_UNROLL;
    const uint64_t pieces_in_row = (length + piece_length - 1) / piece_length;

    for (uint64_t task = blockIdx.x; task < args.tasks; task += gridDim.x) {
        uint64_t piece = (task * KERNEL_THREADS + threadIdx.x) >> args.lanes_log2;

        if (piece >= args.items)
            return;

        const uint64_t first = divide(piece, pieces_in_row) * piece_length + threadIdx.x % lanes;
        const place row = locate(layout, layout.rank - 1, piece);
        T held[KERNEL_UNROLL] = {};

        for (uint64_t i = 0; i < KERNEL_UNROLL; i++)
            if (first + i * lanes < length)
                held[i] = global<const T>(row.src + (first + i * lanes) * sizeof(T));
        for (uint64_t i = 0; i < KERNEL_UNROLL; i++)
            if (first + i * lanes < length)
                global<T>(row.dst + (first + i * lanes) * sizeof(T)) = held[i];
    }
}

/* A tile turns in shared memory, so that both the loads and the stores of a warp coalesce. */
template <typename T> __device__ __forceinline__ void transpose(const kernel_args &args)
{
    /* The padding puts the elements of a column in different banks. */
    constexpr int padding = sizeof(T) < 4 ? 4 / sizeof(T) : 1;
    constexpr unsigned pass = KERNEL_THREADS / KERNEL_TILE;
    __shared__ T tile[KERNEL_TILE][KERNEL_TILE + padding];

    const copy_layout &layout = args.layout;
    const copy_dim &down = layout.dims[layout.rank - 2];
    const copy_dim &across = layout.dims[layout.rank - 1];
    const unsigned lane = threadIdx.x % KERNEL_TILE;
    const unsigned warp = threadIdx.x / KERNEL_TILE;

    for (uint64_t task = blockIdx.x; task < args.tasks; task += gridDim.x) {
        uint64_t index = task;
        const uint64_t left = divide(index, (across.extent - 1) / KERNEL_TILE + 1) * KERNEL_TILE;
        const uint64_t top = divide(index, (down.extent - 1) / KERNEL_TILE + 1) * KERNEL_TILE;
        const uint64_t height = down.extent - top;
        const uint64_t width = across.extent - left;
        const place corner =
            locate(layout, layout.rank - 2, index).along(down, top).along(across, left);

        for (unsigned i = 0; i < KERNEL_TILE; i += pass)
            if (lane < height && warp + i < width)
                tile[warp + i][lane] =
                    global<const T>(corner.along(across, warp + i).src + lane * sizeof(T));
        __syncthreads(); /* the tile is full */

        for (unsigned i = 0; i < KERNEL_TILE; i += pass)
            if (warp + i < height && lane < width)
                global<T>(corner.along(down, warp + i).dst + lane * sizeof(T)) =
                    tile[lane][warp + i];
        __syncthreads(); /* the tile may be overwritten */
    }
}

/* Calls `store(dst, load(src))` for every element of any layout. */
template <typename T, typename Load, typename Store>
__device__ __forceinline__ void each_element(const kernel_args &args, Load load, Store store)
{
    for (uint64_t task = blockIdx.x; task < args.tasks; task += gridDim.x) {
        const uint64_t first = task * KERNEL_THREADS * KERNEL_UNROLL + threadIdx.x;
        uint64_t targets[KERNEL_UNROLL] = {};
        T held[KERNEL_UNROLL] = {};

#pragma unroll
        for (uint64_t i = 0; i < KERNEL_UNROLL; i++) {
            if (first + i * KERNEL_THREADS < args.items) {
                const place at = locate(args.layout, args.layout.rank, first + i * KERNEL_THREADS);

                targets[i] = at.dst;
                held[i] = load(at.src);
            }
        }
#pragma unroll
        for (uint64_t i = 0; i < KERNEL_UNROLL; i++)
            if (first + i * KERNEL_THREADS < args.items)
                store(targets[i], held[i]);
    }
}

template <typename T> __device__ __forceinline__ void general(const kernel_args &args)
{
    each_element<T>(
        args, [](uint64_t address) { return global<const T>(address); },
        [](uint64_t address, T value) { global<T>(address) = value; });
}

__device__ __forceinline__ uint64_t load_scalar(uint64_t address, int size, bool aligned)
{
    uint64_t bits = 0;

    if (aligned && size == 8)
        return global<const uint64_t>(address);
    if (aligned && size == 4)
        return global<const uint32_t>(address);
    if (aligned && size == 2)
        return global<const uint16_t>(address);
    for (int i = 0; i < size; i++)
        bits |= uint64_t(global<const uint8_t>(address + i)) << 8 * i;
    return bits;
}

__device__ __forceinline__ void store_scalar(uint64_t address, int size, bool aligned,
                                             uint64_t bits)
{
    if (aligned && size == 8)
        global<uint64_t>(address) = bits;
    else if (aligned && size == 4)
        global<uint32_t>(address) = uint32_t(bits);
    else if (aligned && size == 2)
        global<uint16_t>(address) = uint16_t(bits);
    else
        for (int i = 0; i < size; i++)
            global<uint8_t>(address + i) = uint8_t(bits >> 8 * i);
}

} // namespace

#define KERNEL(name)                                             \
    extern "C" __global__ void __launch_bounds__(KERNEL_THREADS) \
        name(const __grid_constant__ kernel_args args)

#define DEFINE_KERNEL(kind, width)  \
    KERNEL(copy_##kind##_##width)   \
    {                               \
        kind<element<width>>(args); \
    }
KERNELS_BY_WIDTH(DEFINE_KERNEL)

KERNEL(copy_convert)
{
    const scalar_type from = args.layout.src_type;
    const scalar_type to = args.layout.dst_type;
    const bool aligned = args.aligned != 0;

    each_element<uint64_t>(
        args, [=](uint64_t address) { return load_scalar(address, scalar_size(from), aligned); },
        [=](uint64_t address, uint64_t bits) {
            store_scalar(address, scalar_size(to), aligned, convert_scalar(bits, from, to));
        });
}
