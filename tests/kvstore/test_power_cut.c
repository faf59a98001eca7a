/* Replays a store's recorded I/O up to every few steps, as a power cut or a kill would leave it. */
#include "kvstore/context.h"
#include "kvstore/private.h"
#include "kvstore/segment/sync.h"
#include "kvstore/transfer/writer.h"
#include "tests/support/faulty_io.h"
#include "tests/support/io_record.h"
#include "tests/support/test_store.h"
#include <unistd.h>

static const hx_store_options POOLED = {.dram_bytes = HX_MIB, .disk_bytes = 2 * HX_MIB, .no_io_uring = true};
enum { ROUNDS = 120 };
#ifdef HX_SANITIZED
enum { SPARSENESS = 4 }; /* the plain build cuts at the steps between */
#else
enum { SPARSENESS = 1 };
#endif

static size_t acknowledged_at[ROUNDS];

static void record_rounds(void (*play)(uint32_t round))
{
    assert_ok(hx_dir_create(data_dir.text, 0700));
    io_record_start(data_dir.text);
    reopen(POOLED);
    for (uint32_t round = 0; round < ROUNDS; round++) {
        play(round);
        acknowledged_at[round] = io_record_length();
    }
}

/* `check` gets the store as it restarts, and the number of rounds that had been acknowledged. */
static void sweep(size_t stride, bool power_too, void (*check)(size_t steps, uint32_t done))
{
    close_store();
    io_record_stop();
    uint32_t done = 0;
    for (size_t steps = 0; steps <= io_record_length(); steps += SPARSENESS * (1 + steps % stride)) {
        while (done < ROUNDS && acknowledged_at[done] <= steps)
            done++;
        close_store();
        io_record_cut_power(steps, power_too ? steps + 1 : IO_KEEP_ALL);
        reopen(POOLED);
        check(steps, done);
    }
    io_record_free();
}

static context round_context(uint32_t round)
{
    return (context){.id = round + 1, .blocks = 1 + round * 7 % 23};
}

/* Every third round deletes the end of the context before. The disk fills many times over. */
static void churn(uint32_t round)
{
    put((context){1000 + round, 2});
    put_durably(round_context(round));
    if (round % 3 == 2)
        delete_from(round_context(round - 1), 1);
}

static void check_churn(size_t steps, uint32_t done)
{
    for (uint32_t round = 0; round < ROUNDS; round++) {
        size_t blocks = get(round_context(round));
        bool doomed = round % 3 == 1;
        if (doomed && round + 1 < done)
            require(blocks <= 1, "step %zu: deleted blocks of round %u are back", steps, round);
        if (round < done && round + 2 >= done) /* older ones may have been evicted */
            require(blocks >= (doomed ? 1 : round_context(round).blocks), "step %zu: round %u is lost", steps, round);
    }
}

TEST(a_power_cut_at_any_step_keeps_what_was_acknowledged)
{
    record_rounds(churn);
    sweep(67, true, check_churn);
}

static void check_kill(size_t steps, uint32_t done)
{
    check_churn(steps, done);
    require(!metric("corrupt_blocks"), "step %zu: the catalog names bytes that are not there", steps);
}

TEST(after_a_kill_at_any_step_the_catalog_is_true)
{
    record_rounds(churn);
    sweep(97, false, check_kill);
}

static void cache_only(uint32_t round)
{
    put(round_context(round));
    hx_lock_acquire(&store->lock);
    hx_status status = hx_writer_drain(store->transfers, SOON); /* recorded, but not synced */
    hx_lock_release(&store->lock);
    assert_ok(status);
}

static size_t false_records;

static void check_put_again(size_t steps, uint32_t done)
{
    for (uint32_t round = done - HX_MIN(done, 3); round < done; round++) {
        assert_int_equal(put_durably(round_context(round)), round_context(round).blocks);
        hx_store_evict_all(store, HX_DRAM);
        require(get(round_context(round)) == round_context(round).blocks, "step %zu: a put trusted a record", steps);
    }
    false_records += metric("corrupt_blocks");
}

TEST(a_put_replaces_what_a_power_cut_left_only_the_record_of)
{
    record_rounds(cache_only);
    sweep(29, true, check_put_again);
    assert_true(false_records > 0);
}

static void leave_a_stump(uint32_t round)
{
    put_durably((context){round + 1, 8});
    delete_from((context){round + 1, 8}, round % 2);
}

static void check_stumps(size_t steps, uint32_t done)
{
    for (uint32_t round = 0; round < done; round++)
        require(get((context){round + 1, 8}) == round % 2, "step %zu: round %u has changed", steps, round);
}

TEST(a_power_cut_during_compaction_loses_and_revives_nothing)
{
    record_rounds(leave_a_stump);
    assert_true(metric("disk_compacted_bytes") > 0);
    assert_int_equal(metric("disk_evicted_blocks"), 0);
    sweep(23, true, check_stumps);
}

TEST(a_power_cut_while_an_unreadable_block_is_replaced_keeps_one_copy)
{
    context which = {1, 2};
    assert_ok(hx_dir_create(data_dir.text, 0700));
    io_record_start(data_dir.text);
    reopen(POOLED);
    put_durably(which);
    size_t acknowledged = io_record_length();
    hx_store_evict_all(store, HX_DRAM);
    block_reads = IO_FAILS;
    assert_int_equal(get(which), 0);
    put(which);
    assert_ok(hx_store_flush(store, SOON));
    block_reads = IO_WORKS;
    assert_int_equal(metric("disk_admitted_bytes"), 4 * BLOCK_BYTES);
    close_store();
    io_record_stop();
    for (size_t trial = 4 * acknowledged; trial < 4 * io_record_length(); trial++) {
        close_store();
        io_record_cut_power(trial / 4, trial);
        reopen(POOLED);
        require(get(which) == 2, "step %zu: both copies are lost", trial / 4);
    }
    io_record_free();
}

TEST(blocks_whose_sync_failed_are_not_taken_for_durable)
{
    hx_put_result result;
    reopen(POOLED);
    put_durably((context){1, 5});
    block_syncs = IO_FAILS;
    assert_fails(try_put((context){2, 5}, (hx_put_options){.durable = true}, &result), HX_IO, "cannot sync");
    block_syncs = IO_WORKS;
    assert_int_equal(metric("disk_blocks"), 5);
    assert_int_equal(put_durably((context){2, 5}), 5);
    assert_int_equal(metric("disk_admitted_bytes"), 15 * BLOCK_BYTES);
}

static void stall_a_write(void)
{
    reopen(POOLED);
    block_writes = IO_STALLS;
    put((context){1, 5});
    while (!metric("disk_used_bytes"))
        usleep(1000);
}

static hx_status do_nothing(hx_disk *locked, void *argument)
{
    (void)locked, (void)argument;
    return HX_OK;
}

static hx_status call_writer(int64_t deadline_ns)
{
    hx_lock_acquire(&store->lock);
    hx_status status = hx_writer_call(store->transfers, do_nothing, NULL, deadline_ns);
    hx_lock_release(&store->lock);
    return status;
}

TEST(a_round_of_a_purge_waits_for_the_writes_that_cover_old_bytes)
{
    stall_a_write();
    hx_status status = call_writer(hx_deadline_in_ms(100));
    block_writes = IO_WORKS;
    assert_int_equal(status, HX_TIMEOUT);
    assert_ok(call_writer(SOON));
    assert_int_equal(metric("disk_blocks"), 5);
}

TEST(a_write_that_was_on_its_way_during_a_failed_sync_is_not_trusted)
{
    stall_a_write();
    block_syncs = IO_FAILS;
    hx_lock_acquire(&store->lock);
    hx_status status = hx_disk_sync_segments(store->disk);
    hx_lock_release(&store->lock);
    block_syncs = block_writes = IO_WORKS;
    assert_fails(status, HX_IO, "cannot sync");
    assert_ok(hx_store_flush(store, SOON));
    assert_int_equal(metric("disk_blocks"), 0);
}

TEST(a_power_cut_keeps_the_block_file_of_every_drive)
{
    hx_path first = data_file("first"), second = data_file("second");
    hx_store_options options = {.disk_bytes = 4 * HX_MIB, .data_dirs = {first.text, second.text}, .no_io_uring = true};
    assert_ok(hx_dir_create(data_dir.text, 0700));
    io_record_start(data_dir.text);
    reopen(options);
    put_durably((context){1, 40});
    for (uint64_t seed = 1; seed <= 8; seed++) {
        close_store();
        io_record_cut_power(io_record_length(), seed);
        reopen(options);
        assert_int_equal(get((context){1, 40}), 40);
    }
    io_record_free();
}

TEST(a_name_whose_replacement_could_not_be_synced_keeps_both_contexts)
{
    hx_put_options named = {.context = &(hx_context_options){"name", HX_DISK}};
    hx_put_result result;
    reopen(POOLED);
    assert_ok(try_put((context){1, 5}, named, &result));
    directory_syncs = IO_FAILS;
    assert_fails(try_put((context){2, 7}, named, &result), HX_IO, "cannot sync");
    directory_syncs = IO_WORKS;
    assert_int_equal(metric("disk_pinned_bytes"), (5 + 7) * BLOCK_BYTES);
    assert_ok(try_put((context){2, 7}, named, &result));
    assert_int_equal(metric("disk_pinned_bytes"), 7 * BLOCK_BYTES);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        STORE_TEST(a_power_cut_at_any_step_keeps_what_was_acknowledged),
        STORE_TEST(after_a_kill_at_any_step_the_catalog_is_true),
        STORE_TEST(a_put_replaces_what_a_power_cut_left_only_the_record_of),
        STORE_TEST(a_power_cut_during_compaction_loses_and_revives_nothing),
        STORE_TEST(a_round_of_a_purge_waits_for_the_writes_that_cover_old_bytes),
        STORE_TEST(a_write_that_was_on_its_way_during_a_failed_sync_is_not_trusted),
        STORE_TEST(a_power_cut_while_an_unreadable_block_is_replaced_keeps_one_copy),
        STORE_TEST(blocks_whose_sync_failed_are_not_taken_for_durable),
        STORE_TEST(a_power_cut_keeps_the_block_file_of_every_drive),
        STORE_TEST(a_name_whose_replacement_could_not_be_synced_keeps_both_contexts),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
