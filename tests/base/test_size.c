#include "base/arith.h"
#include "base/file.h"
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

TEST(gpu_memory_is_not_the_hosts)
{
    static const char *const cpus[] = {"0-71\n", "\n", "72-143\n"};
    static const char memory[] = "Node 0 MemTotal:       2048 kB\nNode 0 MemFree:  7 kB\n";
    char dir[] = "nodes-XXXXXX";
    hx_path path;
    require(mkdtemp(dir), "no scratch directory");
    for (size_t node = 0; node < HX_COUNT(cpus); node++) {
        assert_ok(hx_path_format(&path, "%s/node%zu", dir, node));
        assert_ok(hx_dir_create(path.text, 0700));
        assert_ok(hx_path_format(&path, "%s/node%zu/cpulist", dir, node));
        assert_ok(hx_file_replace(path.text, cpus[node], strlen(cpus[node])));
        assert_ok(hx_path_format(&path, "%s/node%zu/meminfo", dir, node));
        assert_ok(hx_file_replace(path.text, memory, strlen(memory)));
    }
    assert_int_equal(hx_memory_of_cpu_nodes(dir), 4 * HX_MIB);
    assert_ok(hx_dir_remove(dir));
    assert_int_equal(hx_memory_of_cpu_nodes(dir), 0);
}

static void write_text(const char *dir, const char *name, const char *text)
{
    hx_path path;
    assert_ok(hx_path_format(&path, "%s/%s", dir, name));
    assert_ok(hx_file_swap(path.text, text, strlen(text)));
}

TEST(the_lowest_control_group_limit_counts)
{
    char dir[] = "cgroup-XXXXXX";
    hx_path unit, membership;
    assert_non_null(mkdtemp(dir));
    assert_ok(hx_path_format(&unit, "%s/slice/unit", dir));
    assert_ok(hx_path_format(&membership, "%s/self", dir));
    assert_ok(hx_dir_create(unit.text, 0700));
    assert_int_equal(hx_cgroup_memory_limit(membership.text, dir), UINT64_MAX);
    write_text(dir, "memory.max", "9000\n");
    assert_int_equal(hx_cgroup_memory_limit(membership.text, dir), 9000);
    write_text(dir, "self", "0::/slice/unit\n");
    write_text(dir, "slice/memory.max", "5000\n");
    write_text(dir, "slice/unit/memory.max", "max\n");
    assert_int_equal(hx_cgroup_memory_limit(membership.text, dir), 5000);
    write_text(dir, "slice/unit/memory.max", "4000\n");
    assert_int_equal(hx_cgroup_memory_limit(membership.text, dir), 4000);
    assert_ok(hx_dir_remove(dir));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sizes_read_as_people_write_them), cmocka_unit_test(other_text_is_refused),
        cmocka_unit_test(sizes_print_in_binary_units), cmocka_unit_test(gpu_memory_is_not_the_hosts),
        cmocka_unit_test(the_lowest_control_group_limit_counts)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
