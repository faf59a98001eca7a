/* HOP-B changes only timing: `engine_hop_b cpu|cuda MODEL_DIR`. test_generate.py gives it the tiny models. */
#include "gpu/gpu.h"
#include "tests/engine/rig.h"

#include <stdatomic.h>
#include <unistd.h>

enum { MAX_BATCH = 34, MAX_PROMPT = 40, ROWS = MAX_BATCH * MAX_PROMPT, SLOW_US = 100 };

static const char *backend, *model_dir;
static hx_weights *weights;
static hx_forward *with, *without;
static hx_step_item items[MAX_BATCH];
static size_t batch;
static atomic_bool slow;
static atomic_size_t crossings;

static void cross_link(size_t bytes)
{
    (void)bytes;
    crossings++;
    if (slow)
        usleep(SLOW_US);
}

static void open_passes(hx_layout layout)
{
    hx_gpu_options devices = {.backend = backend, .devices = layout.kvp * layout.tpa, .on_link = cross_link};
    assert_ok(hx_gpu_open(&devices, &gpu));
    reopen((hx_store_options){.gpu = gpu, .layout = layout, .device_bytes = 4 * HX_MIB});
    assert_ok(hx_store_create_namespace(store, "model", &spec, SOON));
    assert_ok(hx_weights_load(gpu, model_dir, &config, layout, 1, &weights));
    hx_forward_options options = {.config = &config,
                                  .weights = weights,
                                  .layout = layout,
                                  .kv_dtype = spec.dtype,
                                  .max_rows = ROWS,
                                  .max_sequences = MAX_BATCH,
                                  .hop_b_bytes = 1};
    assert_ok(hx_forward_open(&options, &with));
    options.no_hop_b = true;
    assert_ok(hx_forward_open(&options, &without));
}

static void close_passes(void)
{
    for (size_t i = 0; i < batch; i++)
        hx_sequence_close(items[i].sequence);
    hx_forward_close(with);
    hx_forward_close(without);
    hx_weights_free(weights);
    close_store();
    hx_gpu_close(gpu);
}

/* Of uneven lengths, so that some ranks hold nothing of some. */
static void open_prompts(uint64_t seed)
{
    for (size_t i = 0; i < batch; i++) {
        uint32_t length = 1 + test_random(&seed) % MAX_PROMPT;
        hx_chain *chain;
        items[i] = (hx_step_item){.tokens = {0, length}, .output = HX_BEST_TOKEN_AND_LOGITS};
        assert_ok(hx_chain_create(store, HX_DEFAULT_TENANT, "model", prompt + i * MAX_PROMPT, length, NULL, 0, &chain));
        assert_ok(hx_sequence_open(chain, &items[i].sequence));
    }
}

/* Runs the first sequences' next step both ways, and moves them on. */
static void compare_step(size_t count)
{
    const float *expected[MAX_BATCH];
    for (size_t i = 0; i < count; i++)
        assert_ok(hx_sequence_reserve(items[i].sequence, items[i].tokens.first + items[i].tokens.count, SOON));
    crossings = 0;
    assert_ok(hx_forward_step(without, items, count, 60000));
    size_t plain_crossings = atomic_exchange(&crossings, 0);
    for (size_t i = 0; i < count; i++)
        expected[i] = items[i].logits;
    assert_ok(hx_forward_step(with, items, count, 60000));
    if (on_cpu)
        assert_int_equal(crossings > plain_crossings, count > 1);
    for (hx_step_item *item = items; item < items + count; item++) {
        assert_memory_equal(item->logits, expected[item - items], config.vocab * sizeof(float));
        item->tokens = (hx_range){item->tokens.first + item->tokens.count, 1};
        hx_sequence_commit(item->sequence, item->tokens.first);
        assert_ok(hx_sequence_append(item->sequence, item->best.index));
    }
}

/* A prefill, one beside decodes, and then decodes: on the CPU, of more sizes than there are recordings. */
static void check_layout(hx_layout layout)
{
    batch = on_cpu ? MAX_BATCH : 3; /* a GPU may be emulated, and slow */
    open_passes(layout);
    open_prompts(layout.kvp);
    compare_step(batch - 1);
    compare_step(batch);
    for (size_t step = 0; step < batch + 2; step++) {
        slow = step % 3 > 0; /* so the delivery thread takes over, and hands back */
        compare_step(batch - step % batch);
        if (step == batch)
            compare_step(batch);
    }
    close_passes();
}

TEST(logits_have_the_same_bits_on_and_off)
{
    check_layout((hx_layout){3, 1});
    if (config.kv_heads > 1)
        check_layout((hx_layout){2, 2});
}

static atomic_uint streams_past;

static void note_progress(void *unused, hx_status status)
{
    (void)unused, (void)status;
    streams_past++;
}

/* The second crossing ends only once both streams have gone on beyond it. */
static void hold_link(size_t bytes)
{
    (void)bytes;
    usleep(SLOW_US);
    if (++crossings != 2)
        return;
    for (int64_t deadline_ns = SOON; streams_past < 2 && hx_now_ns() < deadline_ns;)
        usleep(SLOW_US);
    slow = streams_past < 2;
}

TEST(cpu_ranks_go_on_while_a_slow_link_carries)
{
    float sent[2][2] = {{1, 2}, {3, 4}}, received[2][2] = {0};
    hx_member members[2];
    crossings = 0;
    slow = true;
    assert_ok(hx_gpu_open(&(hx_gpu_options){.backend = "cpu", .devices = 2, .on_link = hold_link}, &gpu));
    for (uint32_t i = 0; i < 2; i++) {
        members[i] = (hx_member){NULL, sent[i], received[i], 1};
        assert_ok(hx_stream_open(gpu, i, HX_COMPUTE_STREAM, &members[i].stream));
    }
    for (size_t i = 0; i < 2; i++)
        assert_ok(hx_gpu_all_to_all(members, 2, true));
    for (size_t i = 0; i < 2; i++)
        assert_ok(hx_stream_notify(members[i].stream, note_progress, NULL));
    assert_ok(hx_gpu_all_to_all(members, 2, false));
    for (size_t i = 0; i < 2; i++)
        hx_stream_close(members[i].stream);
    hx_gpu_close(gpu);
    assert_false(slow);
    assert_true(received[0][1] == 3 && received[1][0] == 2);
}

int main(int argc, char **argv)
{
    if (!read_arguments(argc, argv))
        return 2;
    backend = argv[1];
    model_dir = argv[2];
    const struct CMUnitTest tests[] = {STORE_TEST(logits_have_the_same_bits_on_and_off),
                                       cmocka_unit_test(cpu_ranks_go_on_while_a_slow_link_carries)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
