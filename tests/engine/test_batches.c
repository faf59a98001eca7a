/* What a batch costs on emulated GPUs, in launches and recordings: `engine_batches cuda MODEL_DIR`. */
#include "gpu/gpu.h"
#include "tests/cuda/runtime/counts.h"
#include "tests/engine/rig.h"

#include <dlfcn.h>
#include <math.h>

enum { SEQUENCES = 8, PROMPT = 30, STEPS = 12, RANKS = 2 };

static const char *backend, *model_dir;
static hx_weights *weights;
static hx_forward *pass;
static const hx_emulated_tally *counts;
/* Each has a twin with the same tokens, which always steps alone. */
static hx_step_item items[SEQUENCES], twins[SEQUENCES];

static void open_item(size_t index, const char *salt, hx_step_item *item)
{
    hx_chain *chain;
    uint32_t length = PROMPT - 3 * index;
    *item = (hx_step_item){.tokens = {0, length}, .output = HX_BEST_TOKEN_AND_LOGITS};
    assert_ok(hx_chain_create(store, HX_DEFAULT_TENANT, "model", prompt + index * (PROMPT + STEPS), length, salt,
                              strlen(salt), &chain));
    assert_ok(hx_sequence_open(chain, &item->sequence));
}

static void open_pass(bool hop_b)
{
    hx_layout layout = {RANKS, 1};
    counts = dlsym(RTLD_DEFAULT, "hx_emulated_counts");
    assert_non_null(counts);
    assert_ok(hx_gpu_open(&(hx_gpu_options){.backend = backend, .devices = RANKS}, &gpu));
    reopen((hx_store_options){.gpu = gpu, .layout = layout, .device_bytes = 4 * HX_MIB});
    assert_ok(hx_store_create_namespace(store, "model", &spec, SOON));
    assert_ok(hx_weights_load(gpu, model_dir, &config, layout, 1, &weights));
    hx_forward_options options = {.config = &config,
                                  .weights = weights,
                                  .layout = layout,
                                  .kv_dtype = spec.dtype,
                                  .max_rows = SEQUENCES * PROMPT,
                                  .max_sequences = SEQUENCES,
                                  .no_hop_b = !hop_b,
                                  .hop_b_bytes = 1};
    assert_ok(hx_forward_open(&options, &pass));
    for (size_t i = 0; i < SEQUENCES; i++) {
        open_item(i, "batched", &items[i]);
        open_item(i, "alone", &twins[i]);
    }
}

static void close_pass(void)
{
    for (size_t i = 0; i < SEQUENCES; i++) {
        hx_sequence_close(items[i].sequence);
        hx_sequence_close(twins[i].sequence);
    }
    hx_forward_close(pass);
    hx_weights_free(weights);
    close_store();
    hx_gpu_close(gpu);
}

/* Returns what the step cost. Nothing is committed, so that the store starts no copies of its own. */
static hx_emulated_tally take_step(hx_step_item *first, size_t count)
{
    for (hx_step_item *item = first; item < first + count; item++)
        assert_ok(hx_sequence_reserve(item->sequence, item->tokens.first + item->tokens.count, SOON));
    hx_emulated_tally before = *counts;
    assert_ok(hx_forward_step(pass, first, count, 60000));
    for (hx_step_item *item = first; item < first + count; item++) {
        item->tokens = (hx_range){item->tokens.first + item->tokens.count, 1};
        assert_ok(hx_sequence_append(item->sequence, prompt[item->tokens.first]));
    }
    return (hx_emulated_tally){counts->launches - before.launches, counts->recordings - before.recordings,
                               counts->replays - before.replays};
}

/* Every byte of the blocks of the sequences that sit a step out. */
static uint64_t digest_others(hx_range batch)
{
    size_t bytes = hx_spec_head_bytes(&spec) * config.kv_heads * config.layers;
    uint64_t digest = 0;
    uint8_t *copy;
    hx_stream *stream;
    assert_ok(hx_gpu_host_alloc(gpu, HX_ANY_NODE, bytes, (void **)&copy));
    for (size_t i = 0; i < SEQUENCES; i++) {
        for (size_t block = 0; i - batch.first >= batch.count && block * BLOCK < items[i].tokens.first; block++) {
            assert_ok(hx_stream_open(gpu, block % RANKS, HX_TRANSFER_STREAM, &stream));
            assert_ok(hx_stream_copy(
                stream, &(hx_copy){copy, hx_sequence_block_memory(items[i].sequence, block, 0), bytes}, 1));
            hx_stream_close(stream);
            for (size_t at = 0; at < bytes; at++)
                digest = hx_mix(digest + copy[at] + 1);
        }
    }
    hx_gpu_host_free(gpu, copy, bytes);
    return digest;
}

/* Logits of the wrong tokens or positions differ by several units. */
static hx_emulated_tally check_step(hx_range batch)
{
    uint64_t others = digest_others(batch);
    hx_emulated_tally cost = take_step(items + batch.first, batch.count);
    assert_int_equal(digest_others(batch), others);
    size_t vocab = config.vocab;
    float *together = malloc(batch.count * vocab * sizeof(float));
    assert_non_null(together);
    memcpy(together, items[batch.first].logits, batch.count * vocab * sizeof(float));
    for (size_t i = 0; i < batch.count; i++) {
        take_step(&twins[batch.first + i], 1);
        for (size_t token = 0; token < vocab; token++)
            assert_true(fabsf(together[i * vocab + token] - twins[batch.first + i].logits[token]) <= 0.1F);
    }
    free(together);
    return cost;
}

TEST(launches_do_not_grow_with_the_batch)
{
    open_pass(false);
    take_step(items, 1);
    size_t few = take_step(items, 3).launches;
    assert_true(few > 0);
    assert_int_equal(take_step(items, SEQUENCES).launches, few);
    few = take_step(items, 2).launches;
    assert_int_equal(take_step(items, SEQUENCES).launches, few);
    close_pass();
}

/* Sequences join and leave at both ends, and some grow into a new block. */
static void check_recordings(bool hop_b)
{
    static const struct {
        hx_range batch;
        size_t recordings;
    } steps[] = {{{0, 8}, 1}, {{0, 5}, 0}, {{2, 6}, 0}, {{0, 3}, 1}, {{4, 4}, 0}, {{1, 7}, 0}};
    size_t recorded_launches = 0;
    open_pass(hop_b);
    check_step((hx_range){0, 4});
    check_step((hx_range){0, SEQUENCES});
    for (size_t i = 0; i < HX_COUNT(steps); i++) {
        hx_emulated_tally cost = check_step(steps[i].batch);
        assert_int_equal(cost.recordings, RANKS * steps[i].recordings);
        assert_int_equal(cost.replays, RANKS);
        /* Only inputs and outputs are copied outside the graph. */
        recorded_launches = cost.recordings ? cost.launches : recorded_launches;
        assert_true(cost.recordings || 4 * cost.launches < recorded_launches);
    }
    close_pass();
}

TEST(a_recording_serves_every_batch_of_its_padded_size)
{
    check_recordings(false);
}

TEST(so_it_does_with_hop_b)
{
    check_recordings(true);
}

int main(int argc, char **argv)
{
    if (!read_arguments(argc, argv))
        return 2;
    backend = argv[1];
    model_dir = argv[2];
    const struct CMUnitTest tests[] = {STORE_TEST(launches_do_not_grow_with_the_batch),
                                       STORE_TEST(a_recording_serves_every_batch_of_its_padded_size),
                                       STORE_TEST(so_it_does_with_hop_b)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
