/*
 * Kernels that locate every element by itself, and so take any layout. With elements of 16 bytes
 * that costs next to nothing, which makes strided<16> the kernel for rows.
 */
#pragma once

#include "copy/device/kernels/convert.cuh"

/* A block's share of one copy. */
struct share {
    uint64_t dst;
    uint64_t src;
    const axis *axes;
    int rank;
    uint32_t first;
    uint32_t end;
};

/* Calls store(address, load(address), place) for each element. */
template <typename T, typename Offset, int Unroll, typename Load, typename Store>
DEVICE void each_element(const share &work, Load load, Store store)
{
#pragma unroll 1
    for (uint32_t first = work.first + threadIdx.x; first < work.end;
         first += Unroll * KERNEL_THREADS) {
        place<Offset> at[Unroll] = {};
        uint32_t index[Unroll];
        T held[Unroll] = {};

#pragma unroll
        for (int i = 0; i < Unroll; i++)
            index[i] = first + i * KERNEL_THREADS;
        locate(at, index, work.axes, work.rank);
#pragma unroll
        for (int i = 0; i < Unroll; i++)
            if (first + i * KERNEL_THREADS < work.end)
                held[i] = load(displace(work.src, at[i].src));
#pragma unroll
        for (int i = 0; i < Unroll; i++)
            if (first + i * KERNEL_THREADS < work.end) /* and so was loaded */
                store(displace(work.dst, at[i].dst), held[i], at[i]);
    }
}

template <int Width, typename Offset> DEVICE void move_elements(const share &work)
{
    using T = element<Width>;

    each_element<T, Offset, STRIDED_UNROLL>(
        work, [](uint64_t address) { return global<const T>(address); },
        [](uint64_t address, T value, const place<Offset> &) { global<T>(address) = value; });
}

DEVICE uint64_t load_scalar(uint64_t address, int size, bool aligned)
{
    uint64_t bits = 0;

    if (aligned && size == 8)
        return global<const uint64_t>(address);
    if (aligned && size == 4)
        return global<const uint32_t>(address);
    if (aligned && size == 2)
        return global<const uint16_t>(address);
#pragma unroll 1
    for (int i = 0; i < size; i++)
        bits |= uint64_t(global<const uint8_t>(address + i)) << 8 * i;
    return bits;
}

DEVICE void store_scalar(uint64_t address, int size, bool aligned, uint64_t bits)
{
    if (aligned && size == 8) {
        global<uint64_t>(address) = bits;
    } else if (aligned && size == 4) {
        global<uint32_t>(address) = uint32_t(bits);
    } else if (aligned && size == 2) {
        global<uint16_t>(address) = uint16_t(bits);
    } else {
#pragma unroll 1
        for (int i = 0; i < size; i++)
            global<uint8_t>(address + i) = uint8_t(bits >> 8 * i);
    }
}

DEVICE void convert_elements(const share &work, const conversion &how)
{
    each_element<uint64_t, uint64_t, 1>(
        work,
        [&](uint64_t address) { return load_scalar(address, scalar_size(how.from), how.aligned); },
        [&](uint64_t address, uint64_t bits, const place<uint64_t> &at) {
            store_scalar(address, scalar_size(how.to), how.aligned, convert_element(how, bits, at));
        });
}

DEVICE share share_of(const kernel_args &args)
{
    const uint32_t first = blockIdx.x * STRIDED_BLOCK_ELEMENTS;
    const uint32_t end = min(first + STRIDED_BLOCK_ELEMENTS, args.items);

    return { args.dst, args.src, args.axes + args.outer.first, args.outer.rank, first, end };
}

template <int Width> DEVICE void strided(const kernel_args &args)
{
    move_elements<Width, uint32_t>(share_of(args));
}

template <int Width> DEVICE void strided_far(const kernel_args &args)
{
    move_elements<Width, uint64_t>(share_of(args));
}

DEVICE void strided_convert(const kernel_args &args)
{
    convert_elements(share_of(args), args.conversion);
}

DEVICE void batch(const kernel_args &args)
{
    const batch_entry &entry = global<const batch_entry>(args.src + blockIdx.x * sizeof entry);
    const share work = { entry.dst, entry.src, entry.axes, entry.rank, entry.first, entry.end };

    if (entry.to != SCALAR_BYTE)
        convert_elements(work,
                         { scalar_type(entry.to), scalar_type(entry.from), entry.aligned, 0, 0 });
    else if (entry.width == 16)
        move_elements<16, uint64_t>(work);
    else if (entry.width == 8)
        move_elements<8, uint64_t>(work);
    else if (entry.width == 4)
        move_elements<4, uint64_t>(work);
    else if (entry.width == 2)
        move_elements<2, uint64_t>(work);
    else
        move_elements<1, uint64_t>(work);
}
