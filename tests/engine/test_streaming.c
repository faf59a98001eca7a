/* A context that is larger than device memory gives the logits of one that fits. */
#include "tests/engine/rig.h"

#include <stdio.h>

enum { LENGTH = 1100, GENERATED = 3 };

static hx_store_options with_room_for(hx_layout layout, size_t global_tokens, hx_store_options options)
{
    options.device_bytes = hx_sequence_device_bytes(&spec, layout, global_tokens);
    return options;
}

static answer ask_resident(hx_layout layout, size_t prompt_tokens, size_t max_tokens)
{
    open_engine(layout, 128, 0,
                with_room_for(layout, prompt_tokens + max_tokens,
                              (hx_store_options){.dram_bytes = TIER_OFF, .disk_bytes = TIER_OFF}));
    return ask(prompt_tokens, max_tokens, "");
}

static void expect_streamed(const answer *resident, size_t prompt_tokens, const char *salt, size_t reused)
{
    uint64_t recomputed = hx_metrics_get(hx_scheduler_metrics(scheduler), "engine_recomputed_tokens");
    answer streamed = ask(prompt_tokens, resident->count, salt);
    assert_int_equal(streamed.outcome.cached_tokens, reused);
    assert_same_logits(streamed.logits, resident->logits, resident->count);
    assert_int_equal(hx_metrics_get(hx_scheduler_metrics(scheduler), "engine_recomputed_tokens"), recomputed);
    assert_true(metric("device_used_bytes") <= metric("device_capacity_bytes"));
    free(streamed.logits);
}

TEST(a_quarter_of_the_kv_on_the_devices_changes_nothing)
{
    const hx_layout layouts[] = {{2, HX_MIN(config.kv_heads, 2)}, {1, 1}, {3, 1}};
    const hx_store_options below[] = {
        {.dram_bytes = 10 * hx_spec_block_bytes(&spec)}, {.disk_bytes = TIER_OFF}, {.dram_bytes = TIER_OFF}};
    size_t length = on_cpu ? LENGTH : LENGTH / 2;
    for (size_t i = 0; i < (on_cpu ? HX_COUNT(layouts) : 1); i++) {
        answer resident = ask_resident(layouts[i], length, GENERATED);
        for (size_t j = 0; j < (on_cpu ? HX_COUNT(below) : 1); j++) {
            char salt[16];
            snprintf(salt, sizeof salt, "%zu %zu", i, j);
            open_engine(layouts[i], 100, 0, with_room_for(layouts[i], length / 4, below[j]));
            expect_streamed(&resident, length, salt, 0);
            evict_above(HX_DRAM);
            expect_streamed(&resident, length, salt, length / BLOCK * BLOCK);
        }
        free(resident.logits);
    }
}

TEST(every_length_around_a_window_and_the_end_of_device_memory)
{
    static const size_t lengths[] = {30, 31, 32, 33, 255, 256, 257, 511, 512, 513};
    hx_layout layout = {2, 1};
    for (size_t i = 0; i < HX_COUNT(lengths); i++) {
        answer resident = ask_resident(layout, lengths[i], BLOCK + 2);
        open_engine(layout, 64, 0,
                    with_room_for(layout, 2 * (size_t)BLOCK, (hx_store_options){.disk_bytes = TIER_OFF}));
        expect_streamed(&resident, lengths[i], "", 0);
        expect_streamed(&resident, lengths[i], "", HX_MIN(lengths[i] / BLOCK * BLOCK, lengths[i] - 1));
        free(resident.logits);
    }
}

TEST(what_dram_cannot_hold_in_place_streams)
{
    hx_layout layout = {2, 1};
    answer resident = ask_resident(layout, 600, GENERATED);
    hx_store_options options = {.dram_bytes = 16 * hx_spec_block_bytes(&spec), .attend_in_dram = true};
    open_engine(layout, 64, 0, with_room_for(layout, 96, options));
    expect_streamed(&resident, 600, "", 0);
    evict_above(HX_DISK);
    expect_streamed(&resident, 600, "", 592);
    free(resident.logits);
}

static bool delete_the_middle(void *user, const hx_choice *choice, const float *logits)
{
    answer *result = user;
    memcpy(result->logits + result->count * config.vocab, logits, config.vocab * sizeof *logits);
    result->tokens[result->count++] = choice->chosen.token;
    hx_chain *chain;
    size_t deleted;
    if (result->count > 1 || hx_chain_create(store, HX_DEFAULT_TENANT, "model", prompt, 400, "", 0, &chain) != HX_OK)
        return true;
    hx_status status = hx_chain_delete(chain, 20, false, SOON, &deleted);
    hx_chain_free(chain);
    return status == HX_OK;
}

TEST(blocks_that_vanish_in_mid_answer_are_recomputed)
{
    hx_layout layout = {1, 1};
    answer resident = ask_resident(layout, 600, GENERATED), streamed;
    open_engine(layout, 64, 0, with_room_for(layout, 150, (hx_store_options){0}));
    hx_request request = request_for(600, GENERATED, "", &streamed);
    request.on_token = delete_the_middle;
    assert_ok(hx_generate(scheduler, &request, &streamed.outcome));
    assert_same_logits(streamed.logits, resident.logits, GENERATED);
    assert_int_equal(hx_metrics_get(hx_scheduler_metrics(scheduler), "engine_recomputed_tokens"), 600 - 20 * BLOCK);
    free(streamed.logits);
    free(resident.logits);
}

TEST(a_context_that_no_tier_can_hold_gets_an_error)
{
    hx_layout layout = {1, 1};
    answer result;
    hx_store_options options = {.dram_bytes = 6 * hx_spec_block_bytes(&spec), .disk_bytes = TIER_OFF};
    open_engine(layout, 64, 0, with_room_for(layout, 64, options));
    hx_request request = request_for(200, 1, "", &result);
    assert_fails(hx_generate(scheduler, &request, &result.outcome), HX_NO_SPACE, "to stream them from");
    free(result.logits);
    request = request_for(90, MAX_GENERATED, "", &result);
    assert_fails(hx_generate(scheduler, &request, &result.outcome), HX_NO_SPACE, "raise that, --dram or --disk");
    free(result.logits);
    free(ask(40, 1, "").logits);
}

TEST(a_disk_that_cannot_be_read_gets_an_error_and_no_wrong_answer)
{
    hx_layout layout = {1, 1};
    answer result;
    open_engine(layout, 64, 0,
                with_room_for(layout, 64, (hx_store_options){.dram_bytes = TIER_OFF, .no_io_uring = true}));
    block_reads = IO_FAILS;
    hx_request request = request_for(300, 1, "", &result);
    assert_fails(hx_generate(scheduler, &request, &result.outcome), HX_BUSY, "--device-mem");
    assert_int_equal(result.count, 0);
    free(result.logits);
}

int main(int argc, char **argv)
{
    if (!read_arguments(argc, argv))
        return 2;
    const struct CMUnitTest tests[] = {
        ENGINE_TEST(a_quarter_of_the_kv_on_the_devices_changes_nothing),
        ENGINE_TEST(every_length_around_a_window_and_the_end_of_device_memory),
        ENGINE_TEST(what_dram_cannot_hold_in_place_streams),
        ENGINE_TEST(blocks_that_vanish_in_mid_answer_are_recomputed),
        ENGINE_TEST(a_context_that_no_tier_can_hold_gets_an_error),
        ENGINE_TEST(a_disk_that_cannot_be_read_gets_an_error_and_no_wrong_answer),
    };
    if (!on_cpu) /* which may be emulated, and slow */
        cmocka_set_test_filter("a_quarter*");
    return cmocka_run_group_tests(tests, NULL, NULL);
}
