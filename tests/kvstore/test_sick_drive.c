/* Drives that fail, fill up or stall: they are set aside, cost no durable data, and are taken back. */
#include "kvstore/check.h"
#include "kvstore/context.h"
#include "tests/support/faulty_io.h"
#include "tests/support/test_store.h"

#include <stdio.h>
#include <unistd.h>

static const hx_store_options ONE_DRIVE = {.dram_bytes = HX_MIB, .disk_bytes = 4 * HX_MIB, .no_io_uring = true};
enum { STALL_MS = 400 };

static hx_health disk_health(void)
{
    return hx_store_health(store, HX_DISK);
}

static void await_degraded(bool degraded)
{
    for (int64_t deadline_ns = SOON; disk_health().degraded != degraded; usleep(1000))
        require(hx_now_ns() < deadline_ns, "the disk's health never changed: %s", disk_health().cause);
}

static void heal(void)
{
    block_reads = block_writes = block_syncs = catalog_writes = IO_WORKS;
    spared_dir = NULL;
}

static int teardown(void **state)
{
    heal();
    return store_test_teardown(state);
}

static hx_status try_durably(context which)
{
    return try_put(which, (hx_put_options){.durable = true}, &(hx_put_result){0});
}

static void put_named(context which)
{
    hx_context_options named = {.name = "kept", .pin = HX_DISK};
    assert_ok(try_put(which, (hx_put_options){.context = &named}, &(hx_put_result){0}));
}

/* The second is the one that suffers. */
static void open_two_drives(int64_t stall_ms)
{
    static hx_path second;
    assert_ok(hx_path_format(&second, "%s/../second", data_dir.text));
    hx_store_options options = ONE_DRIVE;
    options.data_dirs[0] = data_dir.text;
    options.data_dirs[1] = second.text;
    options.disk_bytes *= 2;
    options.stall_ms = stall_ms;
    reopen(options);
    spared_dir = "/data/";
}

TEST(a_passing_read_error_destroys_nothing)
{
    context named = {1, 40}, unnamed = {2, 40};
    reopen(ONE_DRIVE);
    put_named(named);
    put_durably(unnamed);
    reopen(ONE_DRIVE);
    block_reads = IO_FAILS;
    for (int i = 0; i < 3; i++)
        assert_int_equal(get(named) + get(unnamed), 0);
    heal();
    assert_int_equal(get(named), 40);
    reopen(ONE_DRIVE);
    assert_int_equal(get(named) + get(unnamed), 80);
    assert_int_equal(metric("corrupt_blocks"), 0);
}

TEST(dram_takes_over_the_keys_of_a_dead_drive)
{
    reopen(ONE_DRIVE);
    for (uint32_t id = 0; id < 3; id++)
        put_durably((context){id, 10});
    reopen(ONE_DRIVE);
    block_reads = block_writes = IO_FAILS;
    for (uint32_t id = 0; id < 3; id++)
        assert_int_equal(get((context){id, 10}), 0);
    assert_true(disk_health().degraded && !disk_health().writable);
    assert_int_equal(cached((context){0, 10}), 0);
    assert_int_equal(put((context){0, 15}), 15);
    assert_int_equal(get((context){0, 15}), 15);
    heal();
    reopen(ONE_DRIVE);
    assert_int_equal(get((context){0, 15}), 10);
}

TEST(a_put_replaces_blocks_that_stay_unreadable)
{
    context which = {1, 10};
    reopen(ONE_DRIVE);
    put_named(which);
    reopen(ONE_DRIVE);
    block_reads = IO_FAILS;
    put_named(which);
    assert_int_equal(metric("disk_admitted_bytes"), 10 * BLOCK_BYTES);
    assert_int_equal(metric("disk_live_bytes"), 10 * BLOCK_BYTES);
    heal();
    reopen(ONE_DRIVE);
    assert_int_equal(get(which), 10);
}

TEST(a_start_does_not_drop_named_blocks_from_a_drive_that_cannot_be_read)
{
    reopen(ONE_DRIVE);
    put_named((context){1, 10});
    close_store();
    assert_ok(hx_dir_remove(data_file("index.rocksdb").text));
    hx_store_options options = ONE_DRIVE;
    options.data_dirs[0] = data_dir.text;
    block_reads = IO_FAILS;
    assert_fails(hx_store_open(&options, &store), HX_IO, "named contexts");
    heal();
    reopen(ONE_DRIVE);
    assert_int_equal(get((context){1, 10}), 10);
}

static void keep_last(void *text, const char *damage)
{
    snprintf(text, HX_ERROR_BYTES, "%s", damage);
}

TEST(a_check_names_the_context_that_a_drive_cannot_give_back)
{
    char last[HX_ERROR_BYTES] = "";
    const char *dirs[] = {data_dir.text, NULL};
    hx_check_totals totals;
    reopen(ONE_DRIVE);
    put_named((context){1, 10});
    close_store();
    assert_ok(hx_store_check(dirs, false, &(hx_inspector){keep_last, last}, &totals));
    assert_true(!*last && totals.contexts == 1 && totals.blocks == 10);
    block_reads = IO_FAILS;
    assert_ok(hx_store_check(dirs, false, &(hx_inspector){keep_last, last}, &totals));
    assert_string_equal(last, "the context 'kept' has only the first 0 of its 10 blocks; put it again");
}

TEST(a_full_drive_serves_what_it_has_from_the_start_and_is_taken_back)
{
    _Atomic io_fault *const faults[] = {&block_writes, &catalog_writes, &block_syncs};
    reopen(ONE_DRIVE);
    put_durably((context){100, 10});
    hx_store_options options = ONE_DRIVE;
    options.data_dirs[0] = data_dir.text;
    for (uint32_t id = 0; id < HX_COUNT(faults); id++) {
        close_store();
        *faults[id] = IO_FAILS;
        assert_ok(hx_store_open(&options, &store));
        const char *cause = id < 2 ? "No space left" : "cannot sync";
        assert_non_null(strstr(disk_health().cause, cause));
        assert_int_equal(get((context){100, 10}), 10);
        assert_fails(try_durably((context){id, 10}), id < 2 ? HX_NO_SPACE : HX_IO, cause);
        assert_int_equal(put((context){id, 10}), 10);
        assert_int_equal(metric("dirty_bytes"), 0);
        heal();
        if (id == 0) /* with nobody asking */
            await_degraded(false);
        assert_int_equal(put_durably((context){id, 10}), 10);
        assert_int_equal(metric("disk_drives_set_aside"), 0);
    }
}

static void outlive(_Atomic io_fault *fault, io_fault how, int64_t stall_ms)
{
    open_two_drives(stall_ms);
    *fault = how;
    for (uint32_t id = 0; id < 6; id++)
        assert_int_equal(put_durably((context){id, 30}), 30);
    assert_true(disk_health().degraded && disk_health().writable);
    assert_non_null(strstr(disk_health().cause, "second/blocks.dat"));
    heal();
    await_degraded(false);
    open_two_drives(0);
    block_reads = IO_FAILS;
    for (uint32_t id = 0; id < 6; id++)
        assert_int_equal(get((context){id, 30}), 30);
}

TEST(other_drives_take_the_writes_of_one_that_is_full)
{
    outlive(&block_writes, IO_FAILS, 0);
}

TEST(other_drives_take_the_writes_of_one_that_cannot_sync)
{
    outlive(&block_syncs, IO_FAILS, 0);
}

TEST(other_drives_take_the_writes_of_one_that_stalls)
{
    outlive(&block_writes, IO_STALLS, 2 * (int64_t)STALL_MS);
}

TEST(a_stall_holds_up_no_cache_put)
{
    _Atomic io_fault *const faults[] = {&block_writes, &catalog_writes};
    hx_store_options options = ONE_DRIVE;
    options.stall_ms = STALL_MS;
    for (uint32_t id = 0; id < HX_COUNT(faults); id++) {
        reopen(options);
        *faults[id] = IO_STALLS;
        for (uint32_t i = 1; i < 10; i++) /* several times DRAM */
            assert_int_equal(put((context){10 * id + i, 40}), 40);
        assert_fails(try_durably((context){100 + id, 5}), HX_IO, "has not answered");
        heal();
        await_degraded(false);
        assert_int_equal(put_durably((context){100 + id, 5}), 5);
    }
}

TEST(blocks_behind_stalled_reads_are_misses_until_put_again)
{
    context which = {1, 10};
    hx_store_options options = ONE_DRIVE;
    options.stall_ms = STALL_MS;
    reopen(ONE_DRIVE);
    put_durably(which);
    reopen(options);
    block_reads = IO_STALLS;
    hx_chain *chain = chain_of(which);
    assert_ok(hx_chain_prefetch(chain, (hx_range){0, 10}, &(hx_match){0}));
    hx_chain_free(chain);
    await_degraded(true);
    assert_int_equal(get(which), 0);
    assert_int_equal(put(which), 10);
    assert_int_equal(get(which), 10);
    heal();
    reopen(ONE_DRIVE);
    assert_int_equal(get(which), 10);
}

#define SICK_TEST(name) cmocka_unit_test_setup_teardown(name, store_test_setup, teardown)

int main(void)
{
    const struct CMUnitTest tests[] = {
        SICK_TEST(a_passing_read_error_destroys_nothing),
        SICK_TEST(dram_takes_over_the_keys_of_a_dead_drive),
        SICK_TEST(a_put_replaces_blocks_that_stay_unreadable),
        SICK_TEST(a_start_does_not_drop_named_blocks_from_a_drive_that_cannot_be_read),
        SICK_TEST(a_check_names_the_context_that_a_drive_cannot_give_back),
        SICK_TEST(a_full_drive_serves_what_it_has_from_the_start_and_is_taken_back),
        SICK_TEST(other_drives_take_the_writes_of_one_that_is_full),
        SICK_TEST(other_drives_take_the_writes_of_one_that_cannot_sync),
        SICK_TEST(other_drives_take_the_writes_of_one_that_stalls),
        SICK_TEST(a_stall_holds_up_no_cache_put),
        SICK_TEST(blocks_behind_stalled_reads_are_misses_until_put_again),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
