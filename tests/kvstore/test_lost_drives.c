/* Starts that lack a drive, a file or the right time lose no named context, and a drop is safe at every step. */
#include "base/clock.h"
#include "kvstore/context.h"
#include "kvstore/drive_drop.h"
#include "tests/support/faulty_io.h"
#include "tests/support/io_record.h"
#include "tests/support/test_store.h"

#include <stdio.h>
#include <unistd.h>

enum { CONTEXTS = 6, BLOCKS = 3, HOUR_MS = 3600 * 1000 };

static _Atomic int64_t clock_error_ms;

int64_t true_unix_ms(void) __asm__("__real_hx_unix_ms");
int64_t wrong_unix_ms(void) __asm__("__wrap_hx_unix_ms");

int64_t wrong_unix_ms(void)
{
    return true_unix_ms() + clock_error_ms;
}

/* A directory for each letter. */
static hx_store_options on(const char *letters)
{
    static hx_path paths['z' - 'a'];
    hx_store_options options = {.dram_bytes = HX_MIB, .disk_bytes = strlen(letters) * 4 * HX_MIB, .no_io_uring = true};
    for (size_t i = 0; letters[i]; i++) {
        paths[letters[i] - 'a'] = data_file((char[]){letters[i], '\0'});
        options.data_dirs[i] = paths[letters[i] - 'a'].text;
    }
    return options;
}

static void put_named(uint32_t id, int64_t ttl_ms)
{
    hx_context_options named = {(char[]){(char)('0' + id), '\0'}, HX_DISK, ttl_ms};
    assert_ok(try_put((context){id, BLOCKS}, (hx_put_options){.context = &named}, &(hx_put_result){0}));
}

/* Each is one run, and they take the drives in turn. */
static void fill(const char *letters)
{
    reopen(on(letters));
    for (uint32_t id = 0; id < CONTEXTS; id++)
        put_named(id, 0);
    close_store();
}

static size_t whole_contexts(void)
{
    size_t count = 0;
    for (uint32_t id = 0; id < CONTEXTS; id++)
        count += get((context){id, BLOCKS}) == BLOCKS;
    return count;
}

TEST(a_drop_can_be_repeated_after_a_crash_at_any_step)
{
    fill("abc");
    io_record_start(data_dir.text);
    assert_ok(hx_store_drop_lost(on("ac").data_dirs));
    io_record_stop();
    for (size_t trial = 0; trial <= 2 * io_record_length(); trial++) {
        io_record_cut_power(trial / 2, trial % 2 ? trial : IO_KEEP_ALL);
        assert_ok(hx_store_drop_lost(on("ac").data_dirs));
        reopen(on(trial % 3 ? "ca" : "abc"));
        require(whole_contexts() == 4 && metric("contexts") == 4 && !metric("corrupt_blocks"), "step %zu", trial / 2);
        close_store();
    }
    io_record_free();
}

TEST(a_crash_while_a_drive_joins_or_a_generation_starts_refuses_no_start)
{
    fill("ab");
    io_record_start(data_dir.text);
    reopen(on("abc"));
    close_store();
    io_record_stop();
    for (size_t step = 0; step <= io_record_length(); step++) {
        io_record_cut_power(step, step % 2 ? step : IO_KEEP_ALL);
        reopen(on("cab"));
        require(whole_contexts() == CONTEXTS, "step %zu", step);
        close_store();
    }
    io_record_free();
}

TEST(a_start_on_a_drive_that_fails_loses_nothing)
{
    _Atomic io_fault *const faults[] = {&block_reads, &block_writes, &block_syncs, &catalog_writes, &directory_syncs};
    fill("ab");
    for (size_t trial = 0; trial < 2 * HX_COUNT(faults); trial++) {
        hx_store_options options = on("ab");
        if (trial % 2)
            assert_ok(hx_dir_remove(data_file("a/index.rocksdb").text));
        spared_dir = "/data/a";
        *faults[trial / 2] = IO_FAILS;
        if (hx_store_open(&options, &store) == HX_OK) {
            (void)whole_contexts();
            for (uint32_t id = 100; id < 110; id++) /* more than a drive holds */
                put((context){id, 40});
            hx_store_close(store);
            store = NULL;
        }
        *faults[trial / 2] = IO_WORKS;
        spared_dir = NULL;
        reopen(options);
        require(whole_contexts() == CONTEXTS, "trial %zu", trial);
        close_store();
    }
}

TEST(a_clock_that_is_ahead_hides_contexts_and_deletes_none)
{
    hx_context_info info;
    reopen(on("a"));
    put_named(0, HOUR_MS);
    for (int start = 0; start < 3; start++) { /* it jumps while the store runs, and is still wrong at two starts */
        clock_error_ms = 1000LL * HOUR_MS;
        put_named(1, 1);
        for (int64_t deadline_ns = SOON; cached((context){1, BLOCKS}); usleep(1000)) /* expiry has had its turn */
            require(hx_now_ns() < deadline_ns, "a context outlived its TTL");
        assert_int_equal(hx_context_list(store, HX_DEFAULT_TENANT, "", 1, &info), 0);
        reopen(on("a"));
    }
    clock_error_ms = 0;
    assert_int_equal(hx_context_list(store, HX_DEFAULT_TENANT, "", 1, &info), 1);
    assert_int_equal(get((context){0, BLOCKS}), BLOCKS);
    clock_error_ms = 1000LL * HOUR_MS;
    assert_ok(hx_store_delete_namespace(store, HX_DEFAULT_TENANT, SPACE, SOON));
    clock_error_ms = 0;
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        STORE_TEST(a_drop_can_be_repeated_after_a_crash_at_any_step),
        STORE_TEST(a_crash_while_a_drive_joins_or_a_generation_starts_refuses_no_start),
        STORE_TEST(a_start_on_a_drive_that_fails_loses_nothing),
        STORE_TEST(a_clock_that_is_ahead_hides_contexts_and_deletes_none),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
