#include "base/arith.h"
#include "base/dtype.h"
#include "base/file.h"
#include "base/options/options.h"
#include "tests/support/check.h"

#include <unistd.h>

static const hx_option accepted[] = {HX_COMMON_OPTIONS,  HX_STORE_OPTIONS, HX_ENGINE_OPTIONS, HX_OPT_PROMPT,
                                     HX_OPT_PROMPT_FILE, HX_OPT_TTL,       HX_OPT_NONE};
static char config_path[] = "/tmp/helixkv-options-XXXXXX";
static hx_options options;

static hx_status parse_list(char *const *arguments)
{
    size_t count = 0;
    while (arguments[count])
        count++;
    hx_options_free(&options);
    options = (hx_options){0};
    return hx_options_parse(accepted, arguments, count, &options);
}
#define PARSE(...) parse_list((char *const[]){__VA_ARGS__, NULL})

static hx_status parse_config(const char *text)
{
    assert_ok(hx_file_replace(config_path, text, strlen(text)));
    return PARSE("--config", config_path);
}

static int clear_variables(void **state __attribute__((unused)))
{
    return clearenv();
}

TEST(every_row_is_filled_and_named_once)
{
    for (hx_option option = HX_OPT_NONE + 1; option < HX_OPTION_COUNT; option++) {
        const hx_option_spec *spec = &hx_option_table[option];
        require(spec->name && spec->help && !spec->placeholder == (spec->type == HX_TYPE_SWITCH), "row %d", option);
        for (hx_option earlier = HX_OPT_NONE + 1; earlier < option; earlier++)
            assert_string_not_equal(spec->name, hx_option_table[earlier].name);
    }
}

TEST(flags_of_every_type)
{
    setenv("HOME", "/home/me", 1);
    assert_ok(PARSE("--dram", "2GiB", "--kvp=4", "name", "--json", "--io", "threads", "--kv-dtype=bfloat16",
                    "--data-dir=~/kv", "--prompt", "-h", "--kvp", "3"));
    assert_int_equal(hx_option_number(&options, HX_OPT_DRAM), 2 * HX_GIB);
    assert_int_equal(hx_option_number(&options, HX_OPT_KVP), 3);
    assert_int_equal(hx_option_number(&options, HX_OPT_JSON), 1);
    assert_int_equal(hx_option_number(&options, HX_OPT_IO), 1);
    assert_int_equal(hx_option_number(&options, HX_OPT_KV_DTYPE), HX_BF16);
    assert_string_equal(hx_option_text(&options, HX_OPT_DATA_DIR), "/home/me/kv");
    assert_string_equal(hx_option_text(&options, HX_OPT_PROMPT), "-h");
    assert_string_equal(options.operand, "name");
    assert_false(options.help);

    assert_ok(PARSE("--prompt=--a=b", "--json=no", "--", "--help"));
    assert_string_equal(hx_option_text(&options, HX_OPT_PROMPT), "--a=b");
    assert_int_equal(hx_option_number(&options, HX_OPT_JSON), 0);
    assert_string_equal(options.operand, "--help");
}

TEST(durations)
{
    static const struct {
        char *text;
        uint64_t ms;
    } good[] = {{"0", 0},         {"90", 90000},     {"90s", 90000},   {"250ms", 250},
                {"15 m", 900000}, {"1.5h", 5400000}, {"7d", 604800000}};
    for (size_t i = 0; i < HX_COUNT(good); i++) {
        assert_ok(PARSE("--ttl", good[i].text));
        assert_int_equal(hx_option_number(&options, HX_OPT_TTL), good[i].ms);
    }
    char *bad[] = {"", "s", "-1", "1e3", "0x10", "1.2.3", "6M", "1h30m", "0.0001s", "inf", "99999999999999999999d"};
    for (size_t i = 0; i < HX_COUNT(bad); i++)
        assert_fails(PARSE("--ttl", bad[i]), HX_INVALID, "a duration");
}

TEST(not_given_differs_from_zero_and_from_the_default)
{
    assert_ok(PARSE("--disk", "0", "--tpa", "1"));
    assert_true(hx_option_given(&options, HX_OPT_DISK) && hx_option_given(&options, HX_OPT_TPA));
    assert_false(hx_option_given(&options, HX_OPT_DRAM) || hx_option_given(&options, HX_OPT_PREFILL_CHUNK));
    assert_null(hx_option_text(&options, HX_OPT_DRAM));
    assert_int_equal(hx_option_number(&options, HX_OPT_MAX_BATCH), 32);
}

TEST(bad_flags_are_named)
{
    assert_fails(PARSE("--dra=1"), HX_INVALID, "unknown option --dra");
    assert_fails(PARSE("-x"), HX_INVALID, "unknown option -x");
    assert_fails(PARSE("--durable"), HX_INVALID, "--durable is not an option of this command");
    assert_fails(PARSE("--dram"), HX_INVALID, "--dram needs a value");
    assert_fails(PARSE("--prompt", "--json"), HX_INVALID, "--prompt needs a value");
    assert_fails(PARSE("--data-dir="), HX_INVALID, "--data-dir: the value is empty");
    assert_fails(PARSE("--io", "thread"), HX_INVALID, "--io: 'thread' is not one of auto|threads");
    assert_fails(PARSE("--json=maybe"), HX_INVALID, "neither true nor false");
    assert_fails(PARSE("a", "b"), HX_INVALID, "unexpected argument 'b'");
    char *const counts[] = {"0", "65", "-1", "1.5", "", " 1", "18446744073709551617"};
    for (size_t i = 0; i < HX_COUNT(counts); i++)
        assert_fails(PARSE("--kvp", counts[i]), HX_INVALID, "not a whole number from 1 to 64");
}

TEST(flag_beats_variable_beats_file)
{
    setenv("HELIXKV_KVP", "3", 1);
    setenv("HELIXKV_TPA", "3", 1);
    setenv("HELIXKV_EP", "", 1);
    setenv("HELIXKV_CONFIG", config_path, 1);
    assert_ok(parse_config("kvp: 2\ntpa: 2\nep: 2\n"));
    assert_ok(PARSE("--kvp=4"));
    assert_int_equal(hx_option_number(&options, HX_OPT_KVP), 4);
    assert_int_equal(hx_option_number(&options, HX_OPT_TPA), 3);
    assert_int_equal(hx_option_number(&options, HX_OPT_EP), 2);

    setenv("HELIXKV_PREFILL_CHUNK", "many", 1);
    assert_fails(PARSE("--json"), HX_INVALID, "HELIXKV_PREFILL_CHUNK: 'many'");
    assert_ok(PARSE("--help"));
}

TEST(options_of_other_commands_are_left_alone)
{
    setenv("HELIXKV_DURABLE", "true", 1);
    assert_ok(parse_config("namespace: demo\n"));
    assert_false(hx_option_given(&options, HX_OPT_DURABLE) || hx_option_given(&options, HX_OPT_NAMESPACE));
}

TEST(config_files_as_people_save_them)
{
    static const char *const files[] = {"\xef\xbb\xbf# mine\r\n\r\ndram: 10 GB\r\ndata_dir: 'a b' # here\r\n",
                                        "---\ndata-dir: a b\n\"dram\": 10gb\n...\n",
                                        "{\"dram\": 10000000000, \"data-dir\": \"a b\"}"};
    for (size_t i = 0; i < HX_COUNT(files); i++) {
        assert_ok(parse_config(files[i]));
        assert_int_equal(hx_option_number(&options, HX_OPT_DRAM), 10000000000);
        assert_string_equal(hx_option_text(&options, HX_OPT_DATA_DIR), "a b");
    }
    assert_ok(parse_config(""));
    assert_ok(parse_config("---\n# nothing yet\n"));
}

TEST(data_dirs_are_a_list_from_the_strongest_source)
{
    assert_ok(parse_config("data-dir:\r\n  - a\r\n  - b:c\r\ndram: 1\r\n"));
    assert_int_equal(hx_option_number(&options, HX_OPT_DATA_DIR), 2);
    assert_string_equal(hx_option_item(&options, HX_OPT_DATA_DIR, 1), "b:c");
    setenv("HELIXKV_DATA_DIR", "x:y:z", 1);
    assert_ok(parse_config("data-dir: [a, b]\n"));
    assert_int_equal(hx_option_number(&options, HX_OPT_DATA_DIR), 3);
    assert_string_equal(hx_option_item(&options, HX_OPT_DATA_DIR, 2), "z");
    assert_ok(PARSE("--data-dir", "p", "--data-dir=q"));
    assert_int_equal(hx_option_number(&options, HX_OPT_DATA_DIR), 2);
    assert_string_equal(hx_option_item(&options, HX_OPT_DATA_DIR, 1), "q");
    unsetenv("HELIXKV_DATA_DIR");
}

TEST(bad_config_is_named_with_its_line)
{
    assert_fails(parse_config("dram: [1, 2]\n"), HX_INVALID, "line 1: 'dram' must have one plain value");
    assert_fails(parse_config("data-dir: []\n"), HX_INVALID, "has no value");
    assert_fails(parse_config("data-dir: [a, [b]]\n"), HX_INVALID, "list in a list");
    assert_fails(parse_config("data-dir: [a]\ndata-dir: [b]\n"), HX_INVALID, "set twice");
    assert_fails(parse_config("dram: 1GiB\r\n\r\ndarm: 2\r\n"), HX_INVALID, "line 3: unknown key 'darm'");
    assert_fails(parse_config("\ndisk: big\n"), HX_INVALID, "line 2: disk: 'big' is not a size");
    assert_fails(parse_config("\ndisk: 10\xc2\xa0"
                              "GB\n"),
                 HX_INVALID, "that line has a no-break space");
    assert_fails(parse_config("data-dir: a\ndata_dir: b\n"), HX_INVALID, "line 2: 'data_dir' is set twice");
    assert_fails(parse_config("dram:\nkvp: 2\n"), HX_INVALID, "line 1: 'dram' has no value");
    assert_fails(parse_config("store:\n  dram: 1\n"), HX_INVALID, "line 1: 'store' must have one plain value");
    assert_fails(parse_config("prompt: \"a\\0b\"\n"), HX_INVALID, "one plain value");
    assert_fails(parse_config("dram:1GiB\n"), HX_INVALID, "a space after the colon");
    assert_fails(parse_config("kvp: 1\nprompt: 'open\n"), HX_INVALID, "not valid YAML");
    assert_fails(parse_config("kvp: 1\nprompt: \xff\n"), HX_INVALID, "line 2: not valid YAML");
    assert_fails(parse_config("config: other.yaml\n"), HX_INVALID, "cannot name another");
}

TEST(of_alternatives_the_strongest_source_wins)
{
    static const hx_option prompts[] = {HX_OPT_PROMPT, HX_OPT_PROMPT_FILE, HX_OPT_PROMPT_IDS, HX_OPT_NONE};
    hx_option chosen = HX_OPT_NONE;
    assert_ok(PARSE("--json"));
    assert_fails(hx_options_one_of(&options, prompts, &chosen), HX_INVALID, "--prompt, --prompt-file or --prompt-ids");
    assert_ok(PARSE("--prompt=a", "--prompt-file=b"));
    assert_fails(hx_options_one_of(&options, prompts, &chosen), HX_INVALID, "not both");
    setenv("HELIXKV_PROMPT", "a", 1);
    assert_ok(PARSE("--prompt-file=b"));
    assert_ok(hx_options_one_of(&options, prompts, &chosen));
    assert_int_equal(chosen, HX_OPT_PROMPT_FILE);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_row_is_filled_and_named_once),
        cmocka_unit_test_setup(flags_of_every_type, clear_variables),
        cmocka_unit_test_setup(durations, clear_variables),
        cmocka_unit_test_setup(not_given_differs_from_zero_and_from_the_default, clear_variables),
        cmocka_unit_test_setup(bad_flags_are_named, clear_variables),
        cmocka_unit_test_setup(flag_beats_variable_beats_file, clear_variables),
        cmocka_unit_test_setup(options_of_other_commands_are_left_alone, clear_variables),
        cmocka_unit_test_setup(config_files_as_people_save_them, clear_variables),
        cmocka_unit_test_setup(data_dirs_are_a_list_from_the_strongest_source, clear_variables),
        cmocka_unit_test_setup(bad_config_is_named_with_its_line, clear_variables),
        cmocka_unit_test_setup(of_alternatives_the_strongest_source_wins, clear_variables)};
    close(mkstemp(config_path));
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    unlink(config_path);
    return failed;
}
