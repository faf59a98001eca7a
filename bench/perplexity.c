/* `perplexity MODEL TEXT_FILE [TOKENS]` measures what each KV dtype costs in quality. The text's first tokens go
 * through the forward pass as one context, once for each dtype, and each is scored given the true tokens before it. */
#include "base/clock.h"
#include "base/error.h"
#include "engine/exec/forward.h"
#include "engine/hub/hub.h"
#include "engine/model/fingerprint.h"
#include "engine/text/tokenizer/tokenizer.h"
#include "gpu/gpu.h"

#include <stdio.h>
#include <stdlib.h>

enum { DEFAULT_TOKENS = 4096, STEP_TOKENS = 64, PATIENCE_MS = 60000 };
static const hx_layout LAYOUT = {1, 1};

typedef struct run {
    hx_namespace_spec spec;
    hx_store *store;
    hx_forward *forward;
    hx_sequence *sequence;
    hx_step_item items[STEP_TOKENS];
    /* Sums over tokens, all but the first against the first run's: */
    double loss, excess, excess_squares, divergence, same_best;
} run;

static hx_model_config config;

static hx_status open_run(const hx_weights *weights, const uint32_t *tokens, uint32_t count, run *own)
{
    uint64_t device_bytes = hx_sequence_device_bytes(&own->spec, LAYOUT, count);
    HX_TRY(hx_store_open(&(hx_store_options){.gpu = weights->gpu, .layout = LAYOUT, .device_bytes = device_bytes},
                         &own->store));
    HX_TRY(hx_store_create_namespace(own->store, "model", &own->spec, hx_deadline_in_ms(PATIENCE_MS)));
    hx_chain *chain;
    HX_TRY(hx_chain_create(own->store, HX_DEFAULT_TENANT, "model", tokens, count, NULL, 0, &chain));
    HX_TRY(hx_sequence_open(chain, &own->sequence));
    HX_TRY(hx_sequence_reserve(own->sequence, count, hx_deadline_in_ms(PATIENCE_MS)));
    hx_forward_options options = {.config = &config,
                                  .weights = weights,
                                  .layout = LAYOUT,
                                  .kv_dtype = own->spec.dtype,
                                  .max_rows = STEP_TOKENS,
                                  .max_sequences = STEP_TOKENS};
    return hx_forward_open(&options, &own->forward);
}

/* Each token is an item of its own, so that each has logits. A step attends for its items in order. */
static hx_status step(run *own, uint32_t first, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++)
        own->items[i] =
            (hx_step_item){.sequence = own->sequence, .tokens = {first + i, 1}, .output = HX_BEST_TOKEN_AND_LOGITS};
    return hx_forward_step(own->forward, own->items, count, PATIENCE_MS);
}

static double log_sum_exp(const hx_step_item *item)
{
    double sum = 0;
    for (size_t i = 0; i < config.vocab; i++)
        sum += expf(item->logits[i] - item->best.value);
    return item->best.value + log(sum);
}

static void score(run *own, const hx_step_item *item, const hx_step_item *base, uint32_t truth)
{
    double shift = log_sum_exp(item), base_shift = log_sum_exp(base);
    double loss = shift - item->logits[truth], excess = loss - (base_shift - base->logits[truth]);
    own->loss += loss;
    own->excess += excess;
    own->excess_squares += excess * excess;
    own->same_best += item->best.index == base->best.index;
    for (size_t i = 0; i < config.vocab; i++) {
        double base_log = base->logits[i] - base_shift;
        own->divergence += expf((float)base_log) * (base_log - (item->logits[i] - shift));
    }
}

static void print_run(const run *own, uint32_t scored)
{
    double excess = own->excess / scored, error = sqrt((own->excess_squares / scored - excess * excess) / scored);
    printf("%-6s%14zu%12.4f%+9.2f%% +- %.2f%%%11.6f%10.1f%%\n", hx_dtype_name(own->spec.dtype),
           hx_spec_block_bytes(&own->spec) / own->spec.block_tokens, exp(own->loss / scored), 100 * expm1(excess),
           100 * error, own->divergence / scored, 100 * own->same_best / scored);
}

static hx_status compare(const char *model_dir, const hx_weights *weights, const uint32_t *tokens, uint32_t count,
                         run *runs, size_t run_count)
{
    for (run *own = runs; own < runs + run_count; own++) {
        HX_TRY(hx_model_namespace(model_dir, own->spec.dtype, &own->spec));
        HX_TRY(open_run(weights, tokens, count, own));
    }
    uint32_t scored = count - 1;
    for (uint32_t first = 0; first < scored; first += STEP_TOKENS) {
        uint32_t rows = HX_MIN(scored - first, (uint32_t)STEP_TOKENS);
        for (run *own = runs; own < runs + run_count; own++) {
            HX_TRY(step(own, first, rows));
            for (uint32_t i = 0; i < rows; i++)
                score(own, &own->items[i], &runs->items[i], tokens[first + i + 1]);
        }
    }
    printf("%u tokens; changes are from fp16, with their standard error\n%-6s%14s%12s%19s%11s%11s\n", count, "KV",
           "bytes a token", "perplexity", "change", "KL, nats", "same best");
    for (size_t i = 0; i < run_count; i++)
        print_run(&runs[i], scored);
    return HX_OK;
}

static hx_status measure(const char *model_dir, const uint32_t *tokens, uint32_t count)
{
    static run runs[] = {{.spec.dtype = HX_FP16}, {.spec.dtype = HX_BF16}, {.spec.dtype = HX_FP8}};
    if (count < 2)
        return HX_FAIL(HX_INVALID, "there is nothing to predict; give 2 tokens or more");
    hx_gpu *gpu;
    hx_weights *weights = NULL;
    HX_TRY(hx_gpu_open(&(hx_gpu_options){.backend = "cpu", .devices = 1}, &gpu));
    hx_status status = hx_weights_load(gpu, model_dir, &config, LAYOUT, 1, &weights);
    if (status == HX_OK)
        status = compare(model_dir, weights, tokens, count, runs, HX_COUNT(runs));
    for (run *own = runs; own < runs + HX_COUNT(runs); own++) {
        hx_sequence_close(own->sequence);
        hx_forward_close(own->forward);
        hx_store_close(own->store);
    }
    hx_weights_free(weights);
    hx_gpu_close(gpu);
    return status;
}

static hx_status measure_file(const char *model, const char *path, size_t max_tokens)
{
    hx_path dir;
    HX_TRY(hx_hub_resolve(model, HX_ALL_MODEL_FILES, &dir));
    HX_TRY(hx_model_config_read(dir.text, &config));
    char *text;
    size_t bytes, count = 0;
    HX_TRY(hx_file_read(path, 64 * HX_MIB, &text, &bytes));
    hx_tokenizer *tokenizer = NULL;
    uint32_t *tokens = NULL;
    hx_status status = hx_tokenizer_open(dir.text, &tokenizer);
    if (status == HX_OK)
        status = hx_tokenizer_encode(tokenizer, text, bytes, &tokens, &count);
    if (status == HX_OK)
        status = measure(dir.text, tokens, (uint32_t)HX_MIN(HX_MIN(count, max_tokens), config.max_positions));
    free(tokens);
    hx_tokenizer_close(tokenizer);
    free(text);
    return status;
}

int main(int argc, char **argv)
{
    if (argc != 3 && argc != 4) {
        fputs("usage: perplexity HUB_ID|DIR TEXT_FILE [TOKENS]\n", stderr);
        return 2;
    }
    hx_status status = measure_file(argv[1], argv[2], argc == 4 ? strtoul(argv[3], NULL, 10) : DEFAULT_TOKENS);
    if (status != HX_OK)
        fprintf(stderr, "perplexity: %s\n", hx_last_error());
    return status != HX_OK;
}
