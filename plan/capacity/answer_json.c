#include "plan/capacity/answer.h"

#include <math.h>

static json_t *number(double value)
{
    return isfinite(value) ? json_real(value) : json_null();
}

static json_t *whole(double value)
{
    return fabs(value) < 0x1p62 ? json_integer(llround(value)) : number(value);
}

/* Both take their arguments over, and pass a failure on as NULL. */
static json_t *with(json_t *object, const char *key, json_t *value)
{
    if (json_object_set_new(object, key, value) == 0)
        return object;
    json_decref(object);
    return NULL;
}

static json_t *append(json_t *array, json_t *value)
{
    if (json_array_append_new(array, value) == 0)
        return array;
    json_decref(array);
    return NULL;
}

static json_t *policies_json(const double values[HX_COMPARED_POLICIES], json_t *(*form)(double))
{
    return json_pack("{so so so}", "learned", form(values[HX_COMPARED_STORE]), "lru", form(values[HX_COMPARED_LRU]),
                     "optimum", form(values[HX_COMPARED_OPTIMUM]));
}

static json_t *flow_json(hx_flow flow)
{
    return json_pack("{so so}", "mean", number(flow.mean), "peak", number(flow.peak));
}

static json_t *tier_json(const hx_tier_load *load)
{
    return json_pack("{so sf so so so so so}", "size_bytes", whole(load->size_bytes), "hit_rate", load->hit_rate,
                     "alone", policies_json(load->alone, number), "read_bytes_per_s", flow_json(load->read),
                     "written_bytes_per_s", flow_json(load->written), "busy", number(load->busy), "fills",
                     number(load->fills));
}

static json_t *drives_json(const hx_drives *drives)
{
    json_t *needed = json_object();
    for (hx_bound bound = 0; bound < HX_BOUNDS; bound++)
        needed = with(needed, hx_bound_name(bound), number(drives->needed[bound]));
    return json_pack("{so ss? so so so}", "per_node", whole(drives->count), "binding",
                     drives->count > 0 ? hx_bound_name(drives->binding) : NULL, "needed", needed,
                     "written_bytes_per_day", number(drives->daily_bytes), "writes_per_day",
                     number(drives->writes_per_day));
}

static json_t *prefill_json(const hx_prefill *prefill)
{
    return json_pack("{s{sf sf sf} so}", "ttft_ms", "mean", 1e3 * prefill->mean_s, "p50", 1e3 * prefill->p50_s, "p99",
                     1e3 * prefill->p99_s, "busy_gpus", number(prefill->busy_gpus));
}

static json_t *sweep_json(const hx_sweep *sweep, hx_site_tier tier)
{
    json_t *rows = json_array();
    for (const hx_capacity_outcome *outcome = sweep->outcomes; outcome < sweep->outcomes + sweep->count; outcome++) {
        json_t *row = with(tier_json(&outcome->tiers[tier]), "total_hit_rate", number(outcome->hit_rate));
        row = with(row, "drives", drives_json(&outcome->drives));
        rows = append(rows, with(row, "prefill", prefill_json(&outcome->prefill)));
    }
    return rows;
}

static json_t *cost_json(const hx_cost *cost)
{
    return json_pack("{so so so so}", "count", number(cost->count), "price", number(cost->price), "watts",
                     number(cost->watts), "yearly", number(cost->yearly));
}

static json_t *bill_json(const hx_bill *bill)
{
    return bill ? json_pack("{so so so so}", "dram_gb", cost_json(&bill->dram_gb), "drives", cost_json(&bill->drives),
                            "cache", cost_json(&bill->cache), "spared_gpus", cost_json(&bill->spared_gpus))
                : json_null();
}

static json_t *site_json(const hx_site *site)
{
    const hx_hardware *hardware = &site->hardware;
    return json_pack("{ss sI sI sI ss ss sf so sf sI so s{so sf sf sf sf}}", "hardware", hardware->name, "nodes",
                     (json_int_t)site->nodes, "model_gpus", (json_int_t)site->model_gpus, "replicas",
                     (json_int_t)site->replicas, "routing", site->random_routing ? "random" : "affinity", "weights",
                     hx_precision_name(site->weights), "kv_bytes_per_token", site->token_bytes, "requests_per_s",
                     number(site->requests_per_s), "trace_scale", site->scale, "trace_requests",
                     (json_int_t)site->trace->request_count, "trace_s", number(site->trace_s), "drive", "size_bytes",
                     whole(hardware->nvme_bytes), "read_bytes_per_s", hardware->nvme_read_bytes_per_s,
                     "write_bytes_per_s", hardware->nvme_write_bytes_per_s, "rated_writes_per_day",
                     hardware->nvme_writes_per_day, "write_amplification", site->write_amplification);
}

json_t *hx_capacity_json(const hx_capacity_answer *answer)
{
    const hx_capacity_plan *plan = answer->plan;
    json_t *tiers = json_object(), *smallest = json_object(), *sweeps = json_object(), *warnings = json_array();
    for (hx_site_tier tier = 0; tier < HX_SITE_TIERS; tier++) {
        const char *key = hx_site_tiers[tier].key;
        tiers = with(tiers, key, tier_json(&plan->chosen.tiers[tier]));
        smallest = with(smallest, key, policies_json(plan->smallest[tier], whole));
        sweeps = with(sweeps, key, sweep_json(&plan->sweeps[tier], tier));
    }
    for (size_t i = 0; i < answer->warnings->count; i++) {
        const hx_warning *warning = &answer->warnings->items[i];
        warnings = append(warnings, json_pack("{ss ss}", "kind", warning->kind, "text", warning->text));
    }
    return json_pack("{sf sf sf so so so so so so so so so}", "hit_rate", plan->chosen.hit_rate, "target_hit_rate",
                     plan->target, "unbounded_hit_rate", plan->unbounded_hit_rate, "tiers", tiers, "drives",
                     drives_json(&plan->chosen.drives), "prefill", prefill_json(&plan->chosen.prefill), "recompute",
                     prefill_json(&plan->uncached.prefill), "smallest_bytes", smallest, "cost", bill_json(answer->bill),
                     "warnings", warnings, "site", site_json(plan->site), "sweeps", sweeps);
}
