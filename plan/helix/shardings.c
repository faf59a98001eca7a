#include "plan/helix/shardings.h"

#include "base/arith.h"
#include "base/options/options.h"

#include <assert.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

typedef struct walk {
    const hx_model_shape *model;
    const hx_sharding *pattern;
    hx_sharding_visitor *visit;
    void *context;
} walk;

hx_strategy hx_sharding_strategy(const hx_sharding *sharding)
{
    if (sharding->kvp > 1 && sharding->ffn_ways == sharding->tpa)
        return HX_STRATEGY_PLAIN_KVP;
    if (sharding->kvp > 1)
        return sharding->micro_batches > 1 ? HX_STRATEGY_HOP_B : HX_STRATEGY_HELIX;
    return sharding->dp > 1 ? HX_STRATEGY_DATA : sharding->pp > 1 ? HX_STRATEGY_PIPELINE : HX_STRATEGY_TENSOR;
}

hx_sharding_text hx_sharding_format(const hx_sharding *sharding)
{
    const struct {
        const char *name;
        uint32_t ways;
    } splits[] = {{"PP", sharding->pp},   {"DP", sharding->dp},
                  {"KVP", sharding->kvp}, {sharding->dp * sharding->kvp > 1 ? "TPA" : "TP", sharding->tpa},
                  {"EP", sharding->ep},   {"runs", sharding->micro_batches}};
    hx_sharding_text out = {"one GPU"};
    size_t used = 0;
    for (size_t i = 0; i < HX_COUNT(splits); i++)
        if (splits[i].ways > 1)
            used += (size_t)snprintf(out.text + used, sizeof out.text - used, "%s%s=%u", used ? " " : "",
                                     splits[i].name, splits[i].ways);
    return out;
}

static bool allows(uint32_t pinned, uint32_t ways)
{
    return !pinned || pinned == ways;
}

static void visit_experts(const walk *in, hx_sharding sharding)
{
    uint32_t most = in->model->expert_layers ? in->model->config.experts.routing.experts : 1;
    for (sharding.ep = 1; sharding.ep <= HX_MIN(most, sharding.ffn_ways); sharding.ep++)
        if (sharding.ffn_ways % sharding.ep == 0 && allows(in->pattern->ep, sharding.ep))
            in->visit(in->context, &sharding);
}

/* The `rest` of a stage, beside TPA, splits either the batch or the sequence. */
static void visit_attention(const walk *in, hx_sharding sharding, uint32_t rest)
{
    sharding.dp = rest;
    sharding.kvp = sharding.micro_batches = 1;
    sharding.output_ways = sharding.tpa;
    sharding.ffn_ways = rest * sharding.tpa;
    if (allows(in->pattern->kvp, 1))
        visit_experts(in, sharding);
    if (rest == 1 || !allows(in->pattern->kvp, rest))
        return;
    sharding.dp = 1;
    sharding.kvp = rest;
    sharding.ffn_ways = sharding.tpa;
    visit_experts(in, sharding);
    sharding.output_ways = sharding.ffn_ways = rest * sharding.tpa;
    for (; sharding.tpa <= in->model->config.kv_heads && sharding.micro_batches <= HX_MAX_MICRO_BATCHES;
         sharding.micro_batches *= 2)
        visit_experts(in, sharding);
}

void hx_shardings_visit(const hx_model_shape *model, uint32_t gpus, const hx_sharding *pattern,
                        hx_sharding_visitor *visit, void *context)
{
    const hx_model_config *config = &model->config;
    uint32_t kv_heads = config->kv_heads;
    assert(kv_heads > 0);
    walk in = {model, pattern, visit, context};
    hx_sharding sharding = *pattern;
    for (sharding.pp = 1; sharding.pp <= HX_MIN(config->layers, (uint32_t)HX_MAX_STAGES); sharding.pp++) {
        uint32_t width = gpus % sharding.pp ? 0 : gpus / sharding.pp;
        for (sharding.tpa = 1; sharding.tpa <= HX_MIN(width, config->heads); sharding.tpa++)
            if (width % sharding.tpa == 0 && allows(pattern->tpa, sharding.tpa) &&
                (sharding.tpa <= kv_heads || sharding.tpa % kv_heads == 0))
                visit_attention(&in, sharding, width / sharding.tpa);
    }
}

/* The engine's tiers are inclusive, so DRAM holds the whole of a context that it streams. */
static double streamed_dram_bytes(const hx_workload *load, const hx_step_estimate *step)
{
    double scales = step->sharding.kv == HX_PLAN_FP8 ? 1 + 4.0 / load->model->config.head_dim : 1;
    return 1.05 * scales * step->kv_bytes * fmin(hx_stage_gpus(&step->sharding), load->hardware->node_gpus);
}

const char *hx_engine_lacks(const hx_workload *load, const hx_step_estimate *step)
{
    const hx_sharding *sharding = &step->sharding;
    const hx_hardware *gpu = load->hardware;
    uint32_t ranks = hx_stage_gpus(sharding);
    if (sharding->pp > 1)
        return "pipeline stages";
    if (sharding->dp > 1)
        return "data-parallel attention";
    if (sharding->ffn_ways < ranks)
        return "plain KVP";
    if (sharding->tpa > load->model->config.kv_heads)
        return "copies of KV heads";
    if (sharding->weights == HX_PLAN_FP4 || sharding->kv == HX_PLAN_FP4)
        return "FP4";
    if (sharding->weights != load->model->released)
        return "weights in another format than the checkpoint's";
    if (ranks > hx_option_table[HX_OPT_KVP].most)
        return "that many ranks";
    if (ranks > gpu->node_gpus && (fmod(gpu->node_gpus, sharding->tpa) != 0 || fmod(ranks, gpu->node_gpus) != 0))
        return "nodes with unequal or partial TPA groups";
    if (step->batch > hx_option_table[HX_OPT_MAX_BATCH].most)
        return "so large a batch";
    if (step->offloaded_bytes > 0 && (step->batch > 1 || streamed_dram_bytes(load, step) > gpu->dram_bytes))
        return "that much KV streamed from DRAM";
    return step->kv_room_bytes < (double)HX_MIB ? "room for KV" : NULL;
}

hx_serve_flags hx_serve_flags_format(const hx_workload *load, const hx_step_estimate *step)
{
    const hx_sharding *sharding = &step->sharding;
    bool in_gib = step->kv_room_bytes - fmod(step->kv_room_bytes, HX_GIB) > step->kv_bytes;
    char ep[24] = "", dram[40] = "";
    if (sharding->ep > 1)
        snprintf(ep, sizeof ep, " --ep %u", sharding->ep);
    if (step->offloaded_bytes > 0)
        snprintf(dram, sizeof dram, " --dram %.0fMiB", ceil(streamed_dram_bytes(load, step) / HX_MIB));
    hx_serve_flags out;
    snprintf(out.text, sizeof out.text, "--kvp %u --tpa %u%s%s --kv-dtype %s --max-batch %u --device-mem %.0f%s%s",
             sharding->kvp, sharding->tpa, ep,
             sharding->kvp == 1            ? ""
             : sharding->micro_batches > 1 ? " --hop-b on"
                                           : " --hop-b off",
             hx_precision_name(sharding->kv), step->batch,
             floor(step->kv_room_bytes / (double)(in_gib ? HX_GIB : HX_MIB)), in_gib ? "GiB" : "MiB", dram);
    return out;
}
