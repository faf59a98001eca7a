/* Walks over long contexts on disk: windows, single layers and prefetches. */
#include "kvstore/read_cursor.h"
#include "tests/support/faulty_io.h"
#include "tests/support/test_store.h"

static const context LONG = {1, 700};

static void start_on_disk(uint64_t dram_bytes)
{
    hx_store_options options = {.dram_bytes = 16 * HX_MIB, .disk_bytes = 32 * HX_MIB, .no_io_uring = true};
    reopen(options);
    put(LONG);
    options.dram_bytes = dram_bytes;
    reopen(options);
}

/* Checks each layer as soon as it has arrived. */
static size_t walk(hx_range layers)
{
    hx_chain *chain = chain_of(LONG);
    uint32_t done = 0;
    hx_chain_begin_get(chain, (hx_range){0, (uint32_t)LONG.blocks}, &(hx_slice){layers, {0, KV_HEADS}});
    for (size_t ready = 1; ready; done += (uint32_t)ready) {
        hx_lease *lease;
        assert_ok(hx_lease_start_window(chain, (hx_range){done, UINT32_MAX}, layers, SOON, &lease));
        for (uint32_t layer = layers.first; layer < layers.first + layers.count; layer++) {
            assert_ok(hx_lease_wait_layer(lease, layer, SOON, &ready));
            for (size_t i = 0; i < ready; i++) {
                char expected[LAYERS][BLOCK_BYTES / LAYERS];
                fill_block(LONG, done + i, expected);
                require(
                    !memcmp(joined(hx_lease_layers(lease, i, (hx_range){layer, 1})), expected[layer], sizeof *expected),
                    "wrong bytes in layer %u of block %zu", layer, done + i);
            }
        }
        for (size_t i = 0; i < ready; i++) {
            char expected[LAYERS][KV_HEADS][HEAD_BYTES], last_head[HEAD_BYTES];
            fill_block(LONG, done + i, expected);
            read_slice(lease, i, &test_spec, (hx_slice){{layers.first, 1}, {KV_HEADS - 1, 1}}, last_head);
            assert_memory_equal(last_head, expected[layers.first][KV_HEADS - 1], HEAD_BYTES);
        }
        hx_lease_release(lease);
    }
    hx_chain_free(chain);
    return done;
}

TEST(layer_by_layer_a_context_is_read_about_once_whatever_the_dram)
{
    static const uint64_t dram_bytes[] = {0, HX_MIB, 16 * HX_MIB};
    for (size_t i = 0; i < HX_COUNT(dram_bytes); i++) {
        start_on_disk(dram_bytes[i]);
        for (uint32_t layer = 0; layer < LAYERS; layer++)
            assert_int_equal(walk((hx_range){layer, 1}), LONG.blocks);
        assert_in_range(metric("disk_read_bytes"), LONG.blocks * BLOCK_BYTES, LONG.blocks * BLOCK_BYTES * 11 / 10);
        assert_int_equal(metric("disk_hit_blocks"), LONG.blocks);
        assert_int_equal(metric("dram_used_bytes"), 0);
    }
}

TEST(some_layers_come_from_whichever_tier_has_each_block)
{
    start_on_disk(16 * HX_MIB);
    get((context){1, 90});
    assert_int_equal(walk((hx_range){1, 2}), LONG.blocks);
    assert_int_equal(walk((hx_range){0, LAYERS}), LONG.blocks);
    assert_int_equal(metric("dram_blocks"), LONG.blocks);
}

static hx_match prefetch(hx_range blocks)
{
    hx_match match;
    hx_chain *chain = chain_of(LONG);
    assert_ok(hx_chain_prefetch(chain, blocks, &match));
    hx_chain_free(chain);
    return match;
}

TEST(a_prefetch_returns_at_once_and_a_get_shares_its_reads)
{
    start_on_disk(16 * HX_MIB);
    block_reads = IO_STALLS;
    assert_int_equal(prefetch((hx_range){0, UINT32_MAX}).blocks_at[HX_DISK], LONG.blocks);
    block_reads = IO_WORKS;
    assert_int_equal(metric("disk_hit_blocks"), 0);
    assert_int_equal(get(LONG), LONG.blocks);
    assert_in_range(metric("disk_read_bytes"), LONG.blocks * BLOCK_BYTES, LONG.blocks * BLOCK_BYTES * 11 / 10);
    assert_int_equal(prefetch((hx_range){10, 20}).blocks_at[HX_DRAM], 20);
}

TEST(a_prefetch_larger_than_dram_keeps_its_start_and_leaves_room_for_gets)
{
    start_on_disk(200 * (uint64_t)BLOCK_BYTES);
    put_durably((context){2, 10});
    block_reads = IO_STALLS;
    assert_int_equal(prefetch((hx_range){0, UINT32_MAX}).blocks, 150);
    assert_int_equal(get((context){2, 10}), 10);
    block_reads = IO_WORKS;
    assert_ok(hx_store_flush(store, SOON));
    assert_int_equal(prefetch((hx_range){0, 150}).blocks_at[HX_DRAM], 150);
}

TEST(a_write_backlog_leaves_room_for_gets)
{
    hx_put_result result;
    start_on_disk(200 * (uint64_t)BLOCK_BYTES);
    block_writes = IO_STALLS;
    assert_fails(try_put((context){2, 400}, (hx_put_options){.deadline_ns = hx_deadline_in_ms(300)}, &result),
                 HX_TIMEOUT, "disk");
    assert_int_equal(get(LONG), LONG.blocks);
    block_writes = IO_WORKS;
}

static bool is_skipped(void *unused, size_t block)
{
    (void)unused;
    return block % 100 >= 90;
}

/* Checks one pass, and returns how many blocks it had. */
static size_t read_pass(hx_read_cursor *cursor, uint32_t layer)
{
    size_t total = 0;
    for (hx_read_window window;; hx_lease_release(window.lease), --*cursor->options.leases) {
        size_t ready;
        assert_ok(hx_read_cursor_next(cursor, layer, SOON, &window));
        if (!window.lease)
            return total;
        assert_in_range(*cursor->options.leases, 1, cursor->options.windows);
        assert_in_range(window.blocks.count, 1, cursor->options.max_window_blocks);
        assert_ok(hx_read_cursor_wait(cursor, &window, layer, SOON, &ready));
        for (size_t i = 0; i < ready; i++, total++) {
            char expected[LAYERS][BLOCK_BYTES / LAYERS];
            assert_false(is_skipped(NULL, window.blocks.first + i));
            fill_block(LONG, window.blocks.first + i, expected);
            assert_memory_equal(joined(hx_lease_layers(window.lease, i, (hx_range){layer, 1})), expected[layer],
                                sizeof *expected);
        }
    }
}

TEST(a_cursor_makes_a_pass_for_each_layer_up_to_the_first_miss)
{
    start_on_disk(HX_MIB);
    delete_from(LONG, 650);
    hx_chain *chain = chain_of(LONG);
    hx_counter leases = 0;
    hx_read_options options = {chain,        {0, (uint32_t)LONG.blocks}, {0, LAYERS},         .pass_layers = 1,
                               .windows = 3, .max_window_blocks = 40,    .skips = is_skipped, .leases = &leases};
    hx_read_cursor cursor;
    hx_read_cursor_start(&cursor, &options);
    for (uint32_t layer = 0; layer + 1 < LAYERS; layer++)
        assert_int_equal(read_pass(&cursor, layer), 650 - 6 * 10);
    assert_true(hx_read_cursor_blocks_ahead(&cursor) > 0); /* of the last layer */
    hx_read_cursor_end(&cursor);
    assert_int_equal(leases, 0);
    hx_chain_free(chain);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        STORE_TEST(layer_by_layer_a_context_is_read_about_once_whatever_the_dram),
        STORE_TEST(some_layers_come_from_whichever_tier_has_each_block),
        STORE_TEST(a_prefetch_returns_at_once_and_a_get_shares_its_reads),
        STORE_TEST(a_prefetch_larger_than_dram_keeps_its_start_and_leaves_room_for_gets),
        STORE_TEST(a_write_backlog_leaves_room_for_gets),
        STORE_TEST(a_cursor_makes_a_pass_for_each_layer_up_to_the_first_miss),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
