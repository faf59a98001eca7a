#include "base/dtype.h"
#include "tests/support/check.h"

#include <math.h>

static uint16_t rounded(hx_dtype dtype, float value)
{
    uint16_t bits = 0;
    hx_dtype_store(dtype, &bits, 0, value);
    return bits;
}

TEST(fp16_values_follow_the_standard_formula)
{
    for (uint16_t bits = 0; bits < 0x7c00; bits++) {
        int exponent = bits >> 10, fraction = bits & 0x3ff;
        float expected = exponent ? ldexpf((float)(1024 + fraction), exponent - 25) : ldexpf((float)fraction, -24);
        uint16_t both_signs[] = {bits, bits | 0x8000};
        assert_true(hx_dtype_load(HX_FP16, both_signs, 0) == expected);
        assert_true(hx_dtype_load(HX_FP16, both_signs, 1) == -expected);
    }
}

static void check_every_gap(hx_dtype dtype, uint16_t largest)
{
    uint16_t sign = dtype == HX_FP8 ? 0x80 : 0x8000;
    for (uint16_t bits = 0; bits < largest; bits++) {
        uint16_t pair[] = {bits, bits + 1};
        float low = hx_dtype_load(dtype, pair, 0), high = hx_dtype_load(dtype, pair + 1, 0);
        float middle = low + (high - low) / 2;
        assert_int_equal(rounded(dtype, low), bits);
        assert_int_equal(rounded(dtype, nextafterf(middle, low)), bits);
        assert_int_equal(rounded(dtype, middle), bits + (bits & 1));
        assert_int_equal(rounded(dtype, -nextafterf(middle, high)), (bits + 1) | sign);
    }
}

TEST(stores_round_to_nearest_even)
{
    check_every_gap(HX_FP16, 0x7bff);
    check_every_gap(HX_BF16, 0x7f7f);
    check_every_gap(HX_FP8, 0x7e);
}

TEST(fp16_saturates_and_keeps_nan)
{
    assert_int_equal(rounded(HX_FP16, 1e9F), 0x7bff);
    assert_int_equal(rounded(HX_FP16, -INFINITY), 0xfbff);
    uint16_t bits = rounded(HX_FP16, NAN);
    assert_true(isnan(hx_dtype_load(HX_FP16, &bits, 0)));
}

TEST(fp8_is_e4m3_and_saturates)
{
    for (uint8_t bits = 0; bits < 0x7f; bits++) {
        int exponent = bits >> 3, fraction = bits & 7;
        float expected = exponent ? ldexpf((float)(8 + fraction), exponent - 10) : ldexpf((float)fraction, -9);
        uint8_t both_signs[] = {bits, bits | 0x80};
        assert_true(hx_dtype_load(HX_FP8, both_signs, 0) == expected);
        assert_true(hx_dtype_load(HX_FP8, both_signs, 1) == -expected);
    }
    assert_int_equal(rounded(HX_FP8, 470), 0x7e);
    assert_int_equal(rounded(HX_FP8, -INFINITY), 0xfe);
    assert_true(isnan(hx_dtype_load(HX_FP8, &(uint16_t){rounded(HX_FP8, NAN)}, 0)));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(fp16_values_follow_the_standard_formula), cmocka_unit_test(stores_round_to_nearest_even),
        cmocka_unit_test(fp16_saturates_and_keeps_nan), cmocka_unit_test(fp8_is_e4m3_and_saturates)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
