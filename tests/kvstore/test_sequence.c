/* The device tier, as the engine uses it, and every way into the store at once. */
#include "gpu/gpu.h"
#include "kvstore/transfer/sequence.h"
#include "tests/support/faulty_io.h"
#include "tests/support/test_store.h"

enum { TOKENS = HX_DEFAULT_BLOCK_TOKENS };

static hx_gpu *gpu;
static hx_layout layout;

static int close_devices(void **state)
{
    int failed = store_test_teardown(state);
    hx_gpu_close(gpu);
    gpu = NULL;
    return failed;
}

/* CPU devices, whose memory a test may touch. They are spread over two NUMA nodes, which need not exist. */
static void open_layout(hx_layout chosen, size_t device_blocks, hx_store_options options)
{
    hx_place places[HX_MAX_DEVICES];
    close_store();
    hx_gpu_close(gpu);
    for (uint32_t i = 0; i < HX_MAX_DEVICES; i++)
        places[i] = (hx_place){0, (int)(i / 2 % 2)};
    assert_ok(hx_gpu_open(&(hx_gpu_options){"cpu", chosen.kvp * chosen.tpa, .places = places}, &gpu));
    options.gpu = gpu;
    options.layout = layout = chosen;
    options.device_bytes = hx_sequence_device_bytes(&test_spec, layout, device_blocks * TOKENS);
    reopen(options);
}

/* Copies a block into its shards, or checks that they hold it. */
static void visit_shards(hx_sequence *sequence, context which, size_t depth, bool write)
{
    char block[BLOCK_BYTES];
    fill_block(which, depth, block);
    for (uint32_t rank = 0; rank < layout.tpa; rank++) {
        hx_range heads = hx_split(KV_HEADS, layout.tpa, rank);
        size_t bytes = (size_t)heads.count * HEAD_BYTES;
        for (size_t layer = 0; layer < LAYERS; layer++) {
            char *shard = (char *)hx_sequence_block_memory(sequence, depth, rank) + layer * bytes;
            const char *expected = block + (layer * KV_HEADS + heads.first) * HEAD_BYTES;
            if (write)
                memcpy(shard, expected, bytes);
            require(!memcmp(shard, expected, bytes), "wrong bytes in block %zu on TPA rank %u", depth, rank);
        }
    }
}

/* Does what the engine would: checks the cached prefix, and "computes" the rest. */
static hx_status try_run(context which, hx_match *match_out, hx_sequence **sequence_out)
{
    assert_ok(hx_sequence_open(chain_of(which), sequence_out));
    HX_TRY(hx_sequence_load(*sequence_out, SOON));
    hx_sequence_rewind(*sequence_out, SOON); /* waits for the loads */
    *match_out = hx_sequence_match(*sequence_out);
    HX_TRY(hx_sequence_reserve(*sequence_out, which.blocks * TOKENS, hx_deadline_in_ms(200)));
    for (size_t depth = 0; depth < which.blocks; depth++)
        visit_shards(*sequence_out, which, depth, depth >= match_out->blocks);
    hx_sequence_commit(*sequence_out, which.blocks * TOKENS);
    return HX_OK;
}

static hx_match run(context which)
{
    hx_match match;
    hx_sequence *sequence;
    assert_ok(try_run(which, &match, &sequence));
    hx_sequence_close(sequence);
    return match;
}

TEST(what_one_layout_wrote_every_other_reads)
{
    static const hx_layout layouts[] = {{1, 1}, {2, 1}, {1, 2}, {1, 3}, {2, 2}, {5, 1}, {2, 3}, {7, 1}, {4, 2}};
    hx_store_options options = {.dram_bytes = 4 * HX_MIB, .disk_bytes = 8 * HX_MIB};
    for (uint32_t pass = 0; pass < 2; pass++) {
        for (uint32_t i = 0; i < HX_COUNT(layouts); i++) {
            open_layout(layouts[i], 17, options);
            for (uint32_t writer = 0; writer < (pass ? HX_COUNT(layouts) : i); writer++)
                assert_int_equal(run((context){writer, 9 + writer}).blocks_at[HX_DISK], 9 + writer);
            assert_int_equal(run((context){i, 9 + i}).blocks, pass ? 9 + i : 0);
            assert_int_equal(get((context){i, 9 + i}), 9 + i);
        }
    }
}

TEST(blocks_come_from_the_fastest_tier_that_has_them)
{
    context which = {1, 12};
    open_layout((hx_layout){2, 2}, 12,
                (hx_store_options){.dram_bytes = 8 * (uint64_t)BLOCK_BYTES, .disk_bytes = 2 * HX_MIB});
    run(which);
    assert_int_equal(run(which).blocks_at[HX_DEVICE], 12);
    assert_ok(hx_store_flush(store, SOON));
    hx_store_evict_all(store, HX_DEVICE);
    run((context){1, 2});
    hx_match match = run(which);
    assert_int_equal(match.blocks_at[HX_DEVICE], 2);
    assert_int_equal(match.blocks_at[HX_DRAM], 6);
    assert_int_equal(match.blocks_at[HX_DISK], 4);
}

TEST(a_context_on_the_devices_passes_through_a_small_dram)
{
    open_layout((hx_layout){1, 1}, 30, (hx_store_options){.dram_bytes = 4 * (uint64_t)BLOCK_BYTES});
    run((context){1, 30});
    assert_int_equal(get((context){1, 30}), 30);
}

TEST(the_devices_alone_serve_puts_and_gets)
{
    open_layout((hx_layout){2, 3}, 10, (hx_store_options){0});
    assert_int_equal(put((context){1, 14}), 10);
    assert_int_equal(get((context){1, 14}), 10);
    assert_ok(hx_store_flush(store, SOON)); /* the last copies may still be on their way to the devices */
    assert_int_equal(run((context){1, 10}).blocks_at[HX_DEVICE], 10);
}

TEST(a_gap_is_recomputed_in_the_room_of_the_blocks_after_it)
{
    open_layout((hx_layout){1, 1}, 12, (hx_store_options){0});
    run((context){1, 12});
    delete_from((context){1, 3}, 2);
    assert_int_equal(run((context){1, 12}).blocks, 2);
    assert_int_equal(get((context){1, 12}), 12);
}

TEST(a_reservation_takes_all_its_blocks_or_none)
{
    hx_match match;
    hx_sequence *first, *second;
    open_layout((hx_layout){2, 1}, 10, (hx_store_options){0});
    assert_ok(try_run((context){1, 6}, &match, &first));
    assert_fails(try_run((context){2, 5}, &match, &second), HX_BUSY, "all of the device tier is leased");
    assert_int_equal(metric("pinned_blocks"), 6);
    assert_fails(hx_sequence_reserve(second, 11 * (size_t)TOKENS, SOON), HX_NO_SPACE, "--device-mem");
    hx_sequence_close(first);
    assert_ok(hx_sequence_reserve(second, 5 * (size_t)TOKENS, SOON));
    assert_int_equal(cached((context){2, 5}), 0); /* private until committed */
    hx_sequence_close(second);
    assert_int_equal(cached((context){1, 6}), 4);
}

TEST(a_stalled_disk_drops_the_deepest_writes_and_holds_nobody_up)
{
    hx_store_options options = {
        .disk_bytes = 8 * HX_MIB, .no_io_uring = true, .dirty_bytes = 6 * (uint64_t)BLOCK_BYTES};
    open_layout((hx_layout){1, 1}, 20, options);
    block_writes = IO_STALLS;
    run((context){1, 20});
    assert_int_equal(metric("dropped_writes"), 14);
    run((context){2, 14});
    block_writes = IO_WORKS;
    open_layout((hx_layout){1, 1}, 20, options);
    assert_int_equal(get((context){1, 20}), 6);

    block_writes = IO_STALLS;
    for (uint32_t id = 3; id < 6; id++) /* each needs the room of the blocks that are stuck */
        run((context){id, 20});
    block_writes = IO_WORKS;
    assert_int_equal(put_durably((context){3, 20}), 20);
}

static void hang(void *gate, hx_status status)
{
    (void)status;
    pthread_mutex_lock(gate);
    pthread_mutex_unlock(gate);
}

/* As a hang does: a wait on them times out. */
static void fail_devices(void)
{
    static pthread_mutex_t gate = PTHREAD_MUTEX_INITIALIZER;
    hx_stream *stream;
    hx_event *done;
    assert_ok(hx_stream_open(gpu, 0, HX_TRANSFER_STREAM, &stream));
    assert_ok(hx_event_open(gpu, 0, &done));
    pthread_mutex_lock(&gate);
    assert_ok(hx_stream_notify(stream, hang, &gate));
    assert_ok(hx_stream_record(stream, done));
    assert_fails(hx_event_wait(done, hx_now_ns()), HX_TIMEOUT, "out of use");
    pthread_mutex_unlock(&gate);
    hx_stream_close(stream);
    hx_event_close(done);
}

TEST(memory_that_a_hung_device_may_write_is_never_reused)
{
    hx_put_result result;
    open_layout((hx_layout){1, 1}, 10,
                (hx_store_options){.dram_bytes = 10 * (uint64_t)BLOCK_BYTES, .disk_bytes = 2 * HX_MIB});
    fail_devices();
    run((context){1, 4});
    assert_ok(hx_store_flush(store, SOON));
    assert_int_equal(metric("dram_blocks") + metric("disk_blocks"), 0);
    assert_int_equal(put((context){2, 10}), 6);
    assert_int_equal(get((context){2, 10}), 6);
    assert_fails(try_put((context){2, 6}, (hx_put_options){.durable = true}, &result), HX_IO, "restart");
}

static void *churn(void *argument)
{
    uint64_t seed = *(uint64_t *)argument;
    for (int i = 0; i < 400; i++) {
        uint32_t id = (uint32_t)(test_random(&seed) % 24), action = (uint32_t)(test_random(&seed) % 10);
        context which = {id, 1 + test_random(&seed) % 20, .family = 100 + id % 3, .shared = 3};
        hx_put_result result;
        hx_status status = HX_OK;
        if (action < 3) {
            status = try_put(which, (hx_put_options){.durable = action == 0}, &result);
        } else if (action < 6) {
            status = try_get(which, &result.stored_blocks);
        } else if (action < 9) {
            hx_match match;
            hx_sequence *sequence;
            status = try_run(which, &match, &sequence);
            hx_sequence_close(sequence);
        } else {
            delete_from(which, test_random(&seed) % 8);
        }
        require(status == HX_OK || status == HX_BUSY || status == HX_NO_SPACE, "%s", hx_last_error());
    }
    return NULL;
}

TEST(racing_callers_under_pressure_never_see_a_wrong_byte)
{
    for (uint64_t dram_blocks = 0; dram_blocks <= 48; dram_blocks += 48) {
        pthread_t threads[4];
        uint64_t seeds[] = {1, 2, 3, 4};
        open_layout((hx_layout){2, 2}, 50,
                    (hx_store_options){.dram_bytes = dram_blocks * BLOCK_BYTES, .disk_bytes = 2 * HX_MIB});
        for (size_t i = 0; i < HX_COUNT(threads); i++)
            assert_int_equal(pthread_create(&threads[i], NULL, churn, &seeds[i]), 0);
        for (size_t i = 0; i < HX_COUNT(threads); i++)
            pthread_join(threads[i], NULL);
        assert_true(metric("disk_hit_blocks") > 0 && metric("device_hit_blocks") > 0 &&
                    metric("disk_evicted_blocks") > 0);
        assert_int_equal(metric("corrupt_blocks") + metric("disk_errors"), 0);
    }
}

#define DEVICE_TEST(name) cmocka_unit_test_setup_teardown(name, store_test_setup, close_devices)

int main(void)
{
    const struct CMUnitTest tests[] = {
        DEVICE_TEST(what_one_layout_wrote_every_other_reads),
        DEVICE_TEST(blocks_come_from_the_fastest_tier_that_has_them),
        DEVICE_TEST(a_context_on_the_devices_passes_through_a_small_dram),
        DEVICE_TEST(the_devices_alone_serve_puts_and_gets),
        DEVICE_TEST(a_gap_is_recomputed_in_the_room_of_the_blocks_after_it),
        DEVICE_TEST(a_reservation_takes_all_its_blocks_or_none),
        DEVICE_TEST(a_stalled_disk_drops_the_deepest_writes_and_holds_nobody_up),
        DEVICE_TEST(memory_that_a_hung_device_may_write_is_never_reused),
        DEVICE_TEST(racing_callers_under_pressure_never_see_a_wrong_byte),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
