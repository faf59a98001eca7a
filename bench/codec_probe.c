/* codec_probe FILE ROW_BYTES VALUE_BYTES: the codec's ratio and its speeds on one core, over a file of KV, as JSON. */
#include "base/arith.h"
#include "base/file.h"
#include "tiers/codec/codec.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { ROUNDS = 5 };

static double cpu_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static hx_status measure(hx_codec *codec, const char *bytes, size_t rows, size_t row_bytes, unsigned value_bytes)
{
    size_t size = rows * row_bytes, stored = 0, *sizes = calloc(rows, sizeof *sizes);
    char *encoded = malloc(size), *back = malloc(size);
    hx_status status = sizes && encoded && back ? HX_OK : HX_OUT_OF_MEMORY();
    double encode_s = 1e9, decode_s = 1e9;
    for (int round = 0; round < ROUNDS && status == HX_OK; round++) {
        double start = cpu_seconds();
        stored = 0;
        for (size_t row = 0, at = 0; row < rows; row++, at += row_bytes)
            stored += sizes[row] = hx_codec_encode(codec, bytes + at, row_bytes, value_bytes, encoded + at);
        double middle = cpu_seconds();
        for (size_t row = 0, at = 0; row < rows && status == HX_OK; row++, at += row_bytes)
            status = hx_codec_decode(codec, encoded + at, sizes[row], back + at, row_bytes);
        double end = cpu_seconds();
        encode_s = HX_MIN(encode_s, middle - start);
        decode_s = HX_MIN(decode_s, end - middle);
    }
    if (status == HX_OK && memcmp(bytes, back, size) != 0)
        status = HX_FAIL(HX_CORRUPT, "other bytes came back");
    if (status == HX_OK)
        printf("{\"ratio\": %.3f, \"encode\": %.3f, \"decode\": %.3f}\n", (double)size / (double)stored,
               (double)size / encode_s / 1e9, (double)size / decode_s / 1e9);
    free(back);
    free(encoded);
    free(sizes);
    return status;
}

int main(int count, char **arguments)
{
    size_t size, row_bytes = count == 4 ? strtoul(arguments[2], NULL, 10) : 0;
    char *bytes = NULL;
    hx_codec *codec = NULL;
    hx_status status = row_bytes ? hx_file_read(arguments[1], HX_GIB, &bytes, &size)
                                 : HX_FAIL(HX_INVALID, "usage: codec_probe FILE ROW_BYTES VALUE_BYTES");
    if (status == HX_OK && size < row_bytes)
        status = HX_FAIL(HX_INVALID, "the file is shorter than a row");
    if (status == HX_OK)
        status = hx_codec_open(&codec);
    if (status == HX_OK)
        status = measure(codec, bytes, size / row_bytes, row_bytes, (unsigned)strtoul(arguments[3], NULL, 10));
    if (status != HX_OK)
        fprintf(stderr, "%s\n", hx_last_error());
    hx_codec_close(codec);
    free(bytes);
    return status != HX_OK;
}
