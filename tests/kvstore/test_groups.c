/* What the simulator and the gRPC tests do not reach of layer groups. */
#include "kvstore/group_put.h"
#include "tests/support/io_record.h"
#include "tests/support/test_store.h"

static const hx_store_options OPTIONS = {.dram_bytes = HX_MIB, .disk_bytes = 2 * HX_MIB, .no_io_uring = true};

static hx_namespace_spec spec_of(const hx_group_list *groups)
{
    hx_namespace_spec spec = {0};
    assert_ok(hx_spec_set_groups(&spec, groups));
    return spec;
}

static bool has_format_2(void)
{
    char *text;
    size_t size;
    assert_ok(hx_file_read(data_file("FORMAT").text, HX_KIB, &text, &size));
    bool raised = !strcmp(text, "helixkv-data 2\n");
    require(raised || !strcmp(text, "helixkv-data 1\n"), "FORMAT says '%s'", text);
    free(text);
    return raised;
}

TEST(a_crash_at_any_step_of_the_first_groups_keeps_the_directory_whole)
{
    hx_group_list groups = {HX_MAX_GROUPS};
    for (uint32_t i = 0; i < groups.count; i++)
        groups.items[i] = (hx_group){HX_GROUP_STATE, 1, 1, 1 + i, 16, HX_FP32, .compress_ratio = 1};
    hx_namespace_spec spec = spec_of(&groups);
    assert_ok(hx_dir_create(data_dir.text, 0700));
    io_record_start(data_dir.text);
    reopen(OPTIONS);
    put_durably((context){1, 9});
    size_t first = io_record_length();
    assert_ok(hx_store_create_namespace(store, "groups", &spec, SOON));
    size_t acknowledged = io_record_length();
    close_store();
    io_record_stop();
    enum { TRIES = 8 }; /* a kill, and then power cuts */
    for (size_t trial = first * TRIES; trial < (acknowledged + 1) * TRIES; trial++) {
        close_store();
        io_record_cut_power(trial / TRIES, trial % TRIES ? trial : IO_KEEP_ALL);
        reopen(OPTIONS);
        assert_int_equal(get((context){1, 9}), 9);
        hx_namespace_info info;
        if (hx_store_get_namespace(store, HX_DEFAULT_TENANT, "groups", &info) == HX_OK)
            assert_true(has_format_2() && !memcmp(&info.spec.groups, &groups, sizeof groups));
        else
            assert_true(trial / TRIES < acknowledged && (trial / TRIES > first || !has_format_2()));
    }
    io_record_free();
}

static hx_chain *hybrid_chain(uint32_t first_token)
{
    hx_chain *chain;
    assert_ok(hx_chain_create(store, HX_DEFAULT_TENANT, "hybrid", (uint32_t[64]){first_token}, 64, NULL, 0, &chain));
    return chain;
}

/* Returns the match after it. */
static size_t put_one_group(uint32_t first_token, uint32_t group, bool durable)
{
    static const char ZEROS[4096];
    hx_chain *chain = hybrid_chain(first_token);
    hx_selection selection = hx_select_all(hx_chain_spec(chain), 0);
    selection.groups[!group].on = false;
    hx_group_put *writing;
    hx_group_put_result result;
    hx_put_options options = {.durable = durable, .deadline_ns = SOON};
    assert_ok(hx_group_put_start(chain, &selection, &options, &writing));
    assert_ok(hx_group_put_append(writing, ZEROS, sizeof ZEROS));
    assert_ok(hx_group_put_finish(writing, &result));
    hx_chain_free(chain);
    return result.stored_tokens;
}

TEST(a_durable_put_of_a_resume_point_keeps_the_cached_groups_that_it_leaves_out)
{
    hx_namespace_spec spec =
        spec_of(&(hx_group_list){2,
                                 {{HX_GROUP_FULL, 1, 1, 16, 16, HX_FP32, .compress_ratio = 1},
                                  {HX_GROUP_STATE, 1, 1, 1024, 16, HX_FP32, .compress_ratio = 1}}});
    hx_store_options options = OPTIONS;
    options.daily_write_bytes = 1; /* so that no cache write reaches the disk */
    reopen(options);
    assert_ok(hx_store_create_namespace(store, "hybrid", &spec, SOON));
    assert_int_equal(put_one_group(1, 0, false), 0);
    assert_int_equal(put_one_group(1, 1, true), 64);
    assert_int_equal(put_one_group(2, 1, true), 0); /* as a rank does that is ahead of the others */
    assert_int_equal(put_one_group(2, 0, true), 64);
    reopen(options);
    for (uint32_t first_token = 1; first_token <= 2; first_token++) {
        hx_chain *chain = hybrid_chain(first_token);
        assert_int_equal(hx_chain_lookup(chain).blocks, 4);
        hx_chain_free(chain);
    }
}

enum { GROUPS = 4, TOKENS = 480 };

typedef struct presence {
    bool has[GROUPS][TOKENS];
    uint8_t asked[GROUPS][TOKENS];
} presence;

static bool ask(void *known, uint32_t group, size_t depth)
{
    presence *blocks = known;
    assert_int_equal(blocks->asked[group][depth]++, 0);
    return blocks->has[group][depth];
}

/* Token by token. */
static bool can_resume(const hx_group_list *groups, const hx_selection *selection, const presence *blocks,
                       size_t position)
{
    for (uint32_t i = 0; i < groups->count; i++) {
        const hx_group *group = &groups->items[i];
        for (size_t token = selection->first_token; selection->groups[i].on && token < position; token++) {
            bool needed = group->kind == HX_GROUP_FULL || token + 1 == position;
            if (group->kind == HX_GROUP_WINDOW)
                needed = group->chunked ? token / group->window_tokens == position / group->window_tokens
                                        : position - token <= group->window_tokens;
            if (needed && !blocks->has[i][token / group->block_tokens])
                return false;
        }
    }
    return true;
}

TEST(the_search_finds_the_last_resume_point_and_asks_about_no_block_twice)
{
    for (uint64_t trial = 1, seed = 1; trial <= 3000; trial++) {
        hx_group_list groups = {2 + test_random(&seed) % (GROUPS - 1)};
        presence blocks = {0};
        for (uint32_t i = 0; i < groups.count; i++) {
            hx_group *group = &groups.items[i];
            *group = (hx_group){1 + test_random(&seed) % 3, 1, 1, 1, 1 + test_random(&seed) % 6, HX_FP16,
                                .compress_ratio = 1};
            group->window_tokens = group->kind == HX_GROUP_WINDOW ? 1 + test_random(&seed) % 70 : 0;
            group->chunked = group->window_tokens && test_random(&seed) % 2;
            for (size_t depth = 0, odds = group->kind == HX_GROUP_FULL ? 400 : 2 + trial % 20; depth < TOKENS; depth++)
                blocks.has[i][depth] = test_random(&seed) % odds;
        }
        hx_namespace_spec spec = spec_of(&groups);
        size_t step = hx_spec_step_tokens(&spec), limit = test_random(&seed) % TOKENS;
        size_t expected = limit / step * step;
        hx_selection selection = hx_select_all(&spec, trial % 3 ? 0 : expected / step / 2 * step);
        selection.groups[0].on = trial % 5;
        while (!can_resume(&groups, &selection, &blocks, expected))
            expected -= step;
        assert_int_equal(hx_find_resume_point(&spec, &selection, limit, ask, &blocks).tokens, expected);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        STORE_TEST(a_crash_at_any_step_of_the_first_groups_keeps_the_directory_whole),
        STORE_TEST(a_durable_put_of_a_resume_point_keeps_the_cached_groups_that_it_leaves_out),
        cmocka_unit_test(the_search_finds_the_last_resume_point_and_asks_about_no_block_twice)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
