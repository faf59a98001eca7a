#include "plan/helix/step.h"

#include "plan/cost/range.h"
#include "plan/hardware/family.h"

#include <math.h>

/* Activations cross links in 16 bits. A head's partial result also carries its largest score and its sum. */
enum { ACTIVATION_BYTES = 2, STATISTICS_BYTES = 8, EXPERT_TILE_COLUMNS = 128 };

#define USABLE_DRAM 0.9

typedef struct work_sum {
    const hx_hardware *gpu;
    const hx_model_config *config;
    const hx_sharding *sharding;
    hx_step_work work;
} work_sum;

static void read_weights(work_sum *sum, hx_step_part part, hx_gemm_shape shape)
{
    sum->work.part_s[part] += hx_gemm_s(sum->gpu, &shape);
    sum->work.weights_read += shape.n * shape.k;
    sum->work.beyond |= hx_gemm_beyond(sum->gpu, &shape);
}

static void multiply(work_sum *sum, hx_step_part part, double rows, double outputs, double inputs)
{
    read_weights(sum, part, (hx_gemm_shape){rows, outputs, inputs, sum->sharding->weights});
    sum->work.weights_held += outputs * inputs;
}

/* A small kernel that reads and writes that many activations. */
static void touch(work_sum *sum, double values)
{
    sum->work.part_s[HX_PART_OTHER] += hx_elementwise_s(sum->gpu, 2 * values * ACTIVATION_BYTES);
}

static double collective_s(work_sum *sum, hx_collective_kind kind, double ranks, double stride, double bytes)
{
    hx_collective_shape shape = {kind, ranks, stride, bytes};
    sum->work.beyond |= hx_collective_beyond(sum->gpu, &shape);
    return hx_collective_s(sum->gpu, &shape);
}

/* Of the hidden states of `rows`, among neighbours. */
static double states_s(work_sum *sum, hx_collective_kind kind, double ranks, double rows)
{
    return collective_s(sum, kind, ranks, 1, rows * sum->config->hidden * ACTIVATION_BYTES);
}

/* Every KVP rank repeats these for its TPA group. */
static void project(work_sum *sum, const hx_attention_shape *shape)
{
    const hx_model_config *config = sum->config;
    const hx_latent_config *latent = &config->latent;
    if (!latent->dim) {
        multiply(sum, HX_PART_PROJECTIONS, shape->batch, (shape->heads + 2 * shape->kv_heads) * config->head_dim,
                 config->hidden);
        return;
    }
    double queries = shape->heads * (latent->key_dim + config->rope_dim);
    multiply(sum, HX_PART_PROJECTIONS, shape->batch,
             (latent->query_dim ? latent->query_dim : queries) + config->head_dim, config->hidden);
    touch(sum, shape->batch * (latent->query_dim + latent->dim));
    if (latent->query_dim)
        multiply(sum, HX_PART_PROJECTIONS, shape->batch, queries, latent->query_dim);
    /* Into the latent space and, after attention, out of it: a small product a head, costed as one wide one. */
    multiply(sum, HX_PART_PROJECTIONS, shape->batch, shape->heads * latent->dim, latent->key_dim);
    multiply(sum, HX_PART_PROJECTIONS, shape->batch, shape->heads * config->value_dim, latent->dim);
}

/* Helix hands each rank a few heads to merge. Plain KVP gathers every rank's results for all of the group's heads. */
static double exchange_s(work_sum *sum, const hx_attention_shape *shape)
{
    const hx_sharding *sharding = sum->sharding;
    bool helix = sharding->output_ways > sharding->tpa;
    double heads = helix ? ceil(shape->heads / sharding->kvp) : shape->heads;
    double bytes =
        shape->batch * heads * sharding->kvp * (sum->config->value_dim * ACTIVATION_BYTES + STATISTICS_BYTES);
    return collective_s(sum, helix ? HX_ALL_TO_ALL : HX_ALL_GATHER, sharding->kvp, sharding->tpa, bytes);
}

static void attend(work_sum *sum, hx_attention_shape shape)
{
    sum->work.kv_bytes = hx_attention_bytes(&shape);
    double micro_batches = fmin(sum->sharding->micro_batches, shape.batch);
    shape.batch = ceil(shape.batch / micro_batches);
    double compute_s = hx_attention_s(sum->gpu, &shape), all_to_all_s = exchange_s(sum, &shape);
    /* c + x + (n - 1) max(c, x), where each of n micro-batches pays its own launches. */
    sum->work.part_s[HX_PART_ATTENTION] += micro_batches * compute_s;
    sum->work.part_s[HX_PART_EXCHANGE] +=
        all_to_all_s + (micro_batches > 1 ? (micro_batches - 1) * fmax(0, all_to_all_s - compute_s) : 0);
    sum->work.beyond |= hx_attention_beyond(&shape);
}

static void add_attention(work_sum *sum, double batch, double context)
{
    const hx_model_config *config = sum->config;
    const hx_sharding *sharding = sum->sharding;
    /* Past the KV heads, TPA splits the query heads of each and copies its KV. */
    double kv_heads = ceil((double)config->kv_heads / sharding->tpa);
    double group = ceil((double)config->heads / fmax(config->kv_heads, sharding->tpa));
    hx_attention_shape shape = {.batch = ceil(batch / sharding->dp),
                                .context = ceil(context / sharding->kvp),
                                .heads = kv_heads * group,
                                .kv_heads = kv_heads,
                                .key_dim = config->head_dim,
                                .value_dim = config->latent.dim ? config->latent.dim : config->value_dim,
                                .latent = config->latent.dim,
                                .kv = sharding->kv};
    touch(sum, shape.batch * config->hidden);
    project(sum, &shape);
    attend(sum, shape);
    double merged = ceil(shape.heads * sharding->tpa / sharding->output_ways) * config->value_dim;
    if (sharding->kvp > 1)
        touch(sum, shape.batch * merged * sharding->kvp);
    multiply(sum, HX_PART_PROJECTIONS, shape.batch, config->hidden, merged);
    sum->work.part_s[HX_PART_COLLECTIVES] += states_s(sum, HX_ALL_REDUCE, sharding->output_ways, shape.batch);
}

static void add_dense(work_sum *sum, double rows, double width)
{
    double columns = ceil(width / sum->sharding->ffn_ways);
    multiply(sum, HX_PART_FFN, rows, 2 * columns, sum->config->hidden);
    touch(sum, rows * columns);
    multiply(sum, HX_PART_FFN, rows, sum->config->hidden, columns);
}

/* Tokens choose experts at random. The step waits for the group with the most that some token chose. */
static void add_experts(work_sum *sum, double rows)
{
    const hx_expert_config *experts = &sum->config->experts;
    const hx_sharding *sharding = sum->sharding;
    double count = experts->routing.experts, picks = rows * experts->routing.chosen, hidden = sum->config->hidden;
    double held = ceil(count / sharding->ep), chance = 1 - pow(1 - experts->routing.chosen / count, rows);
    double excess = sqrt(2 * log(sharding->ep) * held * chance * (1 - chance));
    double active = fmax(1, fmin(held * chance + excess, fmin(held, picks))), each = picks / (count * chance);
    double columns = ceil((double)experts->ffn * sharding->ep / sharding->ffn_ways);
    if (!sum->gpu->kernels->ideal && experts->ffn >= EXPERT_TILE_COLUMNS) /* each expert's share is padded */
        columns = ceil(columns / EXPERT_TILE_COLUMNS) * EXPERT_TILE_COLUMNS;
    read_weights(sum, HX_PART_OTHER, (hx_gemm_shape){ceil(rows / sharding->dp), count, hidden, HX_PLAN_BF16});
    touch(sum, rows * count);
    read_weights(sum, HX_PART_FFN, (hx_gemm_shape){each, active * 2 * columns, hidden, sharding->weights});
    touch(sum, each * active * columns);
    read_weights(sum, HX_PART_FFN, (hx_gemm_shape){each, active * hidden, columns, sharding->weights});
    touch(sum, each * active * hidden);
    sum->work.weights_held += (3 * held * columns + count) * hidden;
    sum->work.beyond |= HX_BEYOND_EXPERTS;
    if (experts->shared_ffn)
        add_dense(sum, rows, experts->shared_ffn);
}

/* Under data-parallel attention the rows are gathered first, or sent only to their experts where that is quicker. */
static double ffn_traffic_s(work_sum *sum, double rows, bool with_experts)
{
    const hx_sharding *sharding = sum->sharding;
    double ways = sharding->ffn_ways;
    if (sharding->dp == 1)
        return states_s(sum, HX_ALL_REDUCE, ways, rows);
    double gathered_s = states_s(sum, HX_ALL_GATHER, ways, rows) + states_s(sum, HX_REDUCE_SCATTER, ways, rows);
    if (!with_experts || sharding->ep < sharding->ffn_ways)
        return gathered_s;
    double sent = ceil(rows / sharding->dp) * sum->config->experts.routing.chosen;
    return fmin(gathered_s, 2 * states_s(sum, HX_ALL_TO_ALL, ways, sent));
}

hx_step_work hx_layer_work(const hx_workload *load, const hx_sharding *sharding, double batch, bool with_experts)
{
    work_sum sum = {.gpu = load->hardware, .config = &load->model->config, .sharding = sharding};
    add_attention(&sum, batch, load->context);
    touch(&sum, ceil(batch / sharding->dp) * sum.config->hidden);
    if (with_experts)
        add_experts(&sum, batch);
    else
        add_dense(&sum, batch, sum.config->ffn);
    sum.work.part_s[HX_PART_COLLECTIVES] += ffn_traffic_s(&sum, batch, with_experts);
    return sum.work;
}

/* The last norm, each GPU's share of the vocabulary, and the choice among their best tokens. */
static hx_step_work logits_work(const hx_workload *load, const hx_sharding *sharding, double rows)
{
    work_sum sum = {.gpu = load->hardware, .config = &load->model->config, .sharding = sharding};
    double words = ceil((double)sum.config->vocab / sharding->ffn_ways);
    touch(&sum, rows * sum.config->hidden);
    multiply(&sum, HX_PART_OTHER, rows, words, sum.config->hidden);
    touch(&sum, rows * words);
    sum.work.part_s[HX_PART_COLLECTIVES] +=
        collective_s(&sum, HX_ALL_GATHER, sharding->ffn_ways, 1, rows * sharding->ffn_ways * STATISTICS_BYTES);
    return sum.work;
}

static void add_work(hx_step_work *total, hx_step_work work, double times)
{
    for (hx_step_part part = 0; part < HX_STEP_PARTS; part++)
        total->part_s[part] += times * work.part_s[part];
    total->kv_bytes += times * work.kv_bytes;
    total->weights_read += times * work.weights_read;
    total->weights_held += times * work.weights_held;
    total->beyond |= work.beyond;
}

static double total_s(const double *part_s)
{
    double seconds = 0;
    for (hx_step_part part = 0; part < HX_STEP_PARTS; part++)
        seconds += part_s[part];
    return seconds;
}

/* From each stage to the next, and the token back to the first. */
static void add_sends(const hx_workload *load, const hx_sharding *sharding, double rows, hx_step_work *total)
{
    const hx_hardware *gpu = load->hardware;
    double bytes = ceil(rows / sharding->dp) * load->model->config.hidden * ACTIVATION_BYTES;
    double domains = ceil(sharding->pp * hx_stage_gpus(sharding) / gpu->domain_gpus);
    double far = domains > 1 ? fmin(domains, sharding->pp) : 0, near = sharding->pp - far;
    total->part_s[HX_PART_COLLECTIVES] +=
        (far > 0 ? far * hx_send_s(gpu, bytes, true) : 0) + (near > 0 ? near * hx_send_s(gpu, bytes, false) : 0);
    total->beyond |= far > 0 ? HX_BEYOND_NETWORK : 0;
}

double hx_offload_room_bytes(const hx_hardware *hardware)
{
    return hardware->host_link_bytes_per_s > 0 ? USABLE_DRAM * hardware->dram_bytes / hardware->node_gpus : 0;
}

/* What HBM cannot hold crosses the host link once a step, behind the rest of the step's work. */
static void offload(const hx_hardware *gpu, hx_step_estimate *step)
{
    step->kv_room_bytes = HX_USABLE_HBM * gpu->hbm_bytes - step->weight_bytes;
    step->offloaded_bytes = fmax(0, step->kv_bytes - step->kv_room_bytes);
    step->fits = step->kv_room_bytes > 0 && step->offloaded_bytes <= hx_offload_room_bytes(gpu);
    if (!step->fits || step->offloaded_bytes == 0)
        return;
    double dram_bytes_per_s = gpu->dram_bytes_per_s > 0 ? gpu->dram_bytes_per_s / gpu->node_gpus : INFINITY;
    double stream_s = step->offloaded_bytes / fmin(gpu->host_link_bytes_per_s, dram_bytes_per_s);
    step->part_s[HX_PART_OFFLOAD] = fmax(0, stream_s - total_s(step->part_s));
    step->beyond |= HX_BEYOND_OFFLOAD;
}

hx_step_estimate hx_step_cost(const hx_workload *load, const hx_sharding *sharding, uint32_t batch)
{
    const hx_model_config *config = &load->model->config;
    double in_flight = fmin(sharding->pp, batch), rows = ceil(batch / in_flight);
    uint32_t sparse = load->model->expert_layers, dense = config->layers - sparse;
    hx_step_work all = {0}, logits = logits_work(load, sharding, rows);
    if (dense)
        add_work(&all, hx_layer_work(load, sharding, rows, false), dense);
    if (sparse)
        add_work(&all, hx_layer_work(load, sharding, rows, true), sparse);
    /* A stage's layers are taken as average ones. Each stage must get through every micro-batch in a step. */
    double share = ceil((double)config->layers / sharding->pp) / config->layers;
    double busiest_s = in_flight * (share * total_s(all.part_s) + total_s(logits.part_s));
    double tables = sharding->pp > 1 || config->tied_embeddings ? 1 : 2;
    hx_step_estimate step = {
        .sharding = *sharding,
        .batch = batch,
        .weight_bytes = (share * all.weights_held + tables * logits.weights_held) * hx_weight_bytes(sharding->weights),
        .kv_bytes = share * all.kv_bytes / ceil(rows / sharding->dp) * ceil((double)batch / sharding->dp)};
    add_work(&all, logits, 1);
    if (sharding->pp > 1) {
        add_sends(load, sharding, rows, &all);
        all.part_s[HX_PART_OTHER] += fmax(0, busiest_s - total_s(all.part_s));
    }
    for (hx_step_part part = 0; part < HX_STEP_PARTS; part++)
        step.part_s[part] = all.part_s[part];
    step.beyond = all.beyond;
    offload(load->hardware, &step);
    step.seconds = total_s(step.part_s);
    return step;
}
