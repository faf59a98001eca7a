#include "base/clock.h"
#include "base/size.h"
#include "engine/model/weights/weight_loader.h"

#include <stdio.h>
#include <stdlib.h>

enum { UPLOAD_TIMEOUT_MS = 60000 };

static hx_status load_vocabulary(hx_loader *state, const char *name, hx_range share, hx_linear *linear_out)
{
    hx_recipe recipe = hx_whole_tensor(name, state->config->vocab, state->config->hidden);
    recipe.parts[0].wanted = share;
    return hx_load_linear(state, &recipe, linear_out);
}

/* Tensors of later layers, such as DeepSeek's for multi-token prediction, are left unread. */
static hx_status walk_rank(hx_loader *state, hx_weights *weights)
{
    const hx_model_config *config = state->config;
    hx_rank_weights *rank = &weights->ranks[state->rank];
    /* CPU ranks share one memory, so there the repeated projections are held once. */
    const hx_rank_weights *replica = state->rank > rank->share.tpa_rank && hx_gpu_uses_host_memory(state->gpu)
                                         ? &weights->ranks[rank->share.tpa_rank]
                                         : NULL;
    state->matrix_bytes = state->vector_floats = 0;
    for (uint32_t i = 0; i < config->layers; i++) {
        snprintf(state->prefix, sizeof state->prefix, "model.layers.%u.", i);
        HX_TRY(hx_load_attention(state, &rank->share, replica ? &replica->layers[i] : NULL, &rank->layers[i]));
        HX_TRY(hx_load_ffn(state, &rank->share, config->experts.in_layer[i], &rank->layers[i]));
    }
    state->prefix[0] = '\0';
    HX_TRY(hx_load_vector(state, "model.norm", "weight", config->hidden, &rank->final_norm));
    HX_TRY(load_vocabulary(state, "model.embed_tokens", rank->share.vocab, &rank->head));
    rank->embedding = rank->head.weights;
    return config->tied_embeddings ? HX_OK : load_vocabulary(state, "lm_head", rank->share.vocab, &rank->head);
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

static hx_status load_rank(hx_loader *state, hx_weights *weights, size_t vector_bytes)
{
    hx_rank_weights *rank = &weights->ranks[state->rank];
    HX_TRY(hx_gpu_alloc(state->gpu, state->rank, rank->memory_bytes, (void **)&rank->memory));
    HX_TRY(hx_gpu_host_alloc(state->gpu, HX_ANY_NODE, vector_bytes, (void **)&state->host_vectors));
    state->vectors = (float *)rank->memory;
    state->matrices = rank->memory + vector_bytes;
    hx_status status = walk_rank(state, weights);
    if (status == HX_OK)
        status = upload(state->gpu, state->rank, &(hx_copy){state->vectors, state->host_vectors, vector_bytes});
    hx_gpu_host_free(state->gpu, state->host_vectors, vector_bytes);
    return status;
}

static hx_status load_ranks(hx_loader *state, hx_layout layout, uint32_t ep, hx_weights *weights)
{
    size_t vector_bytes[HX_MAX_DEVICES] = {0};
    uint32_t first_rank = hx_world_index(hx_gpu_world(state->gpu)) * weights->rank_count;
    for (state->rank = 0; state->rank < weights->rank_count; state->rank++) {
        hx_rank_weights *rank = &weights->ranks[state->rank];
        rank->share = hx_share_of(state->config, layout, ep, first_rank + state->rank);
        rank->layers = calloc(state->config->layers, sizeof *rank->layers);
        if (!rank->layers)
            return HX_OUT_OF_MEMORY();
        HX_TRY(walk_rank(state, weights));
        vector_bytes[state->rank] = hx_round_up(state->vector_floats * sizeof(float), HX_WEIGHT_ALIGNMENT);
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
                          uint32_t ep, hx_weights **weights_out)
{
    hx_checkpoint *checkpoint;
    HX_TRY(hx_layout_check(config, layout, ep));
    HX_TRY(hx_checkpoint_open(model_dir, &checkpoint));
    hx_progress progress = hx_progress_start("loading weights", "MiB");
    hx_loader state = {.gpu = gpu, .checkpoint = checkpoint, .config = config, .progress = &progress};
    hx_weights *weights = calloc(1, sizeof *weights + hx_gpu_devices(gpu) * sizeof(hx_rank_weights));
    if (weights)
        *weights = (hx_weights){gpu, hx_gpu_devices(gpu)};
    hx_status status = weights ? load_ranks(&state, layout, ep, weights) : HX_OUT_OF_MEMORY();
    hx_progress_end(&progress);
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
