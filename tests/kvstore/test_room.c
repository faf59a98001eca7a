/* Who waits for room in DRAM, who is woken, and what tenants lend each other. */
#include "kvstore/context.h"
#include "kvstore/transfer/chain.h"
#include "kvstore/transfer/private.h"
#include "tests/support/faulty_io.h"
#include "tests/support/sized_blocks.h"

#include <pthread.h>
#include <unistd.h>

static const shape ONE = {1, 4, 1024}, FOUR = {4, 4, 1024};

typedef struct reader {
    pthread_t thread;
    shape size;
    uint32_t id;
    hx_lease *_Atomic lease;
} reader;

static void *lease_when_there_is_room(void *argument)
{
    reader *own = argument;
    hx_chain *chain = sized_chain(own->size, own->id, 1);
    hx_lease *lease;
    assert_ok(hx_lease_await_window(chain, (hx_range){0, 1}, (hx_range){0, own->size.layers}, SOON, &lease));
    assert_ok(hx_lease_wait(lease, SOON, &(size_t){0}));
    hx_chain_free(chain);
    own->lease = lease;
    return NULL;
}

static hx_transfers *store_transfers(void)
{
    hx_chain *chain = chain_of((context){0});
    hx_transfers *transfers = transfers_of(chain);
    hx_chain_free(chain);
    return transfers;
}

static void await_waiters(size_t count)
{
    const hx_transfer_counters *counters = store_transfers()->counters;
    for (int64_t deadline_ns = SOON; counters->room_waiters != count; usleep(200))
        require(hx_now_ns() < deadline_ns, "%zu are waiting, not %zu", (size_t)counters->room_waiters, count);
}

static void start_waiting(reader *own, shape size, uint32_t id)
{
    size_t before = store_transfers()->counters->room_waiters;
    *own = (reader){.size = size, .id = id};
    assert_int_equal(pthread_create(&own->thread, NULL, lease_when_there_is_room, own), 0);
    await_waiters(before + 1);
}

static hx_lease *lease_of(reader *own)
{
    pthread_join(own->thread, NULL);
    return own->lease;
}

/* Contexts 0 to 99 of ONE and context 0 of FOUR are on disk, and the first four are leased, which fills DRAM. */
static void open_all_leased(hx_lease **leases_out)
{
    reopen((hx_store_options){.dram_bytes = bytes_of(FOUR), .disk_bytes = 64 * HX_MIB, .no_io_uring = true});
    put_sized(FOUR, 0, 1);
    for (uint32_t id = 0; id < 100; id++)
        put_sized(ONE, id, 1);
    assert_ok(hx_store_flush(store, SOON));
    for (uint32_t id = 0; id < 4; id++)
        leases_out[id] = lease_sized(ONE, id, 0);
}

TEST(room_goes_to_waiters_in_order_and_wakes_nobody_else)
{
    enum { READERS = 60 };
    reader readers[READERS];
    hx_lease *held[4];
    open_all_leased(held);
    for (uint32_t i = 0; i < READERS; i++)
        start_waiting(&readers[i], ONE, 10 + i);
    const hx_lock_counters *lock = &store_transfers()->lock->counters;
    uint64_t holds = lock->holds;
    usleep(300000);
    assert_in_range(lock->holds - holds, 0, READERS / 2); /* nobody polls */

    holds = lock->holds;
    for (uint32_t i = 0; i < READERS; i++) {
        hx_lease_release(held[0]);
        held[0] = lease_of(&readers[i]);
        assert_true(i + 1 == READERS || !readers[i + 1].lease);
    }
    assert_in_range(lock->holds - holds, 0, READERS * READERS / 2); /* what waking all once a turn would take */
    for (size_t i = 0; i < 4; i++)
        hx_lease_release(held[i]);
}

TEST(a_small_block_passes_a_large_one_only_while_no_room_is_coming)
{
    reader large, small;
    hx_lease *held[4], *loading;
    open_all_leased(held);
    start_waiting(&large, FOUR, 0);
    start_waiting(&small, ONE, 10);
    hx_lease_release(held[0]);
    hx_lease_release(lease_of(&small));

    hx_chain *chain = sized_chain(ONE, 11, 1);
    block_reads = IO_STALLS;
    assert_ok(hx_lease_start(chain, 0, 1, SOON, &loading));
    hx_lease_release(loading);
    hx_chain_free(chain);
    for (size_t i = 1; i < 4; i++)
        hx_lease_release(held[i]);
    start_waiting(&small, ONE, 12);
    block_reads = IO_WORKS;
    held[0] = lease_of(&large);
    assert_null(small.lease);
    hx_lease_release(held[0]);
    hx_lease_release(lease_of(&small));
}

TEST(a_waiter_gets_the_room_of_slices_that_expire)
{
    size_t blocks;
    hx_slice slice = {{0, 1}, {0, 4}};
    reopen((hx_store_options){.dram_bytes = bytes_of(FOUR), .disk_bytes = 64 * HX_MIB});
    assert_ok(try_put_sized(ONE, 1, 1, (hx_put_options){.durable = true}, &blocks));
    assert_ok(try_put_sized(FOUR, 1, 1, (hx_put_options){.slice = &slice, .join_ms = 100}, &blocks));
    int64_t deadline_ns = SOON;
    assert_ok(try_get_sized(ONE, 1, 1, (hx_range){0}, deadline_ns, &blocks));
    assert_true(blocks == 1 && hx_now_ns() < deadline_ns);
}

/* ---- Quotas */

static const shape OWNER = {1, 4, 1024, "owner"}, BORROWER = {1, 4, 1024, "borrower"};

/* Of 16 blocks, 12 are reserved. */
static void open_with_quota(uint64_t disk_bytes)
{
    hx_quota quotas[] = {{"owner", {[HX_DRAM] = 12 * bytes_of(ONE)}}, {"borrower"}};
    reopen((hx_store_options){
        .dram_bytes = 16 * bytes_of(ONE), .disk_bytes = disk_bytes, .quotas = quotas, .quota_count = 2});
}

static hx_status try_lease(shape size, uint32_t id, size_t depth)
{
    hx_chain *chain = sized_chain(size, id, depth + 1);
    hx_lease *lease = NULL;
    hx_status status = hx_lease_start(chain, depth, 1, 0, &lease);
    hx_lease_release(lease);
    hx_chain_free(chain);
    return status;
}

TEST(an_idle_quota_is_lent_and_no_lease_keeps_it_from_its_owner)
{
    hx_lease *held[4];
    open_with_quota(0);
    assert_int_equal(put_sized(BORROWER, 1, 16), 16);
    assert_int_equal(get_sized(BORROWER, 1, 16), 16);
    /* The end of a context, which only leaves would follow out. */
    for (size_t i = 0; i < 4; i++)
        held[i] = lease_sized(BORROWER, 1, 12 + i);
    assert_fails(try_lease(BORROWER, 1, 0), HX_BUSY, "not reserved");
    assert_int_equal(put_sized(OWNER, 1, 12), 12);
    assert_int_equal(store_transfers()->counters->room_waits, 0);
    for (size_t i = 0; i < 4; i++)
        hx_lease_release(held[i]);
    assert_int_equal(put_sized(BORROWER, 2, 16), 4);
    assert_int_equal(get_sized(OWNER, 1, 12), 12);
}

TEST(names_and_leases_together_hold_no_lent_room)
{
    hx_lease *held[4];
    hx_context_options name = {.name = "kept", .pin = HX_DRAM};
    size_t blocks;
    open_with_quota(64 * HX_MIB);
    put_sized(BORROWER, 1, 4), put_sized(BORROWER, 2, 2);
    assert_ok(hx_store_flush(store, SOON));
    for (size_t i = 0; i < 4; i++)
        held[i] = lease_sized(BORROWER, 1, i);
    assert_fails(try_put_sized(BORROWER, 2, 2, (hx_put_options){.deadline_ns = hx_deadline_in_ms(20), .context = &name},
                               &blocks),
                 HX_BUSY, "not reserved");
    hx_lease_release(held[2]), hx_lease_release(held[3]);
    assert_ok(try_put_sized(BORROWER, 2, 2, (hx_put_options){.context = &name}, &blocks));
    assert_fails(try_lease(BORROWER, 1, 3), HX_BUSY, "not reserved");
    hx_lease_release(held[0]), hx_lease_release(held[1]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        STORE_TEST(room_goes_to_waiters_in_order_and_wakes_nobody_else),
        STORE_TEST(a_small_block_passes_a_large_one_only_while_no_room_is_coming),
        STORE_TEST(a_waiter_gets_the_room_of_slices_that_expire),
        STORE_TEST(an_idle_quota_is_lent_and_no_lease_keeps_it_from_its_owner),
        STORE_TEST(names_and_leases_together_hold_no_lent_room),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
