/* The disk tier: restarts, damage and a sick drive. */
#include "tests/support/faulty_io.h"
#include "tests/support/test_store.h"

#include <ftw.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

static const hx_store_options SMALL = {.dram_bytes = 20 * (uint64_t)BLOCK_BYTES, .disk_bytes = 4 * HX_MIB};
static const hx_store_options POOLED = {.dram_bytes = HX_MIB, .disk_bytes = 2 * HX_MIB, .no_io_uring = true};

static size_t size_of(const char *name)
{
    struct stat file;
    require(stat(data_file(name).text, &file) == 0, "no %s", name);
    return (size_t)file.st_size;
}

static void flip_bit(const char *name, size_t offset)
{
    char *bytes;
    size_t size;
    assert_ok(hx_file_read(data_file(name).text, HX_GIB, &bytes, &size));
    bytes[offset] ^= 16;
    assert_ok(hx_file_replace(data_file(name).text, bytes, size));
    free(bytes);
}

TEST(a_restart_is_warm_on_either_io_path_and_with_no_dram)
{
    context a = {1, 100, .family = 9, .shared = 7}, b = {2, 30, .family = 9, .shared = 7};
    reopen(SMALL);
    assert_int_equal(put(a) + put(b), 130);
    for (int variant = 0; variant < 4; variant++) {
        reopen((hx_store_options){
            .dram_bytes = variant & 1 ? SMALL.dram_bytes : 0, .disk_bytes = 4 * HX_MIB, .no_io_uring = variant & 2});
        assert_int_equal(get(a) + get(b), 130);
    }
}

TEST(a_read_promotes_and_readers_share_it)
{
    context which = {1, 10};
    hx_lease *leases[2];
    size_t ready;
    reopen(POOLED);
    put(which);
    reopen(POOLED);
    hx_chain *chain = chain_of(which);
    block_reads = IO_STALLS;
    for (int i = 0; i < 2; i++)
        assert_ok(hx_lease_start(chain, 0, 10, SOON, &leases[i]));
    assert_fails(hx_lease_wait(leases[0], hx_deadline_in_ms(10), &ready), HX_TIMEOUT, "deadline");
    hx_lease_release(leases[0]);
    block_reads = IO_WORKS;
    assert_ok(hx_lease_wait(leases[1], SOON, &ready));
    hx_lease_release(leases[1]);
    assert_int_equal(hx_chain_lookup(chain).blocks_at[HX_DRAM], 10);
    hx_chain_free(chain);
    assert_int_equal(get(which), 10);
    assert_in_range(metric("disk_read_bytes"), 10 * BLOCK_BYTES, 12 * BLOCK_BYTES);
}

static size_t directory_bytes;

static int add_size(const char *path, const struct stat *file, int kind)
{
    (void)path;
    directory_bytes += kind == FTW_F ? (size_t)file->st_size : 0;
    return 0;
}

TEST(the_whole_directory_stays_within_its_budget)
{
    reopen(POOLED);
    for (uint32_t id = 1; id <= 1500; id++) {
        size_t blocks = id % 50 ? 1 : 20;
        assert_int_equal(put_durably((context){id, blocks}), blocks);
        if (id % 100 == 0)
            reopen(POOLED);
        directory_bytes = 0;
        ftw(data_dir.text, add_size, 8);
        assert_in_range(directory_bytes, 0, POOLED.disk_bytes);
    }
    assert_int_equal(get((context){1500, 20}), 20);
    assert_int_equal(get((context){1, 1}), 0);
}

TEST(a_context_larger_than_the_disk_keeps_its_start)
{
    hx_put_result result;
    reopen(SMALL);
    assert_fails(try_put((context){1, 600}, (hx_put_options){.durable = true}, &result), HX_NO_SPACE, "raise --disk");
    assert_true(metric("dropped_writes") > 0);
    reopen(SMALL);
    assert_in_range(get((context){1, 600}), 2700 * HX_KIB / BLOCK_BYTES, 3915 * HX_KIB / BLOCK_BYTES);
    assert_int_equal(metric("blocks"), cached((context){1, 600}));
}

TEST(a_put_reports_what_a_get_can_return)
{
    reopen((hx_store_options){.dram_bytes = 2 * HX_MIB, .disk_bytes = 2 * HX_MIB});
    size_t stored = put((context){1, 500});
    assert_in_range(get((context){1, 500}), stored, 499);
    assert_true(stored > 100);
}

TEST(one_caller_never_fails_whatever_the_budgets)
{
    static const uint64_t dram_blocks[] = {0, 1, 3, 45, 200}, disk_mib[] = {0, 2, 3};
    uint64_t seed = 1;
    for (size_t i = 1; i < HX_COUNT(dram_blocks) * HX_COUNT(disk_mib); i++) {
        uint64_t dram = dram_blocks[i / HX_COUNT(disk_mib)], disk = disk_mib[i % HX_COUNT(disk_mib)];
        reopen((hx_store_options){.dram_bytes = dram * BLOCK_BYTES, .disk_bytes = disk * HX_MIB});
        for (int round = 0; round < 150; round++) {
            uint32_t id = (uint32_t)(test_random(&seed) % 30);
            context which = {id, 1 + test_random(&seed) % 30, .family = 100 + id % 3, .shared = id % 5};
            if (round % 2 == 0) /* so that the contexts being written fit the disk together */
                assert_ok(hx_store_flush(store, SOON));
            bool durable = disk && round % 3 == 0;
            size_t stored = round % 4 == 3 ? 0 : durable ? put_durably(which) : put(which), got = get(which);
            size_t expected = round % 4 == 3 ? 0 : disk ? which.blocks : HX_MIN(which.blocks, dram);
            require(stored == expected && got >= stored, "round %d of budgets %zu: %zu stored and %zu got of %zu",
                    round, i, stored, got, which.blocks);
        }
    }
}

static void fill_disk(void)
{
    for (uint32_t id = 100; id < 110; id++)
        put_durably((context){id, 40});
}

TEST(a_fork_of_a_prefix_that_is_still_dirty_is_kept)
{
    context slow = {1, 10, .family = 9, .shared = 3}, fork = {2, 60, .family = 9, .shared = 3};
    reopen((hx_store_options){.dram_bytes = 4 * HX_MIB, .disk_bytes = 4 * HX_MIB});
    fill_disk();
    hx_chain *chain = chain_of(slow);
    hx_put *writing = start_put(chain);
    append_bytes(writing, slow, 0, 4 * (size_t)BLOCK_BYTES);
    hx_chain *forked = chain_of(fork);
    hx_put *forking = start_put(forked);
    append_bytes(forking, fork, 0, 60 * (size_t)BLOCK_BYTES);
    while (metric("dirty_bytes") > 20 * (uint64_t)BLOCK_BYTES) /* its full runs go first */
        usleep(1000);
    put_durably((context){3, 40});
    hx_put_abort(forking);
    hx_chain_free(forked);
    assert_ok(hx_store_flush(store, SOON));
    hx_store_evict_all(store, HX_DRAM);
    assert_int_equal(get(fork), 60);
    hx_put_abort(writing);
    hx_chain_free(chain);
}

TEST(a_put_that_fills_a_gap_keeps_what_follows_it)
{
    reopen(SMALL);
    put_durably((context){1, 15});
    delete_from((context){1, 10}, 0);
    for (uint32_t id = 100; metric("disk_used_bytes") < size_of("blocks.dat") - 5 * (size_t)BLOCK_BYTES; id++)
        put_durably((context){id, 2});
    assert_int_equal(metric("disk_evicted_blocks"), 0);
    assert_int_equal(put_durably((context){1, 15}), 15);
}

TEST(a_long_run_does_not_flush_a_disk_of_short_ones)
{
    enum { CONTEXTS = 290 };
    uint64_t seed = 1;
    reopen((hx_store_options){.dram_bytes = HX_MIB, .disk_bytes = 16 * HX_MIB, .no_io_uring = true});
    for (uint32_t id = 0; id < CONTEXTS; id++)
        put_durably((context){id, 4});
    for (int i = 0; i < 4 * CONTEXTS; i++)
        get((context){(uint32_t)(test_random(&seed) % CONTEXTS), 4});
    uint64_t before = metric("disk_blocks");
    assert_int_equal(put_durably((context){1000, 64}), 64);
    assert_true(metric("disk_blocks") > before * 3 / 4);
    reopen((hx_store_options){.disk_bytes = 16 * HX_MIB});
    assert_int_equal(get((context){1000, 64}), 64);
}

TEST(names_cannot_crowd_the_blocks_out)
{
    hx_status status = HX_OK;
    reopen(POOLED);
    for (int i = 0; status == HX_OK; i++) {
        char name[16];
        snprintf(name, sizeof name, "n%d", i);
        status = hx_store_create_namespace(store, name, &test_spec, SOON);
    }
    assert_fails(status, HX_NO_SPACE, "--disk");
    reopen(POOLED);
    assert_int_equal(put_durably((context){1, 100}), 100);
}

TEST(a_flipped_bit_anywhere_gives_exact_bytes_or_a_miss)
{
    context which = {1, 12};
    uint64_t seed = 1;
    size_t misses = 0;
    for (int round = 0; round < 40; round++) {
        reopen(POOLED);
        assert_int_equal(put_durably(which), 12); /* repairs the last round's damage */
        size_t used = metric("disk_used_bytes");
        close_store();
        flip_bit("blocks.dat", test_random(&seed) % (round % 4 ? used : 1024));
        reopen(POOLED);
        size_t blocks = get(which);
        assert_int_equal(cached(which), blocks);
        assert_int_equal(blocks<12, metric("corrupt_blocks")> 0);
        misses += blocks < 12;
        delete_from(which, 0);
    }
    assert_true(misses > 30);
}

TEST(a_lost_or_damaged_index_is_rebuilt_without_what_was_deleted)
{
    reopen(SMALL);
    put_durably((context){1, 40}), put_durably((context){2, 5});
    delete_from((context){1, 40}, 25), delete_from((context){2, 5}, 0);
    for (int damage = 0; damage < 2; damage++) {
        close_store();
        if (damage)
            assert_ok(hx_file_replace(data_file("index.rocksdb/CURRENT").text, "junk", 4));
        else
            assert_ok(hx_dir_remove(data_file("index.rocksdb").text));
        reopen(SMALL);
        assert_int_equal(get((context){1, 40}), 25);
        assert_int_equal(metric("blocks"), 25);
    }
}

TEST(a_flipped_bit_in_the_catalog_changes_nothing)
{
    char *catalog;
    size_t size;
    reopen(POOLED);
    put_durably((context){1, 10});
    delete_from((context){1, 10}, 6);
    close_store();
    assert_ok(hx_file_read(data_file("catalog.log").text, HX_MIB, &catalog, &size));
    for (size_t offset = 0; offset < size; offset += 29) {
        close_store();
        assert_ok(hx_file_replace(data_file("catalog.log").text, catalog, size));
        flip_bit("catalog.log", offset);
        reopen(POOLED);
        assert_int_equal(get((context){1, 10}), 6);
    }
    free(catalog);
}

TEST(the_budget_may_change_and_the_file_may_lose_its_end)
{
    context which = {1, 250};
    reopen(SMALL);
    put(which);
    reopen((hx_store_options){.disk_bytes = 9 * HX_MIB});
    assert_int_equal(get(which), 250);
    assert_int_equal(hx_store_default_disk_bytes((const char *[]){data_dir.text, NULL}), 9 * HX_MIB);
    reopen(POOLED);
    assert_in_range(get(which), 1350 * HX_KIB / BLOCK_BYTES, 1755 * HX_KIB / BLOCK_BYTES);
    close_store();
    assert_int_equal(truncate(data_file("blocks.dat").text, 600000), 0);
    reopen(POOLED);
    assert_in_range(cached(which), 420000 / BLOCK_BYTES, 600000 / BLOCK_BYTES);
    assert_int_equal(get(which), cached(which));
}

TEST(a_sick_drive_costs_only_what_is_on_it)
{
    hx_put_result result;
    _Atomic io_fault *const faults[] = {&block_writes, &catalog_writes};
    reopen(POOLED);
    for (uint32_t id = 0; id < 2; id++) {
        *faults[id] = IO_FAILS;
        assert_fails(try_put((context){id, 10}, (hx_put_options){.durable = true}, &result), HX_NO_SPACE,
                     "No space left");
        assert_int_equal(get((context){id, 10}), 10);
        *faults[id] = IO_IS_SHORT;
        assert_int_equal(put_durably((context){id, 10}), 10);
        *faults[id] = IO_WORKS;
    }
    reopen(POOLED);
    block_reads = IO_IS_SHORT;
    assert_int_equal(get((context){1, 10}), 10);
    block_reads = IO_FAILS;
    assert_int_equal(get((context){0, 10}), 0);
    block_reads = IO_WORKS;
    assert_true(metric("disk_errors") > 0);
    assert_int_equal(put_durably((context){0, 10}), 10);
}

TEST(a_put_waits_for_a_stalled_disk_only_until_its_deadline)
{
    hx_put_result result;
    hx_store_options options = POOLED;
    options.dirty_bytes = 5 * (uint64_t)BLOCK_BYTES;
    reopen(options);
    block_writes = IO_STALLS;
    assert_fails(try_put((context){1, 30}, (hx_put_options){.deadline_ns = hx_deadline_in_ms(100)}, &result),
                 HX_TIMEOUT, "disk");
    assert_in_range(metric("dirty_bytes"), 1, options.dirty_bytes);
    block_writes = IO_WORKS;
    assert_int_equal(put_durably((context){1, 30}), 30);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        STORE_TEST(a_restart_is_warm_on_either_io_path_and_with_no_dram),
        STORE_TEST(a_read_promotes_and_readers_share_it),
        STORE_TEST(the_whole_directory_stays_within_its_budget),
        STORE_TEST(a_context_larger_than_the_disk_keeps_its_start),
        STORE_TEST(a_put_reports_what_a_get_can_return),
        STORE_TEST(one_caller_never_fails_whatever_the_budgets),
        STORE_TEST(a_fork_of_a_prefix_that_is_still_dirty_is_kept),
        STORE_TEST(a_put_that_fills_a_gap_keeps_what_follows_it),
        STORE_TEST(a_long_run_does_not_flush_a_disk_of_short_ones),
        STORE_TEST(names_cannot_crowd_the_blocks_out),
        STORE_TEST(a_flipped_bit_anywhere_gives_exact_bytes_or_a_miss),
        STORE_TEST(a_lost_or_damaged_index_is_rebuilt_without_what_was_deleted),
        STORE_TEST(a_flipped_bit_in_the_catalog_changes_nothing),
        STORE_TEST(the_budget_may_change_and_the_file_may_lose_its_end),
        STORE_TEST(a_sick_drive_costs_only_what_is_on_it),
        STORE_TEST(a_put_waits_for_a_stalled_disk_only_until_its_deadline),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
