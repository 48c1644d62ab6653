/*
 * Transposes whose rows are whole, aligned vectors. A thread loads a vector from each of a few rows
 * and turns them in its registers, so shared memory sees packs of elements, never single bytes.
 */
#pragma once

#include "copy/device/kernels/indexing.cuh"
#include "copy/device/kernels/shuffle.cuh"

DEVICE uint8_t *turned_tile()
{
    alignas(VECTOR_BYTES) __shared__ uint8_t bytes[TRANSPOSE_ROWS(1) * TRANSPOSE_LOAD_BYTES];

    return bytes;
}

template <int Width> DEVICE void transpose(const kernel_args &args)
{
    constexpr uint32_t pack = TRANSPOSE_PACK(Width);
    constexpr uint32_t in_vector = VECTOR_BYTES / Width;
    constexpr uint32_t load_lanes = TRANSPOSE_LOAD_BYTES / VECTOR_BYTES;
    constexpr uint32_t store_lanes = TRANSPOSE_ROWS(Width) / in_vector;

    /* Each loading lane orders the vectors of its columns differently, so none shares a bank. */
    const auto in_tile = [](uint32_t row, uint32_t column) {
        return (column * TRANSPOSE_ROWS(Width) + row) * Width ^ column / in_vector * VECTOR_BYTES;
    };

    const transpose_args &matrix = args.transpose;
    uint32_t index = blockIdx.x;
    const uint32_t left = divide(index, matrix.tiles_across) * (TRANSPOSE_LOAD_BYTES / Width);
    const uint32_t top = divide(index, matrix.tiles_down) * TRANSPOSE_ROWS(Width);
    const place<uint64_t> at = located(origin_of(args), index, args, args.outer);
    const auto exists = [&](uint32_t row, uint32_t column) {
        return top + row < matrix.rows && left + column < matrix.columns;
    };

    uint32_t row = threadIdx.x / load_lanes * pack;
    uint32_t column = threadIdx.x % load_lanes * in_vector;
    if (exists(row, column)) {
        const uint64_t src =
            at.src + (top + row) * matrix.src_pitch + uint64_t(left + column) * Width;
        vector loaded[pack];

#pragma unroll
        for (uint32_t r = 0; r < pack; r++)
            loaded[r] = global<const vector>(src + r * matrix.src_pitch);
#pragma unroll
        for (uint32_t c = 0; c < in_vector; c++)
            shared<element<pack * Width>>(turned_tile(), in_tile(row, column + c)) =
                shuffle<Width, pack * Width>(loaded, [=](int r) { return int(r * in_vector + c); });
    }
    __syncthreads(); /* the tile is full */

    row = threadIdx.x % store_lanes * in_vector;
    column = threadIdx.x / store_lanes;
#pragma unroll
    for (uint32_t i = 0; i < pack; i++, column += KERNEL_THREADS / store_lanes)
        if (exists(row, column)) /* in the destination */
            global<vector>(at.dst + (left + column) * matrix.dst_pitch +
                           uint64_t(top + row) * Width) =
                shared<const vector>(turned_tile(), in_tile(row, column));
}
