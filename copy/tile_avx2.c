/* Compiled for AVX2, and entered only after the CPU has been asked. */
#include "copy/tile.h"

#include "util/macros.h"

#include <immintrin.h>
#include <string.h>

enum {
    LANE = 16,
    VECTOR = 32,
    LINE = 64,
    LEAST_STREAMED_ROW = 4 * LINE,
    BAND_ROWS = 64,
    /* The extra line keeps the rows of a band from falling into the same few cache sets. */
    BAND_PITCH = TILE_TRANSPOSED_ROW_BYTES + LINE,
};

static ALWAYS_INLINE __m256i load(const char *src)
{
    return _mm256_loadu_si256((const __m256i *)src);
}

static ALWAYS_INLINE void store(char *dst, __m256i value)
{
    _mm256_storeu_si256((__m256i *)dst, value);
}

static ALWAYS_INLINE void move_row(char *dst, const char *src, size_t size)
{
    if (size < VECTOR || size > TILE_TRANSPOSED_ROW_BYTES) {
        memcpy(dst, src, size);
        return;
    }
    for (size_t done = 0; done < size - VECTOR; done += VECTOR)
        store(dst + done, load(src + done));
    store(dst + size - VECTOR, load(src + size - VECTOR));
}

/* Streams whole cache lines only: a partial one would cost a read from memory after all. */
static ALWAYS_INLINE void stream_row(char *dst, const char *src, size_t size)
{
    size_t done = -(uintptr_t)dst % LINE;

    if (done)
        memcpy(dst, src, done);
    for (; done + LINE <= size; done += LINE) {
        __m256i low = load(src + done);
        __m256i high = load(src + done + VECTOR);

        _mm256_stream_si256((__m256i *)(dst + done), low);
        _mm256_stream_si256((__m256i *)(dst + done + VECTOR), high);
    }
    if (done < size)
        memcpy(dst + done, src + done, size - done);
}

static void rows(const struct tile *tile)
{
    const struct copy_dim down = tile->rows;
    const size_t size = (size_t)(tile->columns.extent * tile->columns.dst);
    char *dst = tile->dst;
    const char *src = tile->src;

    if (tile->streaming && size >= LEAST_STREAMED_ROW)
        for (int64_t i = 0; i < down.extent; i++)
            stream_row(dst + i * down.dst, src + i * down.src, size);
    else
        for (int64_t i = 0; i < down.extent; i++)
            move_row(dst + i * down.dst, src + i * down.src, size);
}

static ALWAYS_INLINE void interleave(__m256i *out, __m256i a, __m256i b, int64_t width)
{
    if (width == 1) {
        out[0] = _mm256_unpacklo_epi8(a, b);
        out[1] = _mm256_unpackhi_epi8(a, b);
    } else if (width == 2) {
        out[0] = _mm256_unpacklo_epi16(a, b);
        out[1] = _mm256_unpackhi_epi16(a, b);
    } else if (width == 4) {
        out[0] = _mm256_unpacklo_epi32(a, b);
        out[1] = _mm256_unpackhi_epi32(a, b);
    } else {
        out[0] = _mm256_unpacklo_epi64(a, b);
        out[1] = _mm256_unpackhi_epi64(a, b);
    }
}

/*
 * Turns 16 bytes from each of 2n columns into 32 bytes of each of n rows, where n elements fill a
 * lane. Each lane transposes a square of its own, by log2(n) perfect shuffles.
 */
static ALWAYS_INLINE void turn_block(char *dst, const char *src, int64_t src_pitch, int64_t width)
{
    const int64_t n = LANE / width;
    __m256i now[LANE];
    __m256i next[LANE];

#pragma GCC unroll 16
    for (int64_t i = 0; i < n; i++)
        now[i] = _mm256_loadu2_m128i((const __m128i *)(src + (i + n) * src_pitch),
                                     (const __m128i *)(src + i * src_pitch));
#pragma GCC unroll 4
    for (int round = 0; round < __builtin_ctzll((uint64_t)n); round++) {
#pragma GCC unroll 8
        for (int64_t i = 0; i < n / 2; i++)
            interleave(&next[2 * i], now[i], now[i + n / 2], width);
#pragma GCC unroll 16
        for (int64_t i = 0; i < n; i++)
            now[i] = next[i];
    }
#pragma GCC unroll 16
    for (int64_t i = 0; i < n; i++)
        store(dst + i * BAND_PITCH, now[i]);
}

/* Takes a multiple of n rows, and at least 2n columns. A ragged last block overlaps its neighbour.
 */
static ALWAYS_INLINE void turn_band(char *band, const char *src, int64_t src_pitch, int64_t height,
                                    int64_t columns, int64_t width)
{
    const int64_t n = LANE / width;

    for (int64_t start = 0; start < columns; start += 2 * n) {
        int64_t column = MIN(start, columns - 2 * n);
        const char *first = src + column * src_pitch;

        for (int64_t row = 0; row < height; row += n) {
            /* There are too many streams for the CPU to follow, so fetch the next band by hand. */
            if (row * width % LINE == 0)
                for (int64_t i = 0; i < 2 * n; i++)
                    _mm_prefetch(first + i * src_pitch + (row + BAND_ROWS) * width, _MM_HINT_T1);
            turn_block(band + row * BAND_PITCH + column * width, first + row * width, src_pitch,
                       width);
        }
    }
}

/*
 * Turns a band of rows into a buffer on the stack, then writes it out. Writing blocks straight to
 * dst would touch many rows at once, which thrashes the cache when their pitch is a power of two.
 */
static ALWAYS_INLINE void transpose(const struct tile *tile, int64_t width)
{
    _Alignas(LINE) char band[BAND_ROWS * BAND_PITCH];
    const int64_t n = LANE / width;
    struct tile rest = *tile;

    while (rest.rows.extent >= n && rest.columns.extent >= 2 * n) {
        int64_t height = MIN(rest.rows.extent / n * n, BAND_ROWS);
        struct tile out = rest;

        turn_band(band, rest.src, rest.columns.src, height, rest.columns.extent, width);
        out.src = band;
        out.rows = (struct copy_dim){ height, rest.rows.dst, BAND_PITCH };
        rows(&out);

        if (rest.rows.extent == height)
            return;
        rest.dst += height * rest.rows.dst;
        rest.src += height * width;
        rest.rows.extent -= height;
    }
    tile_general[__builtin_ctzll((uint64_t)width)](&rest);
}

#define DEFINE_TRANSPOSE(width)                            \
    static void transpose_##width(const struct tile *tile) \
    {                                                      \
        transpose(tile, width);                            \
    }
DEFINE_TRANSPOSE(1)
DEFINE_TRANSPOSE(2)
DEFINE_TRANSPOSE(4)
DEFINE_TRANSPOSE(8)
DEFINE_TRANSPOSE(16)

static void fence(void)
{
    _mm_sfence();
}

const struct tile_kernels tile_kernels_avx2 = {
    .rows = rows,
    .transpose = { transpose_1, transpose_2, transpose_4, transpose_8, transpose_16 },
    .fence = fence,
};
