#include "base/arith.h"
#include "base/size.h"
#include "tests/support/check.h"

TEST(sizes_read_as_people_write_them)
{
    static const struct {
        const char *text;
        uint64_t bytes;
    } cases[] = {{"0", 0},
                 {"4096", 4096},
                 {"512MiB", 536870912},
                 {"1.5GiB", 1610612736},
                 {"2TB", 2000000000000},
                 {"10 GB", 10000000000},
                 {"10gb", 10000000000},
                 {"64kib", 65536}};
    for (size_t i = 0; i < HX_COUNT(cases); i++) {
        uint64_t bytes = 1;
        assert_ok(hx_size_parse(cases[i].text, &bytes));
        assert_int_equal(bytes, cases[i].bytes);
    }
}

TEST(other_text_is_refused)
{
    static const char *const cases[] = {"", "GiB", "-1", "1e9", "0x10", "1.2.3MB", "1,5GB", "4G", "nan", ".", "0.5"};
    uint64_t bytes;
    for (size_t i = 0; i < HX_COUNT(cases); i++)
        assert_fails(hx_size_parse(cases[i], &bytes), HX_INVALID, "not a size");
    assert_fails(hx_size_parse("99999999PiB", &bytes), HX_INVALID, "too large");
}

TEST(sizes_print_in_binary_units)
{
    assert_string_equal(hx_size_format(0).text, "0 B");
    assert_string_equal(hx_size_format(64 * HX_MIB).text, "64 MiB");
    assert_string_equal(hx_size_format(47 * HX_GIB / 2).text, "23.5 GiB");
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(sizes_read_as_people_write_them),
                                       cmocka_unit_test(other_text_is_refused),
                                       cmocka_unit_test(sizes_print_in_binary_units)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
