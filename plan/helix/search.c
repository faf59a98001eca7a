#include "plan/helix/search.h"

#include "base/arith.h"
#include "base/error.h"
#include "base/options/options.h"
#include "plan/hardware/quantity.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* Larger replicas are tried only at powers of two, which bounds the search's time. */
enum { MAX_UNEVEN_REPLICA = 144, MAX_BATCH = 65536 };

/* Batches grow until a user is this slow, or the limit if that is more. */
#define SLOWEST_STEP_S 0.2

typedef struct searcher {
    const hx_search *search;
    hx_search_result *result;
    hx_format_result *format;
    size_t shardings, joined; /* visited, and of them with the fabrics that they need */
    hx_status status;
} searcher;

static void keep_better(const hx_search *search, hx_frontier_point *best, const hx_frontier_point *other)
{
    bool both_within = best->step.seconds <= search->limit_s && other->step.seconds <= search->limit_s;
    if (!best->replicas || (both_within && other->tokens_per_gpu_s != best->tokens_per_gpu_s
                                ? other->tokens_per_gpu_s > best->tokens_per_gpu_s
                                : other->step.seconds < best->step.seconds))
        *best = *other;
}

static hx_step_estimate try_batch(searcher *in, const hx_sharding *sharding, uint32_t batch)
{
    const hx_search *search = in->search;
    hx_search_result *result = in->result;
    hx_frontier_point found = {.step = hx_step_cost(&search->load, sharding, batch),
                               .replicas = search->gpus / (sharding->pp * hx_stage_gpus(sharding))};
    result->tried++;
    in->joined += isfinite(found.step.seconds) != 0;
    found.step.fits &= isfinite(found.step.seconds) != 0;
    /* HOP-B needs a request for each micro-batch. */
    if (!found.step.fits || hx_div_up(batch, sharding->pp) < sharding->micro_batches)
        return found.step;
    found.tokens_per_gpu_s = (double)found.replicas * batch / found.step.seconds / search->gpus;
    hx_strategy strategy = hx_sharding_strategy(sharding);
    in->format->outgrows_hbm &= found.step.offloaded_bytes > 0;
    keep_better(search, &result->best, &found);
    keep_better(search, &result->strategy_bests[strategy], &found);
    keep_better(search, &in->format->best, &found);
    if (!hx_engine_lacks(&search->load, &found.step))
        keep_better(search, &result->best_runnable, &found);
    if (hx_frontier_add(&result->frontier, &found) != HX_OK ||
        hx_frontier_add(&result->strategy_frontiers[strategy], &found) != HX_OK)
        in->status = HX_NO_MEMORY;
    return found.step;
}

/* Between a count of `unit`s that is within the limit and one that is not. */
static void close_in_on_limit(searcher *in, const hx_sharding *sharding, uint32_t unit, uint32_t within, uint32_t past)
{
    while (past - within > 1 + within / 128) {
        uint32_t middle = (within + past) / 2;
        hx_step_estimate step = try_batch(in, sharding, middle * unit);
        *(step.fits && step.seconds <= in->search->limit_s ? &within : &past) = middle;
    }
}

/* One request, then a sixth more each time, and also the most that HBM holds and the most within the limit. */
static void try_sharding(void *context, const hx_sharding *sharding)
{
    searcher *in = context;
    const hx_search *search = in->search;
    in->shardings++;
    hx_step_estimate step = try_batch(in, sharding, search->batch ? search->batch : 1);
    if (search->batch || !step.fits)
        return;
    uint32_t unit = sharding->pp * sharding->dp * sharding->micro_batches, last = 0;
    double filling = floor(step.kv_room_bytes / step.kv_bytes / (sharding->pp * sharding->micro_batches));
    bool was_within = false;
    for (uint32_t grid = 1; step.fits && (!last || step.seconds <= fmax(SLOWEST_STEP_S, search->limit_s));) {
        uint32_t count = filling > last && filling < grid ? (uint32_t)filling : grid;
        if (count * unit > MAX_BATCH)
            break;
        step = count * unit > 1 ? try_batch(in, sharding, count * unit) : step;
        bool within = step.fits && step.seconds <= search->limit_s;
        if (was_within && !within)
            close_in_on_limit(in, sharding, unit, last, count);
        was_within = within;
        last = count;
        if (count == grid)
            grid += 1 + grid / 6;
    }
    if (last * unit > hx_option_table[HX_OPT_MAX_BATCH].most) /* the engine's largest */
        try_batch(in, sharding, hx_option_table[HX_OPT_MAX_BATCH].most);
}

static hx_sharding pattern_of(const hx_search *search, const hx_format_result *format)
{
    return (hx_sharding){
        .kvp = search->kvp, .tpa = search->tpa, .ep = search->ep, .weights = format->weights, .kv = format->kv};
}

static bool is_power_of_two(uint32_t count)
{
    return !(count & (count - 1));
}

static bool is_replica_size(const hx_search *search, uint32_t size)
{
    bool shares_evenly = search->gpus <= MAX_UNEVEN_REPLICA && search->gpus % size == 0;
    bool fills_domain = size <= MAX_UNEVEN_REPLICA && size == search->load.hardware->domain_gpus;
    return is_power_of_two(size) || shares_evenly || fills_domain ||
           size == HX_MAX(search->kvp, 1U) * HX_MAX(search->tpa, 1U);
}

typedef struct fitting {
    const hx_search *search;
    bool found;
} fitting;

static void try_fit(void *context, const hx_sharding *sharding)
{
    fitting *in = context;
    if (in->found || sharding->micro_batches > 1)
        return;
    hx_step_estimate step = hx_step_cost(&in->search->load, sharding, HX_MAX(in->search->batch, 1U));
    in->found = step.fits && step.offloaded_bytes == 0;
}

static double request_bytes(const hx_search *search, hx_precision kv)
{
    return HX_MAX(search->batch, 1U) * search->load.context * hx_model_kv_bytes_per_token(search->load.model, kv);
}

static uint32_t gpus_needed(const hx_search *search, const hx_format_result *format)
{
    const hx_workload *load = &search->load;
    hx_sharding pattern = pattern_of(search, format);
    fitting in = {.search = search};
    double least =
        hx_model_gpus_needed(load->model, load->hardware, format->weights, request_bytes(search, format->kv));
    for (uint32_t gpus = 1; gpus <= HX_MAX_REPLICA_GPUS; gpus++) {
        if (gpus >= least && (gpus <= MAX_UNEVEN_REPLICA || is_power_of_two(gpus)))
            hx_shardings_visit(load->model, gpus, &pattern, try_fit, &in);
        if (in.found)
            return gpus;
    }
    return 0;
}

/* Each format that the GPU has, for both weights and KV, and the checkpoint's weights with each KV that the engine has.
 */
static void list_formats(const hx_search *search, hx_search_result *result)
{
    hx_precision released = search->load.model->released;
    bool any_weights = search->weights == HX_PRECISIONS, any_kv = search->kv == HX_PRECISIONS;
    for (hx_precision weights = 0; weights < HX_PRECISIONS; weights++) {
        if (any_weights ? search->load.hardware->flops[weights] == 0 && weights != released
                        : weights != search->weights)
            continue;
        for (hx_precision kv = 0; kv < HX_PRECISIONS; kv++)
            if (any_kv ? kv == weights || (any_weights && weights == released && kv != HX_PLAN_FP4) : kv == search->kv)
                result->formats[result->format_count++] =
                    (hx_format_result){.weights = weights, .kv = kv, .outgrows_hbm = true};
    }
}

static hx_status explain_nothing(const searcher *in)
{
    const hx_search *search = in->search;
    const hx_format_result *format = &in->result->formats[0];
    const hx_model_shape *model = search->load.model;
    if (!in->shardings)
        return HX_FAIL(
            HX_INVALID,
            "no layout on %u GPUs has that --kvp, --tpa and --ep: KVP x TPA must fit the GPUs, and EP divide "
            "it; the model has %u KV heads and %u experts",
            search->gpus, model->config.kv_heads, model->config.experts.routing.experts);
    char needed[64], requests[32] = "one request";
    snprintf(needed, sizeof needed, format->gpus_needed ? "at least %u" : "more than %u",
             format->gpus_needed ? format->gpus_needed : HX_MAX_REPLICA_GPUS);
    if (search->batch > 1)
        snprintf(requests, sizeof requests, "%u requests", search->batch);
    bool unjoined = !in->joined || (format->gpus_needed && format->gpus_needed <= search->gpus);
    return HX_FAIL(
        HX_NO_SPACE,
        "the model does not fit on %u x %s: it needs %s GPUs%s for %s of %s weights and %s of %s KV for %s%s",
        search->gpus, search->load.hardware->name, needed,
        search->kvp || search->tpa || search->ep ? " in that layout" : "",
        hx_quantity_format(HX_BYTES, model->parameters * hx_weight_bytes(format->weights)).text,
        hx_precision_name(format->weights), hx_quantity_format(HX_BYTES, request_bytes(search, format->kv)).text,
        hx_precision_name(format->kv), requests,
        unjoined ? ", in a replica that the hardware's 'scale-up' and 'scale-out' join" : "");
}

hx_status hx_search_run(const hx_search *search, hx_search_result *result_out)
{
    hx_search_result result = {0};
    searcher in = {.search = search, .result = &result};
    list_formats(search, &result);
    for (size_t i = 0; i < result.format_count; i++) {
        in.format = &result.formats[i];
        hx_sharding pattern = pattern_of(search, in.format);
        for (uint32_t size = 1; size <= HX_MIN(search->gpus, (uint32_t)HX_MAX_REPLICA_GPUS); size++)
            if (is_replica_size(search, size))
                hx_shardings_visit(search->load.model, size, &pattern, try_sharding, &in);
        uint32_t needed = in.format->outgrows_hbm ? gpus_needed(search, in.format) : 0;
        if (needed && needed <= search->gpus && !is_replica_size(search, needed))
            hx_shardings_visit(search->load.model, needed, &pattern, try_sharding, &in);
        in.format->gpus_needed = in.format->outgrows_hbm ? needed : 0;
    }
    hx_status status = in.status == HX_OK && !result.best.replicas ? explain_nothing(&in) : in.status;
    if (status == HX_OK)
        *result_out = result;
    else
        hx_search_result_free(&result);
    return status;
}

void hx_search_result_free(hx_search_result *result)
{
    free(result->frontier.points);
    for (hx_strategy strategy = 0; strategy < HX_STRATEGIES; strategy++)
        free(result->strategy_frontiers[strategy].points);
}
