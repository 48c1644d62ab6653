/* Rearranges narrow elements among a thread's registers. */
#pragma once

#include "copy/device/kernels/memory.cuh"

/* Joins elements `a` and `b` of the vectors in the low end of a word. */
template <int Width> DEVICE uint32_t pair_of(const vector *from, int a, int b)
{
    const auto word = [=](int index) {
        return from[index * Width / VECTOR_BYTES].words[index * Width % VECTOR_BYTES / 4];
    };
    const uint32_t first = a * Width % 4;
    const uint32_t second = 4 + b * Width % 4;

    return __byte_perm(word(a), word(b),
                       Width == 1 ? first + 0x10 * second
                                  : 0x1010 + 0x11 * first + 0x1100 * second);
}

/*
 * Gives the elements source(0), source(1)... of the vectors. Those must be constants once loops are
 * unrolled, or the vectors would leave the registers for local memory.
 */
template <int Width, int Bytes, typename Source>
DEVICE element<Bytes> shuffle(const vector *from, Source source)
{
    element<Bytes> result;

#pragma unroll
    for (int i = 0; i < Bytes / 4; i++) {
        const int e = i * 4 / Width;

        if constexpr (Width == 1) {
            result.words[i] = __byte_perm(pair_of<1>(from, source(e), source(e + 1)),
                                          pair_of<1>(from, source(e + 2), source(e + 3)), 0x5410);
        } else if constexpr (Width == 2) {
            result.words[i] = pair_of<2>(from, source(e), source(e + 1));
        } else {
            const int word = source(e) * (Width / 4) + i % (Width / 4);

            result.words[i] = from[word / VECTOR_WORDS].words[word % VECTOR_WORDS];
        }
    }
    return result;
}

/* Packs bits(0), bits(1)..., of each of which the low `Width` bytes count. */
template <int Width, int Count, typename Bits> DEVICE element<Count * Width> join(Bits bits)
{
    element<Count * Width> joined;

#pragma unroll
    for (int i = 0; i < Count * Width / 4; i++) {
        if constexpr (Width == 1)
            joined.words[i] =
                __byte_perm(__byte_perm(bits(4 * i), bits(4 * i + 1), 0x40),
                            __byte_perm(bits(4 * i + 2), bits(4 * i + 3), 0x40), 0x5410);
        else if constexpr (Width == 2)
            joined.words[i] = __byte_perm(bits(2 * i), bits(2 * i + 1), 0x5410);
        else
            joined.words[i] = bits(i);
    }
    return joined;
}
