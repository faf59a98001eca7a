#include "engine/weights.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/file.h"
#include "base/log.h"
#include "base/size.h"
#include "engine/checkpoint.h"

#include <stdio.h>
#include <stdlib.h>

#define READ_BYTES HX_MIB
enum { ALIGNMENT = 256, UPLOAD_TIMEOUT_MS = 60000 };

/* One walk over a rank's tensors. The first only checks and measures them; the second, given memory, loads them. */
typedef struct walk {
    hx_gpu *gpu;
    uint32_t rank;
    const hx_checkpoint *checkpoint;
    const hx_model_config *config;
    char prefix[48]; /* of the tensors' names */
    char *matrices;
    size_t matrix_bytes;
    float *vectors, *host_vectors; /* gathered on the host, and copied at once */
    size_t vector_floats;
    char *buffer; /* READ_BYTES and a row */
    hx_progress *progress;
    size_t loaded_bytes, total_bytes;
} walk;

/* Some rows of a tensor that has `rows` in all. */
typedef struct part {
    const char *name;
    uint32_t rows;
    hx_range wanted;
} part;

hx_status hx_layout_check(const hx_model_config *config, hx_layout layout)
{
    if (layout.tpa > config->kv_heads)
        return HX_FAIL(HX_INVALID, "--tpa %u is more than this model's %u KV head%s; lower it and raise --kvp",
                       layout.tpa, config->kv_heads, config->kv_heads == 1 ? "" : "s");
    return HX_OK;
}

static hx_range scaled(hx_range range, uint32_t factor)
{
    return (hx_range){range.first * factor, range.count * factor};
}

hx_share hx_share_of(const hx_model_config *config, hx_layout layout, uint32_t rank)
{
    uint32_t ranks = layout.kvp * layout.tpa;
    hx_share share = {.kvp_rank = rank / layout.tpa,
                      .tpa_rank = rank % layout.tpa,
                      .ffn = hx_split(config->ffn, ranks, rank),
                      .vocab = hx_split(config->vocab, ranks, rank)};
    share.kv_heads = hx_split(config->kv_heads, layout.tpa, share.tpa_rank);
    hx_range queries = scaled(share.kv_heads, config->heads / config->kv_heads);
    share.merged_heads = hx_split(queries.count, layout.kvp, share.kvp_rank);
    share.merged_heads.first += queries.first;
    return share;
}

static hx_status find(const walk *state, const char *name, const char *suffix, uint32_t rows, uint32_t columns,
                      hx_tensor *tensor_out)
{
    char full[128];
    snprintf(full, sizeof full, "%s%s.%s", state->prefix, name, suffix);
    return hx_checkpoint_find(state->checkpoint, full, rows, columns, tensor_out);
}

static hx_status load_vector(walk *state, const part *parts, size_t count, const char *suffix, const float **vector_out)
{
    state->vector_floats = hx_round_up(state->vector_floats, ALIGNMENT / sizeof(float));
    *vector_out = state->vectors ? state->vectors + state->vector_floats : NULL;
    for (const part *piece = parts; piece < parts + count; state->vector_floats += piece++->wanted.count) {
        hx_tensor tensor;
        HX_TRY(find(state, piece->name, suffix, 1, piece->rows, &tensor));
        if (!state->vectors)
            continue;
        size_t size = hx_dtype_bytes(tensor.dtype);
        HX_TRY(hx_file_read_at(tensor.fd, tensor.path, state->buffer, piece->wanted.count * size,
                               tensor.offset + piece->wanted.first * size));
        for (size_t i = 0; i < piece->wanted.count; i++)
            state->host_vectors[state->vector_floats + i] = hx_dtype_load(tensor.dtype, state->buffer, i);
    }
    return HX_OK;
}

static hx_status load_norm(walk *state, const char *name, uint32_t width, const float **vector_out)
{
    return load_vector(state, &(part){name, width, {0, width}}, 1, "weight", vector_out);
}

static hx_status copy_rows(walk *state, const hx_tensor *tensor, hx_range rows, uint32_t first_column,
                           const hx_matrix *matrix, uint32_t first_output)
{
    size_t size = hx_dtype_bytes(tensor->dtype), pitch = tensor->columns * size;
    for (uint32_t done = 0, count; done < rows.count; done += count) {
        count = (uint32_t)HX_MIN(rows.count - done, hx_div_up(READ_BYTES, pitch));
        HX_TRY(hx_file_read_at(tensor->fd, tensor->path, state->buffer, count * pitch,
                               tensor->offset + (rows.first + done) * pitch));
        HX_TRY(hx_gpu_matrix_write(state->gpu, state->rank, matrix, first_output + done, count,
                                   state->buffer + first_column * size, pitch));
        state->loaded_bytes += count * size * matrix->inputs;
        hx_progress_update(state->progress, state->loaded_bytes / HX_MIB, state->total_bytes / HX_MIB);
    }
    return HX_OK;
}

/* Stacks the parts' wanted rows, keeping `inputs` of their `columns`. */
static hx_status load_linear(walk *state, const part *parts, size_t count, uint32_t columns, hx_range inputs,
                             bool has_bias, hx_linear *linear_out)
{
    hx_tensor tensors[3];
    hx_matrix *matrix = &linear_out->weights;
    *linear_out = (hx_linear){.weights.inputs = inputs.count};
    for (size_t i = 0; i < count; i++) {
        HX_TRY(find(state, parts[i].name, "weight", parts[i].rows, columns, &tensors[i]));
        if (tensors[i].dtype != tensors[0].dtype)
            return HX_FAIL(HX_UNSUPPORTED, "%s%s and %s have different dtypes; save the model in one", state->prefix,
                           parts[0].name, parts[i].name);
        matrix->dtype = tensors[i].dtype;
        matrix->outputs += parts[i].wanted.count;
    }
    matrix->data = state->matrices ? state->matrices + state->matrix_bytes : NULL;
    state->matrix_bytes += hx_round_up(hx_gpu_matrix_bytes(state->gpu, matrix), ALIGNMENT);
    for (uint32_t i = 0, output = 0; state->matrices && i < count; output += parts[i++].wanted.count)
        HX_TRY(copy_rows(state, &tensors[i], parts[i].wanted, inputs.first, matrix, output));
    return has_bias ? load_vector(state, parts, count, "bias", &linear_out->bias) : HX_OK;
}

/* `twin` is the same layer of a rank whose input projections this one can use, or NULL. */
static hx_status load_layer(walk *state, const hx_share *share, const hx_layer_weights *twin, hx_layer_weights *layer)
{
    const hx_model_config *config = state->config;
    uint32_t dim = config->head_dim, hidden = config->hidden, query_width = config->heads * dim;
    hx_range all = {0, hidden}, kv_rows = scaled(share->kv_heads, dim);
    const part qkv[] = {{"self_attn.q_proj", query_width, scaled(kv_rows, config->heads / config->kv_heads)},
                        {"self_attn.k_proj", config->kv_heads * dim, kv_rows},
                        {"self_attn.v_proj", config->kv_heads * dim, kv_rows}};
    const part gate_up[] = {{"mlp.gate_proj", config->ffn, share->ffn}, {"mlp.up_proj", config->ffn, share->ffn}};
    bool first = state->rank == 0;
    HX_TRY(load_norm(state, "input_layernorm", hidden, &layer->attention_norm));
    HX_TRY(load_norm(state, "post_attention_layernorm", hidden, &layer->ffn_norm));
    if (config->qk_norm) {
        HX_TRY(load_norm(state, "self_attn.q_norm", dim, &layer->query_norm));
        HX_TRY(load_norm(state, "self_attn.k_norm", dim, &layer->key_norm));
    }
    if (twin)
        layer->qkv = twin->qkv;
    else
        HX_TRY(load_linear(state, qkv, HX_COUNT(qkv), hidden, all, config->qkv_bias, &layer->qkv));
    HX_TRY(load_linear(state, &(part){"self_attn.o_proj", hidden, all}, 1, query_width,
                       scaled(share->merged_heads, dim), first && config->output_bias, &layer->output));
    HX_TRY(load_linear(state, gate_up, HX_COUNT(gate_up), hidden, all, config->ffn_bias, &layer->gate_up));
    return load_linear(state, &(part){"mlp.down_proj", hidden, all}, 1, config->ffn, share->ffn,
                       first && config->ffn_bias, &layer->down);
}

static hx_status walk_rank(walk *state, hx_weights *weights)
{
    const hx_model_config *config = state->config;
    hx_rank_weights *rank = &weights->ranks[state->rank];
    /* CPU ranks share one memory, so there the repeated projections are held once. */
    const hx_rank_weights *twin =
        rank->share.kvp_rank > 0 && hx_gpu_uses_host_memory(state->gpu) ? &weights->ranks[rank->share.tpa_rank] : NULL;
    hx_range all = {0, config->hidden};
    state->matrix_bytes = state->vector_floats = 0;
    for (uint32_t i = 0; i < config->layers; i++) {
        snprintf(state->prefix, sizeof state->prefix, "model.layers.%u.", i);
        HX_TRY(load_layer(state, &rank->share, twin ? &twin->layers[i] : NULL, &rank->layers[i]));
    }
    state->prefix[0] = '\0';
    HX_TRY(load_norm(state, "model.norm", config->hidden, &rank->final_norm));
    HX_TRY(load_linear(state, &(part){"model.embed_tokens", config->vocab, rank->share.vocab}, 1, config->hidden, all,
                       false, &rank->head));
    rank->embedding = rank->head.weights;
    if (config->tied_embeddings)
        return HX_OK;
    return load_linear(state, &(part){"lm_head", config->vocab, rank->share.vocab}, 1, config->hidden, all, false,
                       &rank->head);
}

static hx_status upload(hx_gpu *gpu, uint32_t device, const hx_copy *copy)
{
    hx_stream *stream = NULL;
    hx_event *done = NULL;
    hx_status status = hx_stream_open(gpu, device, HX_TRANSFER_STREAM, &stream);
    if (status == HX_OK)
        status = hx_event_open(gpu, device, &done);
    if (status == HX_OK)
        status = hx_stream_copy(stream, copy, 1);
    if (status == HX_OK)
        status = hx_stream_record(stream, done);
    if (status == HX_OK)
        status = hx_event_wait(done, hx_deadline_in_ms(UPLOAD_TIMEOUT_MS));
    hx_stream_close(stream);
    hx_event_close(done);
    return status;
}

static hx_status load_rank(walk *state, hx_weights *weights, size_t vector_bytes)
{
    hx_rank_weights *rank = &weights->ranks[state->rank];
    HX_TRY(hx_gpu_alloc(state->gpu, state->rank, rank->memory_bytes, (void **)&rank->memory));
    HX_TRY(hx_gpu_host_alloc(state->gpu, vector_bytes, (void **)&state->host_vectors));
    state->vectors = (float *)rank->memory;
    state->matrices = rank->memory + vector_bytes;
    hx_status status = walk_rank(state, weights);
    if (status == HX_OK)
        status = upload(state->gpu, state->rank, &(hx_copy){state->vectors, state->host_vectors, vector_bytes});
    hx_gpu_host_free(state->gpu, state->host_vectors, vector_bytes);
    return status;
}

static hx_status load_ranks(walk *state, hx_layout layout, hx_weights *weights)
{
    size_t vector_bytes[HX_MAX_DEVICES] = {0};
    for (state->rank = 0; state->rank < weights->rank_count; state->rank++) {
        hx_rank_weights *rank = &weights->ranks[state->rank];
        rank->share = hx_share_of(state->config, layout, state->rank);
        rank->layers = calloc(state->config->layers, sizeof *rank->layers);
        if (!rank->layers)
            return HX_OUT_OF_MEMORY();
        HX_TRY(walk_rank(state, weights));
        vector_bytes[state->rank] = hx_round_up(state->vector_floats * sizeof(float), ALIGNMENT);
        rank->memory_bytes = vector_bytes[state->rank] + state->matrix_bytes;
        state->total_bytes += rank->memory_bytes;
    }
    if (hx_gpu_uses_host_memory(state->gpu) && state->total_bytes > hx_host_memory_bytes())
        return HX_FAIL(HX_NO_MEMORY, "the model's weights are %s, more than this host's %s",
                       hx_size_format(state->total_bytes).text, hx_size_format(hx_host_memory_bytes()).text);
    for (state->rank = 0; state->rank < weights->rank_count; state->rank++)
        HX_TRY(load_rank(state, weights, vector_bytes[state->rank]));
    return HX_OK;
}

hx_status hx_weights_load(hx_gpu *gpu, const char *model_dir, const hx_model_config *config, hx_layout layout,
                          hx_weights **weights_out)
{
    hx_checkpoint *checkpoint;
    HX_TRY(hx_layout_check(config, layout));
    HX_TRY(hx_checkpoint_open(model_dir, &checkpoint));
    size_t longest_row = HX_MAX(HX_MAX(config->hidden, config->ffn), (size_t)config->heads * config->head_dim);
    hx_progress progress = hx_progress_start("loading weights", "MiB");
    walk state = {.gpu = gpu, .checkpoint = checkpoint, .config = config, .progress = &progress};
    state.buffer = malloc(READ_BYTES + longest_row * sizeof(float));
    hx_weights *weights = calloc(1, sizeof *weights + hx_gpu_devices(gpu) * sizeof(hx_rank_weights));
    if (weights)
        *weights = (hx_weights){gpu, hx_gpu_devices(gpu)};
    hx_status status = weights && state.buffer ? load_ranks(&state, layout, weights) : HX_OUT_OF_MEMORY();
    hx_progress_end(&progress);
    free(state.buffer);
    hx_checkpoint_close(checkpoint);
    if (status != HX_OK) {
        hx_weights_free(weights);
        return status;
    }
    *weights_out = weights;
    return HX_OK;
}

void hx_weights_free(hx_weights *weights)
{
    for (uint32_t i = 0; weights && i < weights->rank_count; i++) {
        hx_gpu_free(weights->gpu, i, weights->ranks[i].memory, weights->ranks[i].memory_bytes);
        free(weights->ranks[i].layers);
    }
    free(weights);
}
