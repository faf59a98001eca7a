/* Where the writer must drop writes, it keeps those that a durable put waits for. */
#include "kvstore/context.h"
#include "kvstore/private.h"
#include "kvstore/transfer/writer.h"
#include "tests/support/faulty_io.h"
#include "tests/support/test_store.h"

#include <unistd.h>

/* Larger than DRAM, so that a write that is dropped cannot be made good from there. */
static const context LARGE = {1, 50};
static const hx_store_options SMALL = {
    .dram_bytes = 40 * (uint64_t)BLOCK_BYTES, .disk_bytes = 2 * HX_MIB, .no_io_uring = true};

static pthread_t putter;
static hx_error outcome;

static void *put_large(void *unused)
{
    hx_error_save(&outcome, try_put(LARGE, (hx_put_options){.durable = true}, &(hx_put_result){0}));
    return unused;
}

static void start_large_put(void)
{
    assert_int_equal(pthread_create(&putter, NULL, put_large, NULL), 0);
}

static void finish_large_put(void)
{
    pthread_join(putter, NULL);
    assert_ok(hx_error_restore(&outcome));
}

static void await_metric(const char *name, uint64_t least)
{
    for (int64_t deadline_ns = SOON; metric(name) < least; usleep(1000))
        require(hx_now_ns() < deadline_ns, "%s stayed below %zu", name, (size_t)least);
}

static int teardown(void **state)
{
    block_reads = block_writes = IO_WORKS;
    spared_dir = NULL;
    return store_test_teardown(state);
}

TEST(an_engine_that_cannot_wait_drops_only_cache_writes)
{
    reopen(SMALL);
    block_writes = IO_STALLS;
    put((context){2, 5});
    start_large_put();
    await_metric("dirty_bytes", 29 * (uint64_t)BLOCK_BYTES);
    for (int64_t deadline_ns = SOON; !metric("dropped_writes") && hx_now_ns() < deadline_ns; usleep(1000)) {
        hx_lock_acquire(&store->lock);
        hx_writer_give_up(store->transfers);
        hx_lock_release(&store->lock);
    }
    block_writes = IO_WORKS;
    finish_large_put();
    assert_int_equal(metric("dropped_writes"), 5);
    reopen(SMALL);
    assert_int_equal(get(LARGE), LARGE.blocks);
}

TEST(slow_reads_of_a_full_disk_drop_only_cache_writes)
{
    context old = {2, 200};
    reopen(SMALL);
    put(old);
    reopen(SMALL);
    size_t kept = cached(old);
    hx_chain *chain = chain_of(old);
    hx_lease *lease;
    block_reads = IO_STALLS;
    assert_ok(hx_lease_start(chain, kept - 1, 1, SOON, &lease)); /* so none of the context can be evicted */
    put((context){3, 5});
    start_large_put();
    await_metric("dropped_writes", 1);
    block_reads = IO_WORKS;
    hx_lease_release(lease);
    hx_chain_free(chain);
    finish_large_put();
    reopen(SMALL);
    assert_int_equal(get(LARGE), LARGE.blocks);
}

TEST(a_cache_put_that_fills_the_disk_gives_way)
{
    context hog = {2, 200};
    reopen(SMALL);
    hx_chain *chain = chain_of(hog);
    hx_put *writing = start_put(chain);
    size_t blocks = 0;
    for (; metric("disk_used_bytes") < 1600 * HX_KIB; blocks += 8) { /* whole runs */
        append_bytes(writing, hog, blocks * BLOCK_BYTES, (blocks + 8) * BLOCK_BYTES);
        assert_ok(hx_store_flush(store, SOON));
    }
    append_bytes(writing, hog, blocks * BLOCK_BYTES, (blocks + 1) * BLOCK_BYTES); /* unwritten, it keeps all before */
    assert_int_equal(put_durably(LARGE), LARGE.blocks);
    hx_put_abort(writing);
    hx_chain_free(chain);
}

TEST(another_drive_takes_the_durable_writes_of_one_that_stalls)
{
    hx_path first = data_file("first"), second = data_file("second");
    hx_store_options options = {.dram_bytes = 20 * (uint64_t)BLOCK_BYTES,
                                .disk_bytes = 8 * HX_MIB,
                                .data_dirs = {first.text, second.text},
                                .no_io_uring = true,
                                .stall_ms = 800};
    reopen(options);
    spared_dir = "/first/";
    block_writes = IO_STALLS;
    assert_int_equal(put_durably(LARGE), LARGE.blocks);
    block_writes = IO_WORKS;
    reopen(options);
    assert_int_equal(get(LARGE), LARGE.blocks);
}

TEST(a_durable_put_writes_the_prefix_that_the_write_budget_refused)
{
    context start = {1, 10};
    hx_store_options options = SMALL;
    options.daily_write_bytes = 64 * HX_KIB;
    reopen(options);
    put(start);
    assert_int_equal(metric("disk_refused_blocks"), start.blocks);
    hx_chain *chain = chain_of(LARGE);
    hx_put *writing;
    assert_ok(hx_put_start(chain, &(hx_put_options){.durable = true, .deadline_ns = SOON, .first_block = start.blocks},
                           &writing));
    append_bytes(writing, LARGE, start.blocks * BLOCK_BYTES, LARGE.blocks * BLOCK_BYTES);
    assert_ok(hx_put_finish(writing, &(hx_put_result){0}));
    hx_chain_free(chain);
    reopen(SMALL);
    assert_int_equal(get(LARGE), LARGE.blocks);
}

#define DURABLE_TEST(name) cmocka_unit_test_setup_teardown(name, store_test_setup, teardown)

int main(void)
{
    const struct CMUnitTest tests[] = {
        DURABLE_TEST(an_engine_that_cannot_wait_drops_only_cache_writes),
        DURABLE_TEST(slow_reads_of_a_full_disk_drop_only_cache_writes),
        DURABLE_TEST(a_cache_put_that_fills_the_disk_gives_way),
        DURABLE_TEST(another_drive_takes_the_durable_writes_of_one_that_stalls),
        DURABLE_TEST(a_durable_put_writes_the_prefix_that_the_write_budget_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
