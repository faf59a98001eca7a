/* Named contexts in the store: pins, forks, replacement, expiry, purges and budgets that change. */
#include "kvstore/context.h"
#include "tests/support/test_store.h"
#include "tiers/common/arena.h"

#include <glob.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

static const hx_store_options ROOMY = {.dram_bytes = 2 * HX_MIB, .disk_bytes = 8 * HX_MIB};

static hx_status try_name(context which, hx_context_options options)
{
    hx_put_result result;
    return try_put(which, (hx_put_options){.context = &options}, &result);
}

static void name_it(context which, const char *name)
{
    assert_ok(try_name(which, (hx_context_options){name, HX_DISK}));
}

static size_t delete_named(const char *name, bool purge)
{
    size_t deleted;
    assert_ok(hx_context_delete(store, HX_DEFAULT_TENANT, name, purge, SOON, &deleted));
    return deleted;
}

static void churn(void)
{
    static uint32_t id = 1000;
    for (int i = 0; i < 40; i++)
        put((context){id++, 40});
    put((context){id++, 900});
    assert_ok(hx_store_flush(store, SOON));
}

static hx_match match_of(const char *name)
{
    hx_context_info info;
    hx_chain *chain;
    assert_ok(hx_context_open(store, HX_DEFAULT_TENANT, name, &info, &chain));
    hx_match match = hx_chain_lookup(chain);
    hx_chain_free(chain);
    return match;
}

TEST(a_named_context_outlasts_pressure_and_a_restart_and_a_fork_costs_only_its_own_blocks)
{
    context a = {1, 100, .family = 9, .shared = 70}, b = {2, 90, .family = 9, .shared = 70};
    reopen(ROOMY);
    name_it(a, "a"), name_it(b, "../b");
    assert_int_equal(metric("disk_pinned_bytes"), 120 * BLOCK_BYTES);
    assert_int_equal(metric("disk_admitted_bytes"), 120 * BLOCK_BYTES);
    churn();
    reopen(ROOMY);
    churn();
    assert_int_equal(get(a) + get(b), 190);
    assert_fails(hx_store_delete_namespace(store, HX_DEFAULT_TENANT, SPACE, SOON), HX_INVALID, "named contexts");
    hx_chain *chain = chain_of(a);
    assert_fails(hx_chain_delete(chain, 99, false, SOON, &(size_t){0}), HX_INVALID, "named context");
    hx_chain_free(chain);
    assert_int_equal(delete_named("a", false), 30);
    reopen(ROOMY);
    assert_int_equal(get(a), 70);
    assert_int_equal(match_of("../b").blocks, 90);
    assert_int_equal(metric("contexts"), 1);
}

TEST(a_context_that_cannot_fit_is_refused_whole_and_the_old_one_stays)
{
    reopen(ROOMY);
    name_it((context){1, 10}, "doc");
    assert_fails(try_name((context){2, 500}, (hx_context_options){"doc", HX_DISK}), HX_NO_SPACE, "raise --disk");
    assert_fails(try_name((context){2, 100}, (hx_context_options){"doc", HX_DRAM}), HX_NO_SPACE, "raise --dram");
    assert_fails(try_name((context){2, 1}, (hx_context_options){"doc", HX_DEVICE}), HX_INVALID, "--device-mem");
    assert_int_equal(metric("blocks"), 10);
    assert_int_equal(match_of("doc").blocks, 10);
    name_it((context){2, 400}, "doc");
    assert_int_equal(metric("disk_pinned_bytes"), 400 * BLOCK_BYTES);
    churn();
    assert_int_equal(get((context){2, 400}), 400);
}

TEST(a_pin_keeps_a_context_in_dram_and_brings_it_back_after_a_restart)
{
    reopen(ROOMY);
    name_it((context){1, 60}, "hot");
    churn();
    assert_ok(hx_context_update(store, HX_DEFAULT_TENANT, "hot", &(hx_tier){HX_DRAM}, NULL, SOON));
    churn();
    assert_int_equal(match_of("hot").blocks_at[HX_DRAM], 60);
    reopen(ROOMY);
    for (int64_t deadline_ns = SOON; match_of("hot").blocks_at[HX_DRAM] < 60; usleep(1000))
        assert_true(hx_now_ns() < deadline_ns);
    reopen((hx_store_options){.dram_bytes = HX_MIB, .disk_bytes = ROOMY.disk_bytes});
    assert_int_equal(metric("dram_pinned_bytes"), 0);
    assert_int_equal(get((context){1, 60}), 60);
}

TEST(contexts_are_listed_in_pages_for_their_own_tenant_until_they_expire)
{
    hx_context_info page[2];
    reopen(ROOMY);
    name_it((context){3, 1}, "c"), name_it((context){1, 0}, "a"), name_it((context){2, 7}, "b");
    assert_int_equal(hx_context_list(store, "other", "", 2, page), 0);
    assert_int_equal(hx_context_list(store, HX_DEFAULT_TENANT, "", 2, page), 2);
    assert_string_equal(page[1].name, "b");
    assert_int_equal(page[1].tokens, 7 * 16 + 5);
    assert_int_equal(hx_context_list(store, HX_DEFAULT_TENANT, "b", 2, page), 1);
    assert_ok(hx_context_update(store, HX_DEFAULT_TENANT, "b", NULL, &(int64_t){30}, SOON));
    for (int64_t deadline_ns = SOON; metric("contexts") > 2; usleep(1000))
        assert_true(hx_now_ns() < deadline_ns);
    reopen(ROOMY);
    assert_int_equal(metric("contexts"), 2);
    assert_int_equal(cached((context){2, 7}), 0);
}

static bool files_hold(const void *needle, size_t size)
{
    glob_t files;
    bool found = false;
    glob(data_file("{*.*,*/*}").text, GLOB_BRACE, NULL, &files);
    for (size_t i = 0; i < files.gl_pathc; i++) {
        char *bytes;
        size_t length;
        if (hx_file_read(files.gl_pathv[i], HX_GIB, &bytes, &length) != HX_OK)
            continue; /* a directory */
        found = found || memmem(bytes, length, needle, size);
        free(bytes);
    }
    globfree(&files);
    return found;
}

static size_t traces_of(context which)
{
    uint32_t tokens[4] = {which.id, which.id, which.id, which.id};
    size_t traces = files_hold(tokens, sizeof tokens);
    for (size_t depth = which.shared; depth < which.blocks; depth += 3) {
        char bytes[BLOCK_BYTES];
        fill_block(which, depth, bytes);
        traces += files_hold(bytes, 32) || files_hold(bytes + BLOCK_BYTES - 32, 32);
    }
    return traces;
}

TEST(a_purge_erases_every_copy_and_spares_what_is_shared)
{
    context secret = {0x5EC2E7, 50, .family = 9, .shared = 5}, fork = {2, 9, .family = 9, .shared = 5};
    reopen(ROOMY);
    /* Earlier copies: in dead slots behind the shared prefix, and in free space. */
    put_durably(secret);
    name_it(fork, "fork");
    put_durably((context){3, 1});
    delete_from(secret, 5);
    put_durably((context){4, 3});
    name_it(secret, "secret");
    assert_int_equal(traces_of(secret), 16);
    assert_int_equal(delete_named("secret", true), 45);
    assert_int_equal(traces_of(secret), 0);
    reopen(ROOMY);
    assert_int_equal(get(fork) + get((context){4, 3}) + get((context){3, 1}), 13);
    assert_int_equal(metric("corrupt_blocks"), 0);
}

typedef struct snapshot {
    hx_path path;
    char *bytes;
    size_t size;
} snapshot;

static snapshot take_snapshot(const char *name)
{
    snapshot taken = {data_file(name)};
    hx_status status = hx_file_read(taken.path.text, HX_GIB, &taken.bytes, &taken.size);
    require(status == HX_OK && taken.bytes, "%s", hx_last_error());
    return taken;
}

/* As a power cut that lost the file's later writes. */
static void revert_to(snapshot taken)
{
    close_store();
    assert_ok(hx_file_replace(taken.path.text, taken.bytes, taken.size));
    free(taken.bytes);
}

/* A thread's body: NULL on failure. */
static void *try_purge(void *which)
{
    hx_chain *chain = chain_of(*(context *)which);
    hx_status status = hx_chain_delete(chain, 0, true, SOON, &(size_t){0});
    hx_chain_free(chain);
    return status == HX_OK ? which : NULL;
}

TEST(a_purge_erases_what_lies_under_a_run_whose_write_a_power_cut_lost)
{
    context secret = {0x5EC2E7, 20}, sound = {2, 9};
    reopen(ROOMY);
    put_durably(sound), put_durably(secret);
    snapshot blocks = take_snapshot("blocks.dat");
    delete_from(secret, 0);
    put_durably((context){3, 40});
    revert_to(take_snapshot("catalog.log"));
    revert_to(blocks);
    reopen(ROOMY);
    reopen(ROOMY); /* a clean stop does not make it forget */
    assert_int_equal(traces_of(secret), 8);
    assert_non_null(try_purge(&secret));
    assert_int_equal(traces_of(secret), 0);
    assert_int_equal(get(sound), 9);
    reopen(ROOMY);
    assert_non_null(try_purge(&secret));
    assert_int_equal(metric("disk_read_bytes"), 0);
}

TEST(a_purge_erases_what_lies_in_a_run_whose_eviction_a_power_cut_lost)
{
    context secret = {0x5EC2E7, 1}, evicted = {2, 30};
    reopen(ROOMY);
    put_durably(evicted);
    snapshot catalog = take_snapshot("catalog.log"), blocks = take_snapshot("blocks.dat");
    /* Of the later write, one sector has landed, in the old run's last block. */
    char bytes[BLOCK_BYTES];
    fill_block(secret, 0, bytes);
    memcpy(blocks.bytes + metric("disk_used_bytes") - HX_DISK_ALIGNMENT, bytes, 512);
    revert_to(catalog);
    revert_to(blocks);
    reopen(ROOMY);
    assert_int_equal(traces_of(secret), 1);
    assert_non_null(try_purge(&secret));
    assert_int_equal(traces_of(secret), 0);
    assert_int_equal(metric("corrupt_blocks"), 1);
    assert_int_equal(get(evicted), 29);
}

TEST(purges_at_the_same_time_do_not_wait_for_each_other)
{
    context secrets[3];
    pthread_t threads[HX_COUNT(secrets)];
    void *purged[HX_COUNT(secrets)];
    reopen(ROOMY);
    for (uint32_t i = 0; i < HX_COUNT(secrets); i++)
        put_durably(secrets[i] = (context){0x5EC2E7 + i, 5});
    for (size_t i = 0; i < HX_COUNT(secrets); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, try_purge, &secrets[i]), 0);
    for (size_t i = 0; i < HX_COUNT(secrets); i++)
        pthread_join(threads[i], &purged[i]);
    for (size_t i = 0; i < HX_COUNT(secrets); i++) {
        assert_non_null(purged[i]);
        assert_int_equal(traces_of(secrets[i]), 0);
    }
}

TEST(a_lower_disk_budget_keeps_every_named_context_or_names_the_least_that_would)
{
    hx_store_options options = {.dram_bytes = 4 * HX_MIB, .disk_bytes = 32 * HX_MIB, .data_dirs = {data_dir.text}};
    reopen(options);
    for (uint32_t id = 1; id <= 10; id++) {
        put((context){100 + id, 170});
        name_it((context){id, 40}, (char[]){(char)('a' + id), 0});
    }
    close_store();
    options.disk_bytes = 5 * HX_MIB;
    assert_fails(hx_store_open(&options, &store), HX_NO_SPACE, "at least 8MiB");
    options.disk_bytes = 8 * HX_MIB;
    for (int start = 0; start < 2; start++) {
        reopen(options);
        for (uint32_t id = 1; id <= 10; id++)
            assert_int_equal(get((context){id, 40}), 40);
        churn();
    }
    struct stat file;
    assert_int_equal(stat(data_file("blocks.dat").text, &file), 0);
    assert_true((uint64_t)file.st_size < options.disk_bytes);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        STORE_TEST(a_named_context_outlasts_pressure_and_a_restart_and_a_fork_costs_only_its_own_blocks),
        STORE_TEST(a_context_that_cannot_fit_is_refused_whole_and_the_old_one_stays),
        STORE_TEST(a_pin_keeps_a_context_in_dram_and_brings_it_back_after_a_restart),
        STORE_TEST(contexts_are_listed_in_pages_for_their_own_tenant_until_they_expire),
        STORE_TEST(a_purge_erases_every_copy_and_spares_what_is_shared),
        STORE_TEST(a_purge_erases_what_lies_under_a_run_whose_write_a_power_cut_lost),
        STORE_TEST(a_purge_erases_what_lies_in_a_run_whose_eviction_a_power_cut_lost),
        STORE_TEST(purges_at_the_same_time_do_not_wait_for_each_other),
        STORE_TEST(a_lower_disk_budget_keeps_every_named_context_or_names_the_least_that_would),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
