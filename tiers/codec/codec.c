#include "tiers/codec/codec.h"

#include "base/arith.h"
#include "base/copy.h"

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <zstd.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

/* A chunk's planes stay in the CPU's cache. */
enum { CHUNK_BYTES = 256 << 10 };
/* A plane must shrink by this share to be worth the time that it takes to decode. */
enum { LEAST_SAVING = 32 };
/* Loops of a fixed length become vector code at -O2. */
enum { LANES = 32 };

struct hx_codec {
    ZSTD_CCtx *encoder;
    ZSTD_DCtx *decoder;
    uint8_t planes[CHUNK_BYTES];
};

hx_status hx_codec_open(hx_codec **codec_out)
{
    hx_codec *codec = malloc(sizeof *codec);
    if (!codec)
        return HX_OUT_OF_MEMORY();
    codec->encoder = ZSTD_createCCtx();
    codec->decoder = ZSTD_createDCtx();
    if (!codec->encoder || !codec->decoder) {
        hx_codec_close(codec);
        return HX_OUT_OF_MEMORY();
    }
    /* Short repeats in KV are chance, and cost more than their bytes do under the entropy coder. */
    ZSTD_CCtx_setParameter(codec->encoder, ZSTD_c_compressionLevel, 1);
    ZSTD_CCtx_setParameter(codec->encoder, ZSTD_c_minMatch, 7);
    ZSTD_CCtx_setParameter(codec->encoder, ZSTD_c_hashLog, 8);
    *codec_out = codec;
    return HX_OK;
}

void hx_codec_close(hx_codec *codec)
{
    if (!codec)
        return;
    ZSTD_freeCCtx(codec->encoder);
    ZSTD_freeDCtx(codec->decoder);
    free(codec);
}

static inline void split(const uint8_t *restrict values, size_t count, size_t width, uint8_t *restrict planes)
{
    for (size_t plane = 0; plane < width; plane++) {
        size_t i = 0;
        for (; i + LANES <= count; i += LANES) {
            uint8_t lanes[LANES];
            for (size_t lane = 0; lane < LANES; lane++) {
                uint32_t value = 0;
                memcpy(&value, values + (i + lane) * width, width);
                lanes[lane] = (uint8_t)(value >> 8 * plane);
            }
            memcpy(planes + plane * count + i, lanes, LANES);
        }
        for (; i < count; i++)
            planes[plane * count + i] = values[i * width + plane];
    }
}

/* As hx_copy_streaming, it does not read the lines that it fills. */
static void join_two(const uint8_t *restrict low, const uint8_t *restrict high, size_t count, uint8_t *restrict values)
{
    size_t i = 0;
#ifdef __SSE2__
    for (; (uintptr_t)values % sizeof(__m128i) == 0 && i + sizeof(__m128i) <= count; i += sizeof(__m128i)) {
        __m128i lows = _mm_loadu_si128((const __m128i *)(low + i)),
                highs = _mm_loadu_si128((const __m128i *)(high + i));
        _mm_stream_si128((__m128i *)(values + 2 * i), _mm_unpacklo_epi8(lows, highs));
        _mm_stream_si128((__m128i *)(values + 2 * i) + 1, _mm_unpackhi_epi8(lows, highs));
    }
    _mm_sfence();
#endif
    for (; i + LANES <= count; i += LANES) {
        for (size_t lane = 0; lane < LANES; lane++) {
            values[2 * (i + lane)] = low[i + lane];
            values[2 * (i + lane) + 1] = high[i + lane];
        }
    }
    for (; i < count; i++) {
        values[2 * i] = low[i];
        values[2 * i + 1] = high[i];
    }
}

static void join(const uint8_t *const *planes, size_t count, size_t width, uint8_t *values)
{
    if (width == 1) {
        memcpy(values, planes[0], count);
    } else if (width == 2) {
        join_two(planes[0], planes[1], count, values);
    } else {
        for (size_t i = 0; i < count; i++)
            for (size_t plane = 0; plane < width; plane++)
                values[i * width + plane] = planes[plane][i];
    }
}

/* Returns 0 if it takes more than `room`. */
static size_t encode_plane(hx_codec *codec, const uint8_t *plane, size_t count, uint8_t *to, size_t room)
{
    uint32_t stored;
    if (room <= sizeof stored)
        return 0;
    room -= sizeof stored;
    size_t size = ZSTD_compress2(codec->encoder, to + sizeof stored, HX_MIN(room, count - count / LEAST_SAVING - 1),
                                 plane, count);
    if (ZSTD_isError(size)) {
        if (room < count)
            return 0;
        memcpy(to + sizeof stored, plane, size = count);
    }
    stored = (uint32_t)size;
    memcpy(to, &stored, sizeof stored);
    return sizeof stored + size;
}

/* Returns 0 unless it takes less than `size`. */
static size_t encode_chunks(hx_codec *codec, const uint8_t *from, size_t size, size_t width, uint8_t *to)
{
    size_t written = 1;
    to[0] = (uint8_t)width;
    for (size_t done = 0; done < size; done += CHUNK_BYTES) {
        size_t count = HX_MIN(size - done, CHUNK_BYTES) / width;
        if (width == 2)
            split(from + done, count, 2, codec->planes);
        else if (width == 4)
            split(from + done, count, 4, codec->planes);
        for (size_t plane = 0; plane < width; plane++) {
            const uint8_t *bytes = width == 1 ? from + done : codec->planes + plane * count;
            size_t added = encode_plane(codec, bytes, count, to + written, size - 1 - written);
            if (!added)
                return 0;
            written += added;
        }
    }
    return written;
}

size_t hx_codec_encode(hx_codec *codec, const void *from, size_t size, unsigned value_bytes, void *to)
{
    assert(value_bytes == 1 || value_bytes == 2 || value_bytes == 4);
    size_t written = size > 1 ? encode_chunks(codec, from, size, size % value_bytes ? 1 : value_bytes, to) : 0;
    if (!written)
        memcpy(to, from, written = size);
    return written;
}

/* Moves `*next` past the plane. NULL if it is malformed. */
static const uint8_t *decode_plane(hx_codec *codec, const uint8_t **next, const uint8_t *end, size_t count,
                                   uint8_t *room)
{
    uint32_t stored;
    if ((size_t)(end - *next) < sizeof stored)
        return NULL;
    memcpy(&stored, *next, sizeof stored);
    const uint8_t *bytes = *next + sizeof stored;
    if ((size_t)(end - bytes) < stored)
        return NULL;
    *next = bytes + stored;
    if (stored == count)
        return bytes;
    return ZSTD_decompressDCtx(codec->decoder, room, count, bytes, stored) == count ? room : NULL;
}

static bool decode_chunks(hx_codec *codec, const uint8_t *next, const uint8_t *end, uint8_t *to, size_t size)
{
    size_t width = next < end ? *next++ : 0;
    if ((width != 1 && width != 2 && width != 4) || size % width)
        return false;
    for (size_t done = 0; done < size; done += CHUNK_BYTES) {
        size_t count = HX_MIN(size - done, CHUNK_BYTES) / width;
        const uint8_t *planes[4];
        for (size_t plane = 0; plane < width; plane++)
            if (!(planes[plane] = decode_plane(codec, &next, end, count, codec->planes + plane * count)))
                return false;
        join(planes, count, width, to + done);
    }
    return next == end;
}

hx_status hx_codec_decode(hx_codec *codec, const void *from, size_t encoded_size, void *to, size_t size)
{
    if (encoded_size == size)
        hx_copy_streaming(to, from, size);
    else if (!decode_chunks(codec, from, (const uint8_t *)from + encoded_size, to, size))
        return HX_FAIL(HX_CORRUPT, "compressed KV is malformed");
    return HX_OK;
}
