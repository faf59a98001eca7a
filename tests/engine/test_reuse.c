/* A hit never changes the answer: `engine_reuse cpu|cuda MODEL_DIR`. test_generate.py gives it the tiny models. */
#include "tests/engine/rig.h"
#include "tests/support/sized_blocks.h"

#include <stdio.h>

enum { MAX_PROMPT = 600, GENERATED = 3 };

static void check_every_tier(size_t length)
{
    char salt[32];
    snprintf(salt, sizeof salt, "%zu", length);
    answer cold = ask(length, GENERATED, salt);
    assert_int_equal(cold.outcome.cached_tokens, 0);
    for (hx_tier level = HX_DEVICE; level < HX_TIERS; level++) {
        evict_above(level);
        expect_same(&cold, length, salt, level, HX_MIN(length / BLOCK * BLOCK, length - 1));
    }
    free(cold.logits);
}

TEST(every_tier_gives_the_same_logits_at_every_boundary)
{
    static const hx_layout cpu_layouts[] = {{1, 1}, {2, 1}, {1, 2}, {3, 1}, {1, 3}, {2, 2},
                                            {5, 1}, {2, 3}, {7, 1}, {8, 1}, {4, 2}};
    static const hx_layout gpu_layouts[] = {{1, 1}, {2, 2}}; /* which may be emulated, and slow */
    for (size_t i = 0; i < (on_cpu ? HX_COUNT(cpu_layouts) : HX_COUNT(gpu_layouts)); i++) {
        hx_layout layout = on_cpu ? cpu_layouts[i] : gpu_layouts[i];
        if (layout.tpa > config.kv_heads)
            continue;
        close_engine();
        assert_ok(hx_dir_remove(data_dir.text));
        open_engine(layout, 50, 0, (hx_store_options){0});
        check_every_tier(1);
        for (size_t blocks = 1; blocks <= 2 * (size_t)layout.kvp;
             blocks += blocks < layout.kvp ? layout.kvp - 1 : layout.kvp)
            for (size_t length = blocks * BLOCK - 1; length <= blocks * BLOCK + 1; length++)
                check_every_tier(length);
    }
}

TEST(chunks_and_threads_change_nothing)
{
    static const uint32_t chunks[] = {600, 257, 33, 7, 1};
    size_t variants = on_cpu ? HX_COUNT(chunks) : 2;
    for (uint32_t kvp = 1; kvp <= 2; kvp++) {
        answer first = {0};
        for (uint32_t i = 0; i < variants; i++) {
            char salt[32];
            snprintf(salt, sizeof salt, "%u %u", kvp, i);
            open_engine((hx_layout){kvp, 1}, chunks[i], 1 + i, (hx_store_options){0});
            if (i == 0)
                first = ask(MAX_PROMPT, GENERATED, salt);
            else
                expect_same(&first, MAX_PROMPT, salt, HX_DEVICE, 0);
        }
        free(first.logits);
    }
}

TEST(generated_tokens_are_cached_for_the_next_turn)
{
    open_engine((hx_layout){2, 1}, 64, 0, (hx_store_options){0});
    answer turn = ask(20, MAX_GENERATED, "chat");
    memcpy(prompt + 20, turn.tokens, sizeof turn.tokens);
    answer cold = ask(70, GENERATED, "another chat");
    evict_above(HX_DISK);
    expect_same(&cold, 70, "chat", HX_DISK, 48);
    free(turn.logits);
    free(cold.logits);
}

/* Every tier is barely large enough for one request. */
TEST(random_requests_under_pressure_never_fail_or_differ)
{
    enum { LENGTHS = 6, STEP = 19, LONGEST = LENGTHS * STEP + MAX_GENERATED };
    hx_layout layout = {2, 1};
    uint64_t seed = 1, context_bytes = hx_sequence_device_bytes(&spec, (hx_layout){1, 1}, LONGEST);
    answer cold[LENGTHS];
    open_engine(layout, 48, 0,
                (hx_store_options){.device_bytes = hx_sequence_device_bytes(&spec, layout, LONGEST),
                                   .dram_bytes = context_bytes,
                                   .disk_bytes = HX_MIB});
    for (size_t i = 0; i < LENGTHS; i++)
        cold[i] = ask((i + 1) * STEP, MAX_GENERATED, (char[]){(char)('0' + i), '\0'});
    for (int round = 0; round < (hx_gpu_uses_host_memory(gpu) ? 300 : 5); round++) {
        size_t i = test_random(&seed) % LENGTHS, deleted;
        const char salt[] = {(char)('a' + test_random(&seed) % 9 / 4), '\0'};
        answer warm = ask((i + 1) * STEP, MAX_GENERATED, salt);
        assert_same_logits(warm.logits, cold[i].logits, MAX_GENERATED);
        free(warm.logits);
        if (test_random(&seed) % 4)
            continue;
        hx_chain *chain; /* leaves a gap */
        assert_ok(hx_chain_create(store, HX_DEFAULT_TENANT, "model", prompt, (i + 1) * BLOCK, salt, 1, &chain));
        assert_ok(hx_chain_delete(chain, i, false, SOON, &deleted));
        hx_chain_free(chain);
    }
    for (size_t i = 0; i < LENGTHS; i++)
        free(cold[i].logits);
}

TEST(the_rest_of_a_batch_changes_nothing)
{
    static const uint32_t lengths[BATCH] = {40, 1, 17};
    hx_step_item items[BATCH];
    answer alone[BATCH];
    open_engine((hx_layout){2, 1}, 64, 0, (hx_store_options){0});
    for (size_t i = 0; i < BATCH; i++) {
        hx_chain *chain;
        alone[i] = ask(lengths[i], 2, "alone");
        assert_ok(hx_chain_create(store, HX_DEFAULT_TENANT, "model", prompt, lengths[i], &i, sizeof i, &chain));
        items[i] = (hx_step_item){.tokens = {0, lengths[i]}, .output = HX_BEST_TOKEN_AND_LOGITS};
        assert_ok(hx_sequence_open(chain, &items[i].sequence));
        assert_ok(hx_sequence_reserve(items[i].sequence, lengths[i] + 1, SOON));
    }
    for (size_t step = 0; step < 2; step++) {
        assert_ok(hx_forward_step(forward, items, BATCH, 60000));
        for (size_t i = 0; i < BATCH; i++) {
            assert_same_logits(items[i].logits, alone[i].logits + step * config.vocab, 1);
            hx_sequence_commit(items[i].sequence, lengths[i] + step);
            assert_ok(hx_sequence_append(items[i].sequence, alone[i].tokens[step]));
            items[i].tokens = (hx_range){lengths[i], 1};
        }
    }
    for (size_t i = 0; i < BATCH; i++) {
        hx_sequence_close(items[i].sequence);
        free(alone[i].logits);
    }
}

TEST(a_failing_or_stalled_disk_costs_a_recompute)
{
    hx_layout layout = {2, 1};
    uint64_t no_room_to_spare = hx_sequence_device_bytes(&spec, layout, 100 + GENERATED);
    store_timeout_ms = 200;
    open_engine(layout, 64, 0, (hx_store_options){.no_io_uring = true, .device_bytes = no_room_to_spare});
    answer cold = ask(100, GENERATED, "");
    for (io_fault fault = IO_FAILS; fault <= IO_STALLS; fault++) {
        evict_above(HX_DISK);
        free(ask(33, 1, "").logits); /* two blocks come back to DRAM, and stay good */
        evict_above(HX_DRAM);
        block_reads = fault;
        expect_same(&cold, 100, "", HX_DRAM, 32);
        block_reads = IO_WORKS;
    }
    free(cold.logits);
}

TEST(a_coherent_host_attends_over_dram_in_place)
{
    hx_layout layout = {2, 1};
    open_engine(layout, 64, 0, (hx_store_options){0});
    if (!hx_gpu_is_coherent(gpu)) {
        print_message("skipped: this device's link to the host is not coherent\n");
        skip();
    }
    answer cold = ask(200, GENERATED, "");
    open_engine(layout, 64, 0,
                (hx_store_options){.attend_in_dram = true, .device_bytes = hx_sequence_device_bytes(&spec, layout, 1)});
    expect_same(&cold, 200, "", HX_DISK, 192);
    expect_same(&cold, 200, "", HX_DRAM, 192);
    assert_int_equal(metric("device_blocks"), 0);

    /* Between pins no block is one range, so they are streamed. */
    enum { PINS = 4 * HX_MIB / 1280 / 2 };
    static hx_lease *pins[PINS];
    const shape gap = {1, 1, 320};
    evict_above(HX_DISK);
    put_sized(gap, 1, 2 * (size_t)PINS);
    assert_ok(hx_store_flush(store, SOON));
    for (size_t i = 0; i < PINS; i++)
        pins[i] = lease_sized(gap, 1, 2 * i);
    hx_chain *chain = sized_chain(gap, 1, 2 * (size_t)PINS);
    assert_ok(hx_chain_delete(chain, 0, false, SOON, &(size_t){0}));
    hx_chain_free(chain);
    expect_same(&cold, 200, "", HX_DISK, 192);
    expect_same(&cold, 200, "", HX_DRAM, 192);
    for (size_t i = 0; i < PINS; i++)
        hx_lease_release(pins[i]);
    free(cold.logits);
}

int main(int argc, char **argv)
{
    if (!read_arguments(argc, argv))
        return 2;
    const struct CMUnitTest tests[] = {
        ENGINE_TEST(every_tier_gives_the_same_logits_at_every_boundary),
        ENGINE_TEST(chunks_and_threads_change_nothing),
        ENGINE_TEST(generated_tokens_are_cached_for_the_next_turn),
        ENGINE_TEST(random_requests_under_pressure_never_fail_or_differ),
        ENGINE_TEST(the_rest_of_a_batch_changes_nothing),
        ENGINE_TEST(a_failing_or_stalled_disk_costs_a_recompute),
        ENGINE_TEST(a_coherent_host_attends_over_dram_in_place),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
