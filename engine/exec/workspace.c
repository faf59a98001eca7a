#include "engine/exec/workspace.h"

#include "base/error.h"
#include "engine/exec/offload_attention.h"

#include <stdlib.h>

enum { ALIGNMENT = 256, SPARE_COPIES = 8 };

/* Cuts buffers from one allocation. With no memory yet, it only measures. */
typedef struct allocator {
    char *memory;
    size_t bytes;
} allocator;

static void *take(allocator *from, size_t rows, size_t row_bytes)
{
    void *buffer = from->memory ? from->memory + from->bytes : NULL;
    from->bytes += hx_round_up(rows * row_bytes, ALIGNMENT);
    return buffer;
}

static hx_step_inputs take_inputs(allocator *from, const hx_forward_options *options)
{
    hx_step_inputs inputs;
    inputs.tokens = take(from, options->max_rows, sizeof(uint32_t));
    inputs.angles = take(from, options->max_rows, options->config->rope_dim * sizeof(float));
    return inputs;
}

/* The buffers that attention and the FFN take turns with, and those that only some models need. */
static void take_activations(allocator *from, const hx_forward_options *options, hx_rank *rank)
{
    const hx_model_config *config = options->config;
    const hx_latent_config *latent = &config->latent;
    const hx_routing *routing = &config->experts.routing;
    const hx_share *share = &rank->weights->share;
    size_t rows = options->max_rows, slots = HX_MIN(routing->chosen, share->experts.count);
    size_t qkv = (size_t)share->kv_heads.count * (config->heads / config->kv_heads + 2) * config->head_dim;
    size_t ffn = HX_MAX(HX_MAX(share->ffn.count, share->shared_ffn.count), slots * share->expert_ffn.count);
    size_t merged = (size_t)share->merged_heads.count * config->value_dim;
    size_t latents = latent->dim ? HX_MAX(latent->query_dim, config->head_dim) : 0;
    size_t latent_head = latent->dim ? HX_MAX(latent->dim + HX_PARTIAL_EXTRA, latent->key_dim + config->rope_dim) : 0;
    rank->wide = take(from, rows, HX_MAX(HX_MAX(qkv, 2 * ffn), routing->experts) * sizeof(float));
    rank->narrow = take(from, rows, HX_MAX(HX_MAX(merged, ffn), latents) * sizeof(float));
    rank->latent_heads = take(from, rows, config->heads * latent_head * sizeof(float));
    rank->choices = take(from, rows, routing->chosen * sizeof(hx_expert_choice));
    rank->expert_rows = take(from, rows * slots, config->hidden * sizeof(float));
    rank->expert_ranges = take(from, share->experts.count, sizeof(hx_row_range));
}

/* Every rank sends as much as the one with the widest share. */
static void take_logits(allocator *from, const hx_forward *forward, hx_rank *rank)
{
    const hx_forward_options *options = &forward->options;
    uint32_t ranks = options->layout.kvp * options->layout.tpa, vocab = options->config->vocab;
    size_t share_bytes = hx_div_up(vocab, ranks) * sizeof(float);
    rank->logits = take(from, options->max_sequences, share_bytes);
    if (rank != forward->ranks || hx_world_index(forward->world) != 0)
        return;
    rank->whole_logits = ranks == 1 ? rank->logits : take(from, options->max_sequences, vocab * sizeof(float));
    rank->logit_shares = ranks == 1 ? NULL : take(from, options->max_sequences, ranks * share_bytes);
}

static size_t lay_out_rank(const hx_forward *forward, hx_rank *rank)
{
    const hx_forward_options *options = &forward->options;
    const hx_model_config *config = options->config;
    const hx_share *share = &rank->weights->share;
    size_t rows = options->max_rows, result_bytes = (config->value_dim + HX_PARTIAL_EXTRA) * sizeof(float);
    size_t queries = (size_t)share->kv_heads.count * (config->heads / config->kv_heads);
    allocator from = {rank->memory, 0};
    rank->inputs = take_inputs(&from, options);
    rank->sequences = take(&from, options->max_sequences, sizeof(hx_kv_sequence));
    rank->tables = take(&from, options->max_sequences, forward->table_blocks * sizeof(void *));
    rank->residual = take(&from, rows, config->hidden * sizeof(float));
    rank->hidden = take(&from, rows, config->hidden * sizeof(float));
    take_activations(&from, options, rank);
    rank->results = rank->peer_results = take(&from, rows, queries * result_bytes);
    if (options->layout.kvp > 1)
        rank->peer_results = take(&from, rows, result_bytes * options->layout.kvp * share->merged_heads.count);
    take_logits(&from, forward, rank);
    rank->best = take(&from, options->max_sequences, sizeof(hx_best));
    return from.bytes;
}

static size_t lay_out_host(hx_forward *forward)
{
    const hx_forward_options *options = &forward->options;
    allocator from = {forward->memory, 0};
    forward->inputs = take_inputs(&from, options);
    forward->logits = take(&from, options->max_sequences, options->config->vocab * sizeof(float));
    forward->copies =
        take(&from, (size_t)options->max_sequences * options->layout.kvp * options->layout.tpa + SPARE_COPIES,
             sizeof(hx_copy));
    for (uint32_t i = 0; i < forward->rank_count; i++) {
        forward->ranks[i].host_sequences = take(&from, options->max_sequences, sizeof(hx_kv_sequence));
        forward->ranks[i].host_tables = take(&from, options->max_sequences, forward->table_blocks * sizeof(void *));
        forward->ranks[i].sent_tables = take(&from, options->max_sequences, sizeof(hx_sent_table));
        forward->ranks[i].host_best = take(&from, options->max_sequences, sizeof(hx_best));
    }
    return from.bytes;
}

static hx_status acquire(hx_forward *forward)
{
    hx_gpu *gpu = forward->options.weights->gpu;
    forward->memory_bytes = lay_out_host(forward);
    HX_TRY(hx_gpu_host_alloc(gpu, HX_ANY_NODE, forward->memory_bytes, (void **)&forward->memory));
    lay_out_host(forward);
    for (uint32_t i = 0; i < forward->rank_count; i++) {
        hx_rank *rank = &forward->ranks[i];
        rank->weights = &forward->options.weights->ranks[i];
        rank->memory_bytes = lay_out_rank(forward, rank);
        HX_TRY(hx_gpu_alloc(gpu, i, rank->memory_bytes, (void **)&rank->memory));
        lay_out_rank(forward, rank);
        HX_TRY(hx_stream_open(gpu, i, HX_COMPUTE_STREAM, &rank->stream));
        forward->streams[i] = rank->stream;
        HX_TRY(hx_event_open(gpu, i, &rank->step_done));
    }
    return hx_warm_up_collectives(forward);
}

hx_status hx_forward_open(const hx_forward_options *options, hx_forward **forward_out)
{
    if (options->kv_dtype == HX_FP32 || !hx_dtype_bytes(options->kv_dtype))
        return HX_FAIL(HX_UNSUPPORTED, "the engine cannot keep KV in %s; use --kv-dtype fp16, bf16 or fp8",
                       hx_dtype_name(options->kv_dtype));
    hx_forward *forward = calloc(1, sizeof *forward + options->weights->rank_count * sizeof(hx_rank));
    if (!forward)
        return HX_OUT_OF_MEMORY();
    size_t max_tokens = HX_MIN(options->config->max_positions, HX_MAX_CONTEXT_TOKENS);
    forward->options = *options;
    forward->world = hx_gpu_world(options->weights->gpu);
    forward->shard_map = hx_shard_map_of(options->layout.kvp, forward->world);
    forward->rank_count = options->weights->rank_count;
    forward->table_blocks = hx_div_up(hx_div_up(max_tokens, HX_KERNEL_BLOCK_TOKENS), options->layout.kvp);
    hx_status status = acquire(forward);
    if (status != HX_OK) {
        hx_forward_close(forward);
        return status;
    }
    *forward_out = forward;
    return HX_OK;
}

void hx_forward_close(hx_forward *forward)
{
    if (!forward)
        return;
    hx_gpu *gpu = forward->options.weights->gpu;
    for (size_t i = 0; i < HX_RECORDINGS; i++)
        hx_graph_close(forward->recordings[i].graph);
    for (uint32_t i = 0; i < forward->rank_count; i++)
        hx_stream_close(forward->ranks[i].stream);
    hx_offload_attention_close(forward->offload);
    for (uint32_t i = 0; i < forward->rank_count; i++) {
        hx_event_close(forward->ranks[i].step_done);
        hx_gpu_free(gpu, i, forward->ranks[i].memory, forward->ranks[i].memory_bytes);
    }
    hx_gpu_host_free(gpu, forward->memory, forward->memory_bytes);
    free(forward);
}

const hx_forward_options *hx_forward_get_options(const hx_forward *forward)
{
    return &forward->options;
}

hx_world *hx_forward_world(const hx_forward *forward)
{
    return forward->world;
}

hx_shard_map hx_forward_shard_map(const hx_forward *forward)
{
    return forward->shard_map;
}
