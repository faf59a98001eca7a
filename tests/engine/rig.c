#include "tests/engine/rig.h"
#include "gpu/gpu.h"

#include "engine/model/fingerprint.h"

#include <math.h>
#include <stdio.h>

/* Where the back end does not promise the same bits. */
static const float CUDA_TOLERANCE = 0.05F;

static const char *backend, *model_dir;
hx_model_config config;
hx_namespace_spec spec;
hx_gpu *gpu;
static hx_weights *weights;
hx_forward *forward;
hx_scheduler *scheduler;
uint32_t prompt[RIG_TOKENS];
int64_t store_timeout_ms;
bool on_cpu;

bool read_arguments(int argc, char **argv)
{
    if (argc != 3 || hx_model_config_read(argv[2], &config) != HX_OK ||
        hx_model_namespace(argv[2], HX_FP16, &spec) != HX_OK) {
        fprintf(stderr, "usage: %s cpu|cuda MODEL_DIR\n%s\n", argv[0], hx_last_error());
        return false;
    }
    backend = argv[1];
    model_dir = argv[2];
    on_cpu = !strcmp(backend, "cpu");
    uint64_t seed = 1;
    for (size_t i = 0; i < HX_COUNT(prompt); i++)
        prompt[i] = (uint32_t)(test_random(&seed) % config.vocab);
    return true;
}

void close_engine(void)
{
    hx_scheduler_close(scheduler);
    hx_forward_close(forward);
    hx_weights_free(weights);
    close_store();
    hx_gpu_close(gpu);
    scheduler = NULL, forward = NULL, weights = NULL, gpu = NULL;
}

int engine_teardown(void **state)
{
    block_reads = block_writes = IO_WORKS;
    store_timeout_ms = 0;
    close_engine();
    return store_test_teardown(state);
}

static uint64_t budget(uint64_t given, uint64_t usual)
{
    return given == TIER_OFF ? 0 : given ? given : usual;
}

void open_engine(hx_layout layout, uint32_t chunk, uint32_t threads, hx_store_options options)
{
    close_engine();
    assert_ok(hx_gpu_open(&(hx_gpu_options){.backend = backend, .devices = layout.kvp * layout.tpa, .threads = threads},
                          &gpu));
    options.gpu = gpu;
    options.layout = layout;
    options.device_bytes = budget(options.device_bytes, 4 * HX_MIB);
    options.dram_bytes = budget(options.dram_bytes, 4 * HX_MIB);
    options.disk_bytes = budget(options.disk_bytes, 16 * HX_MIB);
    reopen(options);
    assert_ok(hx_store_create_namespace(store, "model", &spec, SOON));
    uint32_t ep = config.experts.routing.experts ? layout.kvp : 1;
    assert_ok(hx_weights_load(gpu, model_dir, &config, layout, ep, &weights));
    assert_ok(hx_forward_open(
        &(hx_forward_options){&config, weights, layout, spec.dtype, chunk + BATCH - 1, BATCH, .hop_b_bytes = 1},
        &forward));
    assert_ok(hx_scheduler_open(&(hx_scheduler_options){forward, store, MAX_WAITING, store_timeout_ms}, &scheduler));
}

static bool keep(void *user, const hx_choice *choice, const float *logits)
{
    answer *result = user;
    memcpy(result->logits + result->count * config.vocab, logits, config.vocab * sizeof *logits);
    result->tokens[result->count++] = choice->chosen.token;
    return true;
}

hx_request request_for(size_t prompt_tokens, size_t max_tokens, const char *salt, answer *result)
{
    *result = (answer){.logits = test_alloc(max_tokens * config.vocab * sizeof(float) + 1)};
    return (hx_request){.tenant = HX_DEFAULT_TENANT,
                        .namespace_name = "model",
                        .prompt = prompt,
                        .prompt_tokens = prompt_tokens,
                        .salt = salt,
                        .salt_bytes = strlen(salt),
                        .max_tokens = max_tokens,
                        .ignore_eos = true,
                        .wants_logits = true,
                        .on_token = keep,
                        .context = result};
}

answer ask(size_t prompt_tokens, size_t max_tokens, const char *salt)
{
    answer result;
    hx_request request = request_for(prompt_tokens, max_tokens, salt, &result);
    assert_ok(hx_generate(scheduler, &request, &result.outcome));
    return result;
}

void assert_same_logits(const float *got, const float *want, size_t rows)
{
    if (hx_gpu_uses_host_memory(gpu))
        assert_memory_equal(got, want, rows * config.vocab * sizeof(float));
    /* Only the first row: a near tie may send the later ones different ways. */
    for (size_t i = 0; i < config.vocab; i++)
        require(fabsf(got[i] - want[i]) <= CUDA_TOLERANCE, "logit %zu is %g, not %g", i, got[i], want[i]);
}

void expect_same(const answer *cold, size_t prompt_tokens, const char *salt, hx_tier level, size_t reused)
{
    answer warm = ask(prompt_tokens, cold->count, salt);
    assert_int_equal(warm.outcome.cached_tokens, reused);
    assert_int_equal(warm.outcome.cached_tokens_at[level], reused);
    assert_same_logits(warm.logits, cold->logits, cold->count);
    free(warm.logits);
}

void evict_above(hx_tier level)
{
    assert_ok(hx_store_flush(store, SOON));
    for (hx_tier upper = HX_DEVICE; upper < level; upper++)
        hx_store_evict_all(store, upper);
}
