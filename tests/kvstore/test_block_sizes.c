/* Blocks of very different sizes in one DRAM tier. */
#include "kvstore/transfer/chain.h"
#include "tests/support/sized_blocks.h"

static const shape TINY = {1, 1, 3}, KIB = {1, 1, 256}, SMALL = {5, 1, 512}, ODD = {7, 3, 1001}, PAGED = {3, 8, 1024},
                   MEDIUM = {16, 16, 1024}, LARGE = {80, 16, 1024}, LARGEST = {64, 256, 1024};

static size_t ranges_of(shape size, uint32_t id, bool *paged_out)
{
    hx_lease *lease = lease_sized(size, id, 0);
    hx_scatter bytes = hx_lease_block(lease, 0);
    size_t count = hx_scatter_count(bytes);
    *paged_out = true;
    for (struct iovec range; hx_scatter_next(&bytes, &range);)
        *paged_out &= ((uintptr_t)range.iov_base | range.iov_len) % 4096 == 0;
    hx_lease_release(lease);
    return count;
}

/* Fills DRAM and more with contexts of one block, and uses them in an order that is not their order in memory. */
static void fill_and_shuffle(shape size, uint64_t dram_bytes)
{
    uint32_t count = (uint32_t)(dram_bytes / hx_round_up(bytes_of(size), 64)) + 1;
    uint64_t seed = 1;
    for (uint32_t id = 0; id < count; id++)
        put_sized(size, id, 1);
    for (uint32_t i = 0; i < count; i++)
        get_sized(size, (uint32_t)(test_random(&seed) % count), 1);
}

TEST(a_put_evicts_at_most_twice_its_size)
{
    const shape larger[] = {ODD, PAGED, MEDIUM, LARGE};
    reopen((hx_store_options){.dram_bytes = 32 * HX_MIB, .lru = true});
    fill_and_shuffle(SMALL, 32 * HX_MIB);
    for (size_t i = 0; i < HX_COUNT(larger); i++) {
        uint64_t before = metric("dram_evicted_blocks");
        assert_int_equal(put_sized(larger[i], 1, 1), 1);
        assert_in_range((metric("dram_evicted_blocks") - before) * bytes_of(SMALL), 0, 2 * bytes_of(larger[i]));
        assert_int_equal(get_sized(larger[i], 1, 1), 1);
    }
}

TEST(a_block_is_one_range_with_no_waste_while_that_is_free)
{
    bool paged;
    reopen((hx_store_options){.dram_bytes = 10 * bytes_of(SMALL)});
    for (uint32_t id = 0; id < 100; id++) {
        put_sized(SMALL, id, 1);
        assert_int_equal(ranges_of(SMALL, id, &paged), 1);
        assert_int_equal(metric("dram_blocks"), HX_MIN(id + 1, 10));
    }
}

/* Leases every second block of a full tier, which leaves room for exactly one of `large` in the gaps. Those of a buffer
 * are free, and those of a cache have blocks. */
static void squeeze(shape small, shape large, uint64_t dram_bytes)
{
    uint64_t capacity = dram_bytes ? dram_bytes : 128 * HX_MIB, unit = hx_round_up(bytes_of(small), 64);
    uint32_t count = (uint32_t)(capacity / unit), gaps = (uint32_t)hx_div_up(bytes_of(large), unit);
    hx_lease **leases = test_alloc(count * sizeof(hx_lease *));
    hx_store_options options = {.dram_bytes = dram_bytes, .disk_bytes = 512 * HX_MIB, .lru = true};
    size_t blocks;
    reopen(options);
    assert_int_equal(put_sized(small, 1, count), count);
    assert_ok(hx_store_flush(store, SOON));
    for (uint32_t depth = 0; depth < count; depth++)
        leases[depth] = lease_sized(small, 1, depth);
    for (uint32_t gap = 0; gap < gaps; gap++) {
        hx_lease_release(leases[2 * (size_t)gap]);
        leases[2 * (size_t)gap] = NULL;
    }

    /* Each is written from the gaps, and then read into them: whole, in part, and in slices. */
    bool paged;
    assert_ok(try_put_sized(large, 2, 1, (hx_put_options){.durable = true}, &blocks));
    assert_in_range(ranges_of(large, 2, &paged), gaps - 1, gaps + 1);
    for (uint32_t head = 0; head < large.heads; head += large.heads - 1) {
        hx_slice slice = {{0, large.layers}, {head, head ? 1 : large.heads - 1}};
        assert_ok(try_put_sized(large, 3, 1, (hx_put_options){.slice = &slice, .write_id = 7}, &blocks));
    }
    assert_int_equal(get_sized(large, 3, 1), 1);
    assert_ok(try_get_sized(large, 2, 1, (hx_range){1, large.layers - 1}, SOON, &blocks));
    assert_int_equal(blocks, 1);
    assert_int_equal(get_sized(large, 2, 1), 1);
    for (uint32_t depth = 0; depth < count; depth++)
        hx_lease_release(leases[depth]);
    free(leases);

    /* A checksum over many ranges is the one over a single range. */
    reopen(options);
    assert_int_equal(get_sized(large, 2, 1) + get_sized(large, 3, 1), 2);
    assert_int_equal(ranges_of(large, 2, &paged), 1);
}

TEST(a_block_fits_between_pins_of_a_few_bytes)
{
    squeeze(TINY, (shape){3, 4, 1024}, 128 * HX_KIB);
}

TEST(an_unaligned_block_fits_between_pins)
{
    squeeze(SMALL, ODD, 40 * bytes_of(SMALL));
}

TEST(a_block_of_pages_fits_between_pins)
{
    squeeze(PAGED, (shape){9, 15, 1024}, 20 * bytes_of(PAGED));
}

TEST(a_block_fits_between_pins_with_the_dram_tier_off)
{
    squeeze(MEDIUM, LARGE, 0);
}

TEST(a_block_of_pages_gets_pages_among_blocks_that_are_not)
{
    bool paged;
    reopen((hx_store_options){.dram_bytes = 16 * HX_MIB, .disk_bytes = 256 * HX_MIB, .lru = true});
    fill_and_shuffle(SMALL, 16 * HX_MIB);
    assert_ok(hx_store_flush(store, SOON));
    put_sized(MEDIUM, 1, 1);
    assert_true(ranges_of(MEDIUM, 1, &paged) > 1);
    assert_true(paged);
}

TEST(a_put_that_pins_keep_out_evicts_nothing)
{
    reopen((hx_store_options){.dram_bytes = bytes_of(MEDIUM)});
    put_sized(SMALL, 1, 1), put_sized(SMALL, 2, 50);
    hx_lease *lease = lease_sized(SMALL, 1, 0);
    assert_fails(try_put_sized(MEDIUM, 1, 1, (hx_put_options){.deadline_ns = 1}, &(size_t){0}), HX_BUSY, "leased");
    assert_int_equal(metric("dram_blocks"), 51);
    hx_lease_release(lease);
}

TEST(a_put_that_has_waited_takes_the_blocks_before_anothers_lease)
{
    hx_put_options soon_over = {.deadline_ns = 1};
    size_t stored;
    reopen((hx_store_options){.dram_bytes = 20 * bytes_of(SMALL)});
    put_sized(SMALL, 1, 20);
    hx_lease *lease = lease_sized(SMALL, 1, 19);
    assert_fails(try_put_sized(SMALL, 1, 21, soon_over, &stored), HX_BUSY, "leased"); /* but not its own start */
    assert_int_equal(get_sized(SMALL, 1, 20), 20);
    assert_ok(try_put_sized(SMALL, 2, 15, soon_over, &stored));
    assert_int_equal(get_sized(SMALL, 2, 15), 15);
    assert_int_equal(get_sized(SMALL, 1, 20), 4);
    hx_lease_release(lease);
}

TEST(a_long_lease_does_not_shield_ancestors_that_the_disk_has)
{
    enum { FREE = 1024, LEASED = 3000 };
    hx_lease *lease;
    reopen((hx_store_options){.dram_bytes = (FREE + LEASED) * bytes_of(KIB), .disk_bytes = 256 * HX_MIB});
    put_sized(MEDIUM, 1, 1), put_sized(KIB, 1, FREE + LEASED);
    assert_ok(hx_store_flush(store, SOON));
    hx_chain *chain = sized_chain(KIB, 1, FREE + LEASED);
    assert_ok(hx_lease_start(chain, FREE, LEASED, SOON, &lease));
    assert_int_equal(hx_lease_blocks(lease), LEASED);
    assert_ok(hx_lease_wait(lease, SOON, &(size_t){0}));
    assert_ok(try_get_sized(MEDIUM, 1, 1, (hx_range){0}, 0, &(size_t){0}));
    hx_lease_release(lease);
    hx_chain_free(chain);
}

TEST(evicting_many_blocks_for_one_lets_go_of_the_lock)
{
    reopen((hx_store_options){.dram_bytes = 64 * HX_MIB, .lru = true});
    for (uint32_t id = 0; id < 64; id++)
        put_sized(KIB, id, 1024);
    hx_chain *chain = sized_chain(LARGEST, 1, 1);
    hx_put *writing = start_put(chain);
    uint64_t holds = hx_chain_lock(chain)->counters.holds;
    assert_ok(hx_put_append(writing, "a", 1));
    assert_true(hx_chain_lock(chain)->counters.holds > holds + 1);
    assert_int_equal(metric("dram_evicted_blocks"), 64 * 1024);
    hx_put_abort(writing);
    hx_chain_free(chain);
}

static shape shape_of(uint32_t id)
{
    return (shape){1, 1 + (uint32_t)(hx_mix(id) % 12), 200 + 23 * (uint32_t)(hx_mix(~id) % 16)};
}

/* CHURN_ROUNDS makes it longer. */
TEST(churn_does_not_grind_blocks_down)
{
    enum { PUTS = 4000 };
    const char *setting = getenv("CHURN_ROUNDS");
    size_t rounds = setting ? strtoul(setting, NULL, 10) : 5, ranges = 0;
    uint64_t seed = 1;
    bool paged;
    reopen((hx_store_options){.dram_bytes = 4 * HX_MIB, .lru = true});
    for (uint32_t id = 0; id < rounds * PUTS; id++) {
        /* Reuse makes blocks leave in another order than they came. */
        uint32_t reused = id - (uint32_t)(test_random(&seed) % HX_MIN(id + 1, 300));
        shape size = shape_of(id);
        get_sized(shape_of(reused), reused, 1);
        put_sized(size, id, 1);
        assert_int_equal(get_sized(size, id, 1), 1);
        ranges = (id % PUTS ? ranges : 0) + ranges_of(size, id, &paged);
        require(id % PUTS < PUTS - 1 || ranges < (size_t)4 * PUTS, "%zu ranges a block after %u puts", ranges / PUTS,
                id);
        require(id < PUTS || metric("dram_used_bytes") > 4 * HX_MIB / 16 * 15, "too much is left idle");
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        STORE_TEST(a_put_evicts_at_most_twice_its_size),
        STORE_TEST(a_block_is_one_range_with_no_waste_while_that_is_free),
        STORE_TEST(a_block_fits_between_pins_of_a_few_bytes),
        STORE_TEST(an_unaligned_block_fits_between_pins),
        STORE_TEST(a_block_of_pages_fits_between_pins),
        STORE_TEST(a_block_fits_between_pins_with_the_dram_tier_off),
        STORE_TEST(a_block_of_pages_gets_pages_among_blocks_that_are_not),
        STORE_TEST(a_put_that_pins_keep_out_evicts_nothing),
        STORE_TEST(a_put_that_has_waited_takes_the_blocks_before_anothers_lease),
        STORE_TEST(a_long_lease_does_not_shield_ancestors_that_the_disk_has),
        STORE_TEST(evicting_many_blocks_for_one_lets_go_of_the_lock),
        STORE_TEST(churn_does_not_grind_blocks_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
