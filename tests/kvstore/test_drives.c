/* A store on several drives: how work is spread over them, and that none holds up the others. */
#include "kvstore/transfer/transfers.h"
#include "tests/support/faulty_io.h"
#include "tests/support/test_store.h"
#include "tiers/simulated/simulated_drive.h"

#include <unistd.h>

enum { DRIVES = 4, NEVER_MS = 3600000 /* so that no test passes because a drive was quarantined */ };

static const hx_store_options ROOMY = {.dram_bytes = 16 * HX_MIB, .disk_bytes = HX_GIB, .stall_ms = NEVER_MS};

static hx_drive_backend *drives[DRIVES];
static hx_path dirs[DRIVES];

static int setup(void **state)
{
    int failed = store_test_setup(state);
    for (size_t i = 0; i < DRIVES; i++)
        failed = failed || hx_path_format(&dirs[i], "%s%zu", data_dir.text, i) != HX_OK ||
                 hx_simulated_drive_create(&(hx_drive_model){0}, &drives[i]) != HX_OK;
    return failed;
}

static int teardown(void **state)
{
    block_reads = block_syncs = catalog_writes = IO_WORKS;
    spared_dir = NULL;
    for (size_t i = 0; i < DRIVES; i++)
        hx_simulated_drive_change(drives[i], &(hx_drive_model){0});
    int failed = store_test_teardown(state);
    for (size_t i = 0; i < DRIVES; i++)
        hx_simulated_drive_free(drives[i]);
    return failed;
}

static void open_on_drives(hx_store_options options)
{
    options.drives = drives;
    for (size_t i = 0; i < DRIVES; i++)
        options.data_dirs[i] = dirs[i].text;
    reopen(options);
}

/* Two files, of which faults strike the second. */
static void open_on_files(uint64_t disk_bytes)
{
    reopen((hx_store_options){.dram_bytes = 8 * HX_MIB,
                              .disk_bytes = disk_bytes,
                              .data_dirs = {dirs[0].text, dirs[1].text},
                              .no_io_uring = true,
                              .stall_ms = NEVER_MS});
    spared_dir = "/data0/";
}

static void await_metric(const char *name, uint64_t least)
{
    for (int64_t deadline_ns = SOON; metric(name) < least; usleep(200))
        require(hx_now_ns() < deadline_ns, "%s stayed at %zu, below %zu", name, (size_t)metric(name), (size_t)least);
}

/* A cache put, and its arrival on a drive. */
static void write_through(context which)
{
    uint64_t admitted_bytes = metric("disk_admitted_bytes");
    assert_int_equal(put(which), which.blocks);
    await_metric("disk_admitted_bytes", admitted_bytes + which.blocks * BLOCK_BYTES);
}

typedef struct putter {
    pthread_t thread;
    context which;
    bool durable;
    hx_error outcome;
} putter;

static void *run_put(void *argument)
{
    putter *own = argument;
    hx_error_save(&own->outcome, try_put(own->which, (hx_put_options){.durable = own->durable}, &(hx_put_result){0}));
    return NULL;
}

static void start_putter(putter *own)
{
    assert_int_equal(pthread_create(&own->thread, NULL, run_put, own), 0);
}

static void finish_putter(putter *own)
{
    pthread_join(own->thread, NULL);
    assert_ok(hx_error_restore(&own->outcome));
}

TEST(simulated_drives_outlive_their_store)
{
    hx_store_options options = {.dram_bytes = 8 * HX_MIB, .disk_bytes = 400000 * HX_GIB};
    open_on_drives(options);
    for (uint32_t id = 1; id <= 8; id++)
        put((context){id, 100});
    open_on_drives(options);
    for (uint32_t id = 1; id <= 8; id++)
        assert_int_equal(get((context){id, 100}), 100);
    assert_int_equal(metric("corrupt_blocks"), 0);
}

TEST(idle_drives_take_turns_and_only_those_with_new_segments_are_synced)
{
    uint64_t written[DRIVES], syncs[DRIVES];
    open_on_drives(ROOMY);
    for (size_t i = 0; i < DRIVES; i++) {
        written[i] = hx_simulated_drive_count(drives[i], HX_WRITE);
        syncs[i] = hx_simulated_drive_count(drives[i], HX_SYNC);
    }
    for (uint32_t id = 0; id < 3 * DRIVES; id++)
        put_durably((context){id, 10});
    for (size_t i = 0; i < DRIVES; i++) {
        assert_int_equal(hx_simulated_drive_count(drives[i], HX_WRITE) - written[i],
                         metric("disk_used_bytes") / DRIVES);
        assert_int_equal(hx_simulated_drive_count(drives[i], HX_SYNC) - syncs[i], 3);
    }
}

TEST(a_drive_with_more_free_space_takes_more_turns)
{
    hx_store_options options = {
        .dram_bytes = 8 * HX_MIB, .disk_bytes = 8 * HX_MIB, .data_dirs = {dirs[0].text}, .drives = drives};
    reopen(options);
    put((context){100, 450});
    options.data_dirs[1] = dirs[1].text;
    options.disk_bytes *= 2;
    reopen(options);
    for (uint32_t id = 0; id < 20; id++)
        write_through((context){id, 5});
    assert_in_range(100 * hx_simulated_drive_count(drives[1], HX_WRITE) / metric("disk_written_bytes"), 60, 90);
}

TEST(writes_go_round_a_drive_that_does_not_answer)
{
    open_on_drives(ROOMY);
    hx_simulated_drive_change(drives[1], &(hx_drive_model){.stalled = true});
    for (uint32_t id = 0; id < DRIVES; id++)
        put((context){id, 20});
    await_metric("disk_blocks", (DRIVES - 1) * (uint64_t)20);
    for (uint32_t id = DRIVES; id < 100; id++) /* more than DRAM holds */
        write_through((context){id, 20});
    assert_int_equal(metric("dirty_bytes"), 20 * BLOCK_BYTES);
    assert_int_equal(metric("dropped_writes"), 0);
}

TEST(one_load_reads_from_every_drive_while_one_does_not_answer)
{
    context which = {1, 128 * (size_t)DRIVES};
    open_on_drives(ROOMY);
    for (size_t blocks = 64; blocks <= which.blocks; blocks += 64)
        put_durably((context){1, blocks});
    hx_store_evict_all(store, HX_DRAM);
    hx_simulated_drive_change(drives[0], &(hx_drive_model){.stalled = true});
    hx_chain *chain = chain_of(which);
    hx_lease *lease;
    size_t ready;
    assert_ok(hx_lease_start(chain, 0, which.blocks, SOON, &lease));
    for (size_t i = 1; i < DRIVES; i++)
        for (int64_t deadline_ns = SOON; hx_simulated_drive_count(drives[i], HX_READ) < 128 * (uint64_t)BLOCK_BYTES;
             usleep(200))
            require(hx_now_ns() < deadline_ns, "drive %zu was not read", i);
    assert_fails(hx_lease_wait(lease, hx_deadline_in_ms(1), &ready), HX_TIMEOUT, "deadline");
    hx_simulated_drive_change(drives[0], &(hx_drive_model){0});
    assert_ok(hx_lease_wait(lease, SOON, &ready));
    hx_lease_release(lease);
    hx_chain_free(chain);
    assert_int_equal(ready, which.blocks);
    assert_int_equal(get(which), which.blocks);
}

TEST(a_sync_that_does_not_end_holds_up_no_write_and_no_delete)
{
    putter durable = {.which = {100, 128}, .durable = true};
    open_on_files(64 * HX_MIB);
    block_syncs = IO_STALLS;
    start_putter(&durable);
    await_metric("disk_blocks", 128);
    for (uint32_t id = 0; id < 20; id++)
        write_through((context){id, 20});
    assert_int_equal(delete_from((context){0, 20}, 0), 20);
    assert_int_not_equal(pthread_tryjoin_np(durable.thread, NULL), 0);
    block_syncs = IO_WORKS;
    finish_putter(&durable);
}

TEST(a_sync_that_fails_costs_only_its_own_drives_segments)
{
    open_on_files(64 * HX_MIB);
    for (uint32_t id = 0; id < 10; id++)
        write_through((context){id, 5});
    block_syncs = IO_FAILS;
    assert_ok(hx_store_flush(store, SOON));
    assert_int_equal(metric("disk_blocks"), 25);
}

TEST(a_compaction_that_does_not_end_holds_up_no_other_drive)
{
    open_on_files(16 * HX_MIB);
    block_reads = IO_STALLS;
    for (uint32_t id = 0; id < 150; id++) {
        write_through((context){id, 30});
        delete_from((context){id, 30}, 2);
    }
    assert_true(metric("disk_compacted_bytes") > 0);
    block_reads = IO_WORKS;
    open_on_files(16 * HX_MIB);
    assert_int_equal(get((context){149, 30}), 2);
    assert_int_equal(metric("corrupt_blocks"), 0);
}

TEST(a_full_disk_keeps_room_that_is_written_without_the_catalog)
{
    hx_store_options options = ROOMY;
    options.disk_bytes = 64 * HX_MIB;
    open_on_drives(options);
    uint32_t id = 0;
    while (metric("disk_evicted_blocks") < 200)
        write_through((context){id++, 8});
    assert_ok(hx_store_flush(store, SOON));
    catalog_writes = IO_STALLS;
    for (int i = 0; i < 2; i++)
        write_through((context){id++, 8});
    /* What has been evicted since may not be written over. */
    for (int i = 0; i < 20; i++)
        put((context){id++, 8});
    usleep(50000);
    assert_true(metric("dirty_bytes") >= 80 * (uint64_t)BLOCK_BYTES);
    catalog_writes = IO_WORKS;
    assert_ok(hx_store_flush(store, SOON));
    assert_int_equal(metric("dropped_writes"), 0);
}

TEST(every_put_that_waits_for_the_disk_gets_its_turn)
{
    static putter crowd[48];
    hx_store_options options = ROOMY;
    options.dirty_bytes = 10 * (uint64_t)BLOCK_BYTES;
    open_on_drives(options);
    for (size_t i = 0; i < DRIVES; i++)
        hx_simulated_drive_change(drives[i], &(hx_drive_model){.stalled = true});
    for (uint32_t i = 0; i < HX_COUNT(crowd); i++) {
        crowd[i] = (putter){.which = {i, 1 + i % 30}, .durable = i % 3 == 0};
        start_putter(&crowd[i]);
    }
    await_metric("dirty_bytes", 9 * (uint64_t)BLOCK_BYTES);
    assert_fails(
        try_put((context){100, 5}, (hx_put_options){.deadline_ns = hx_deadline_in_ms(20)}, &(hx_put_result){0}),
        HX_TIMEOUT, "catch up");
    assert_true(metric("dirty_bytes") <= options.dirty_bytes);
    for (size_t i = 0; i < DRIVES; i++)
        hx_simulated_drive_change(drives[i], &(hx_drive_model){.latency_us = 100});
    for (size_t i = 0; i < HX_COUNT(crowd); i++)
        finish_putter(&crowd[i]);
    open_on_drives(options);
    for (size_t i = 0; i < HX_COUNT(crowd); i++)
        assert_int_equal(get(crowd[i].which), crowd[i].which.blocks);
}

typedef struct caller {
    pthread_t thread;
    uint32_t number;
    hx_error result;
} caller;

static void *put_and_get(void *argument)
{
    enum { ROUNDS = 150 };
    caller *own = argument;
    hx_status status = HX_OK;
    for (uint32_t round = 0; round < ROUNDS && status == HX_OK; round++) {
        uint32_t id = own->number * ROUNDS + round + 1;
        context which = {id, 4 + id * 7 % 29, .family = id % 5, .shared = 3};
        status = try_put(which, (hx_put_options){.durable = own->number % 2}, &(hx_put_result){0});
        for (uint32_t again = 0; again < round % 3 && status == HX_OK; again++)
            status = try_get(which, &(size_t){0});
    }
    hx_error_save(&own->result, status);
    return NULL;
}

/* Together their contexts take at most a third of the disk, but the cache writes that are queued could fill it. */
TEST(durable_puts_outlast_the_evictions_of_other_callers)
{
    caller callers[8];
    open_on_drives((hx_store_options){.dram_bytes = 16 * HX_MIB, .disk_bytes = 12 * HX_MIB, .stall_ms = NEVER_MS});
    for (size_t i = 0; i < DRIVES; i++)
        hx_simulated_drive_change(drives[i], &(hx_drive_model){.latency_us = 100 * (int64_t)i});
    for (uint32_t i = 0; i < HX_COUNT(callers); i++) {
        callers[i] = (caller){.number = i};
        assert_int_equal(pthread_create(&callers[i].thread, NULL, put_and_get, &callers[i]), 0);
    }
    for (size_t i = 0; i < HX_COUNT(callers); i++)
        pthread_join(callers[i].thread, NULL);
    for (size_t i = 0; i < HX_COUNT(callers); i++)
        assert_ok(hx_error_restore(&callers[i].result));
    assert_true(metric("disk_admitted_bytes") > 120 * HX_MIB);
}

TEST(the_limit_on_dirty_bytes_follows_the_memory_and_the_drives)
{
    hx_store_options options = {.dram_bytes = 64 * HX_MIB, .data_dirs = {"one"}};
    assert_int_equal(hx_transfers_default_dirty_bytes(&options), 64 * HX_MIB);
    options.dram_bytes = 2048 * HX_GIB;
    assert_int_equal(hx_transfers_default_dirty_bytes(&options), 8 * HX_GIB);
    for (size_t i = 0; i < 16; i++)
        options.data_dirs[i] = "another";
    assert_int_equal(hx_transfers_default_dirty_bytes(&options), 128 * HX_GIB);
}

#define DRIVES_TEST(name) cmocka_unit_test_setup_teardown(name, setup, teardown)

int main(void)
{
    const struct CMUnitTest tests[] = {
        DRIVES_TEST(simulated_drives_outlive_their_store),
        DRIVES_TEST(idle_drives_take_turns_and_only_those_with_new_segments_are_synced),
        DRIVES_TEST(a_drive_with_more_free_space_takes_more_turns),
        DRIVES_TEST(writes_go_round_a_drive_that_does_not_answer),
        DRIVES_TEST(one_load_reads_from_every_drive_while_one_does_not_answer),
        DRIVES_TEST(a_sync_that_does_not_end_holds_up_no_write_and_no_delete),
        DRIVES_TEST(a_sync_that_fails_costs_only_its_own_drives_segments),
        DRIVES_TEST(a_compaction_that_does_not_end_holds_up_no_other_drive),
        DRIVES_TEST(a_full_disk_keeps_room_that_is_written_without_the_catalog),
        DRIVES_TEST(every_put_that_waits_for_the_disk_gets_its_turn),
        DRIVES_TEST(durable_puts_outlast_the_evictions_of_other_callers),
        DRIVES_TEST(the_limit_on_dirty_bytes_follows_the_memory_and_the_drives),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
