#include "plan/cost/range.h"
#include "plan/hardware/family.h"
#include "plan/helix/answer.h"

#include <stdio.h>
#include <string.h>

/* Both take `item` over, and turn any failure into NULL. */
static json_t *append(json_t *array, json_t *item)
{
    if (json_array_append_new(array, item) == 0)
        return array;
    json_decref(array);
    return NULL;
}

static json_t *set(json_t *object, const char *key, json_t *item)
{
    if (json_object_set_new(object, key, item) == 0)
        return object;
    json_decref(object);
    return NULL;
}

/* A path need not be UTF-8. */
static json_t *name_json(const char *name)
{
    char copy[2 * HX_HARDWARE_TEXT_BYTES];
    snprintf(copy, sizeof copy, "%s", name);
    return json_string(hx_text_clean(copy));
}

static json_t *beyond_json(unsigned beyond)
{
    json_t *reasons = json_array();
    for (unsigned bit = 1; bit < HX_BEYOND_END; bit <<= 1)
        reasons = beyond & bit ? append(reasons, json_string(hx_beyond_reason(bit))) : reasons;
    return reasons;
}

static json_t *flags_json(const hx_workload *load, const hx_step_estimate *step)
{
    if (hx_engine_lacks(load, step))
        return json_null();
    hx_serve_flags flags = hx_serve_flags_format(load, step);
    json_t *words = json_array();
    for (char *rest = flags.text; rest;)
        words = append(words, json_string(strsep(&rest, " ")));
    return words;
}

static json_t *layout_json(const hx_sharding *sharding)
{
    return json_pack("{si si si si si si si si}", "gpus", sharding->pp * hx_stage_gpus(sharding), "pp", sharding->pp,
                     "dp", sharding->dp, "kvp", sharding->kvp, "tpa", sharding->tpa, "tpf",
                     sharding->ffn_ways / sharding->ep, "ep", sharding->ep, "hop_b_runs", sharding->micro_batches);
}

static json_t *candidate_json(const hx_helix_answer *answer, const hx_frontier_point *candidate)
{
    const hx_step_estimate *step = &candidate->step;
    const hx_workload *load = &answer->search->load;
    if (!candidate->replicas)
        return json_null();
    json_t *parts = json_object();
    for (hx_step_part part = 0; part < HX_STEP_PARTS; part++)
        parts = set(parts, hx_step_part_names[part].key, json_real(step->part_s[part] * 1e3));
    return json_pack("{ss so si si ss ss sf sf sf sb so s{sI sI sI} so so ss?}", "strategy",
                     hx_strategy_names[hx_sharding_strategy(&step->sharding)].key, "layout",
                     layout_json(&step->sharding), "replicas", candidate->replicas, "batch", step->batch, "weights",
                     hx_precision_name(step->sharding.weights), "kv", hx_precision_name(step->sharding.kv),
                     "latency_ms", step->seconds * 1e3, "tokens_per_s_user", 1 / step->seconds, "tokens_per_s_gpu",
                     candidate->tokens_per_gpu_s, "within_limit", step->seconds <= answer->search->limit_s, "time_ms",
                     parts, "bytes_per_gpu", "weights", (json_int_t)step->weight_bytes, "kv",
                     (json_int_t)step->kv_bytes, "kv_in_host_dram", (json_int_t)step->offloaded_bytes,
                     "beyond_measured_range", beyond_json(step->beyond | answer->hardware_beyond), "serve_flags",
                     flags_json(load, step), "engine_lacks", hx_engine_lacks(load, step));
}

static json_t *frontier_json(const hx_helix_answer *answer, const hx_frontier *frontier)
{
    json_t *points = json_array();
    for (size_t i = 0; i < frontier->count; i++)
        points = append(points, candidate_json(answer, &frontier->points[i]));
    return points;
}

static json_t *strategies_json(const hx_helix_answer *answer)
{
    json_t *strategies = json_object();
    for (hx_strategy each = 0; each < HX_STRATEGIES; each++)
        strategies = set(strategies, hx_strategy_names[each].key,
                         json_pack("{so so}", "best", candidate_json(answer, &answer->result->strategy_bests[each]),
                                   "frontier", frontier_json(answer, &answer->result->strategy_frontiers[each])));
    return strategies;
}

static json_t *formats_json(const hx_helix_answer *answer)
{
    json_t *formats = json_array();
    for (size_t i = 0; i < answer->result->format_count; i++) {
        const hx_format_result *format = &answer->result->formats[i];
        formats =
            append(formats, json_pack("{ss ss so sb so}", "weights", hx_precision_name(format->weights), "kv",
                                      hx_precision_name(format->kv), "best", candidate_json(answer, &format->best),
                                      "fits_hbm", !format->outgrows_hbm, "gpus_needed",
                                      format->gpus_needed ? json_integer(format->gpus_needed) : json_null()));
    }
    return formats;
}

static json_t *networks_json(const hx_helix_answer *answer)
{
    json_t *networks = json_object();
    for (const hx_network_result *each = answer->networks; each < answer->networks + answer->network_count; each++)
        networks = set(networks, each->name,
                       json_pack("{so so}", "best", candidate_json(answer, &each->best), "fastest",
                                 candidate_json(answer, &each->fastest)));
    return networks;
}

static json_t *hardware_json(const hx_hardware *hardware)
{
    json_t *figures = json_object();
    for (size_t i = 0; i < HX_HARDWARE_FIGURES; i++) {
        hx_figure figure = hx_hardware_figure(hardware, i);
        if (figure.value > 0)
            figures = set(figures, figure.key,
                          json_pack("{sf so}", "value", figure.value, "source", name_json(figure.source)));
    }
    return json_pack("{so ss so}", "name", name_json(hardware->name), "kernels", hardware->kernels->name, "figures",
                     figures);
}

json_t *hx_helix_json(const hx_helix_answer *answer)
{
    const hx_search *search = answer->search;
    const hx_search_result *result = answer->result;
    const hx_model_shape *model = search->load.model;
    return json_pack(
        "{s{so sI sI sI si} so ss? sI si sf sI so so so so so so}", "model", "name", name_json(answer->model_name),
        "parameters", (json_int_t)model->parameters, "active_parameters", (json_int_t)model->active_parameters,
        "kv_values_per_token", (json_int_t)model->kv_values, "max_positions", model->config.max_positions, "hardware",
        hardware_json(search->load.hardware), "network", answer->network, "context", (json_int_t)search->load.context,
        "gpus", search->gpus, "max_latency_ms", search->limit_s * 1e3, "steps_tried", (json_int_t)result->tried, "best",
        candidate_json(answer, &result->best), "best_runnable", candidate_json(answer, &result->best_runnable),
        "frontier", frontier_json(answer, &result->frontier), "strategies", strategies_json(answer), "formats",
        formats_json(answer), "networks", networks_json(answer));
}
