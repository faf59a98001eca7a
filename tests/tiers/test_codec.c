#include "tests/support/check.h"
#include "tiers/codec/codec.h"

#include "base/arith.h"

#include <stdlib.h>
#include <string.h>

/* Each value's last byte is one of a few, and the others are random. */
static uint8_t *make_values(size_t size, unsigned width)
{
    uint8_t *bytes = malloc(size);
    for (size_t i = 0; i < size; i++)
        bytes[i] = (uint8_t)(hx_mix(i + size) & (i % width == width - 1 ? 3 : 255));
    return bytes;
}

static void every_size_and_width_comes_back(void **state)
{
    (void)state;
    static const size_t sizes[] = {1, 2, 3, 8, 63, 64, 65, 1001, 4096, 4100, 262143, 262144, 262148, 600000};
    hx_codec *codec;
    assert_int_equal(hx_codec_open(&codec), HX_OK);
    for (unsigned width = 1; width <= 4; width *= 2) {
        for (size_t i = 0; i < HX_COUNT(sizes); i++) {
            size_t size = sizes[i];
            uint8_t *bytes = make_values(size, width), *encoded = malloc(size), *back = malloc(size);
            size_t stored = hx_codec_encode(codec, bytes, size, width, encoded);
            assert_true(stored <= size);
            if (size >= 4096 && size % width == 0) /* six bits of each value are always 0 */
                assert_true(stored < size - size / width / 2);
            assert_int_equal(hx_codec_decode(codec, encoded, stored, back, size), HX_OK);
            assert_memory_equal(back, bytes, size);
            free(back);
            free(encoded);
            free(bytes);
        }
    }
    hx_codec_close(codec);
}

static void damage_stays_within_the_buffers(void **state)
{
    (void)state;
    enum { SIZE = 1024 };
    hx_codec *codec;
    assert_int_equal(hx_codec_open(&codec), HX_OK);
    uint8_t *bytes = make_values(SIZE, 2), encoded[SIZE], *back = malloc(SIZE);
    size_t stored = hx_codec_encode(codec, bytes, SIZE, 2, encoded);
    for (size_t place = 1; place < stored; place++) {
        uint8_t *cut = memcpy(malloc(place), encoded, place), *flipped = memcpy(malloc(stored), encoded, stored);
        assert_int_equal(hx_codec_decode(codec, cut, place, back, SIZE), HX_CORRUPT);
        flipped[place - 1] ^= 0x82;
        hx_status status = hx_codec_decode(codec, flipped, stored, back, SIZE);
        assert_true(status == HX_OK || status == HX_CORRUPT);
        free(flipped);
        free(cut);
    }
    free(back);
    free(bytes);
    hx_codec_close(codec);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_size_and_width_comes_back),
                                       cmocka_unit_test(damage_stays_within_the_buffers)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
