#include "plan/capacity/warnings.h"

#include "kvstore/store.h"
#include "plan/report/text.h"

#include <math.h>
#include <stdarg.h>

#define AMOUNT(value, unit) hx_amount(value, HX_UNIT_##unit).text
#define WARMING 0.02 /* of hit rate, by which the second half may be above the whole */
enum { FEW_REQUESTS = 1000, ENOUGH_FOR_GAPS = 10, BRIEF_S = 600 };

void hx_warnings_add(hx_warnings *warnings, const char *kind, const char *format, ...)
{
    if (warnings->count == HX_MAX_WARNINGS)
        return;
    hx_warning *next = &warnings->items[warnings->count++];
    next->kind = kind;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(next->text, sizeof next->text, format, arguments);
    va_end(arguments);
}

static void check_width(hx_warnings *out, const hx_site *site)
{
    if (site->model_gpus > site->hardware.domain_gpus)
        hx_warnings_add(
            out, "wide_model",
            "A copy of the model spans %u GPUs, and the fast network joins %.0f. The times to the first token "
            "leave out the collectives, so they are too low.",
            site->model_gpus, site->hardware.domain_gpus);
}

static void check_times(hx_warnings *out, const hx_site *site)
{
    const hx_trace *trace = site->trace;
    if (isnan(site->trace_s))
        hx_warnings_add(out, "no_times", "%s. %s",
                        trace->untimed_requests ? "Not every request has a number as its timestamp"
                                                : "The trace's timestamps do not advance",
                        isnan(site->requests_per_s) ? "Give --request-rate to see bandwidth and wear."
                                                    : "Its requests are taken to come evenly, so peaks are too low.");
    else if (trace->backward_requests)
        hx_warnings_add(out, "backward_times",
                        "Timestamps go back at %zu of %zu requests. They are replayed in the file's order, and a long "
                        "step back is taken as a restart; sort the file if that is wrong.",
                        trace->backward_requests, trace->request_count);
}

static void check_gaps(hx_warnings *out, const hx_site *site)
{
    const hx_trace_request *requests = site->trace->requests;
    for (size_t i = 1; i < site->trace->request_count && site->trace->request_count >= ENOUGH_FOR_GAPS; i++)
        if (requests[i].at_s - requests[i - 1].at_s > site->trace_s / 2)
            hx_warnings_add(out, "idle_gap",
                            "Most of the trace's time is one gap of %s, before request %zu, so its mean rate says "
                            "little. Check that timestamp.",
                            AMOUNT(requests[i].at_s - requests[i - 1].at_s, SECONDS), i + 1);
}

static void check_length(hx_warnings *out, const hx_capacity_plan *plan)
{
    const hx_site *site = plan->site;
    if (site->trace->request_count < FEW_REQUESTS || site->trace_s < BRIEF_S)
        hx_warnings_add(out, "short_trace",
                        "The trace is too short to stand for a day's traffic: %zu requests%s%s. Use at least %d, over "
                        "%d minutes; timestamps are in milliseconds.",
                        site->trace->request_count, isnan(site->trace_s) ? "" : " in ",
                        isnan(site->trace_s) ? "" : AMOUNT(site->trace_s, SECONDS), FEW_REQUESTS, BRIEF_S / 60);
    if (plan->chosen.late_hit_rate > plan->chosen.hit_rate + WARMING)
        hx_warnings_add(out, "still_warming",
                        "The trace is too short to hide its cold start: its second half hits %s, and the whole %s. A "
                        "longer one would likely hit more and write less.",
                        AMOUNT(plan->chosen.late_hit_rate, SHARE), AMOUNT(plan->chosen.hit_rate, SHARE));
    double smallest = hx_site_blocks(site, HX_SITE_POOL, plan->smallest[HX_SITE_POOL][HX_COMPARED_STORE]);
    if (2 * smallest > site->trace->block_count)
        hx_warnings_add(out, "target_too_high",
                        "The trace is too short for the smallest sizes: they hold %s of all that it has, so a longer "
                        "one may need more.",
                        AMOUNT(smallest / site->trace->block_count, SHARE));
    for (size_t tier = 0; tier < HX_SITE_TIERS; tier++) {
        const hx_tier_load *load = &plan->chosen.tiers[tier];
        if (hx_tier_is_underused(load))
            hx_warnings_add(out, "never_turns_over",
                            "The trace is too short to judge %s of %s, which %s. It may hit more, from reuse that "
                            "comes later than the trace shows.",
                            AMOUNT(load->size_bytes, BYTES), hx_site_tiers[tier].name,
                            load->fills < 1 ? "it never fills" : "it fills only late");
    }
}

static void check_target(hx_warnings *out, const hx_capacity_plan *plan)
{
    if (plan->target > plan->unbounded_hit_rate)
        hx_warnings_add(out, "target_missed", "No cache hits %s of this trace; one that never evicts hits %s.",
                        AMOUNT(plan->target, SHARE), AMOUNT(plan->unbounded_hit_rate, SHARE));
    else if (plan->chosen.hit_rate < plan->target)
        hx_warnings_add(out, "target_missed", "These sizes hit %s, short of the target of %s.",
                        AMOUNT(plan->chosen.hit_rate, SHARE), AMOUNT(plan->target, SHARE));
}

static void check_tier(hx_warnings *out, const hx_capacity_plan *plan, hx_site_tier tier)
{
    const hx_site *site = plan->site;
    const hx_tier_load *load = &plan->chosen.tiers[tier];
    const hx_site_tier_words *words = &hx_site_tiers[tier];
    double indexed_bytes = hx_site_size(site, tier, hx_site_index_blocks(site, tier));
    if (load->size_bytes > hx_site_room(site, tier))
        hx_warnings_add(out, "beyond_hardware", "%s is more than the %s of %s that %s has room for.", words->flag,
                        AMOUNT(hx_site_room(site, tier), BYTES), words->name, words->scope);
    if (hx_site_blocks(site, tier, load->size_bytes) > hx_site_index_blocks(site, tier))
        hx_warnings_add(
            out, "index_full",
            "A node's index holds %s blocks of %u tokens, so only %s of the %s tier's %s %s holds blocks at "
            "a time. Larger blocks (--block-tokens) or more nodes use more.",
            AMOUNT(hx_site_node_index_blocks(site), NONE), site->block_tokens, AMOUNT(indexed_bytes, BYTES),
            words->name, AMOUNT(load->size_bytes, BYTES), words->scope);
    if (load->busy > 1)
        hx_warnings_add(out, "link_full", "At the peak the %s tier needs %s of its link's speed; add nodes.",
                        words->name, AMOUNT(load->busy, SHARE));
    double cached[HX_SITE_TIERS] = {0}, tokens = (double)site->trace->input_tokens / (double)site->trace->request_count;
    double recompute_s = hx_site_first_token_s(site, cached, tokens, 0);
    cached[tier] = tokens;
    double load_s = hx_site_first_token_s(site, cached, tokens, plan->chosen.drives.count);
    if (load->hit_rate > 0 && load_s > recompute_s)
        hx_warnings_add(out, "slower_than_recompute", "An average prompt takes %s from %s, and only %s to recompute.",
                        AMOUNT(load_s, SECONDS), words->name, AMOUNT(recompute_s, SECONDS));
}

static void check_nodes(hx_warnings *out, const hx_capacity_plan *plan)
{
    const hx_site *site = plan->site;
    const hx_drives *drives = &plan->chosen.drives;
    double busy_gpus = plan->chosen.prefill.busy_gpus;
    if (busy_gpus > site->gpus)
        hx_warnings_add(out, "too_few_gpus",
                        "Prefill alone keeps %s GPUs busy, and there are %.0f. Give --nodes %.0f or more, or a lower "
                        "--request-rate.",
                        AMOUNT(busy_gpus, NONE), site->gpus, ceil(busy_gpus / site->gpus * site->nodes));
    if (drives->count > HX_MAX_DRIVES)
        hx_warnings_add(out, "too_many_drives", "A server takes at most %d drives. Add nodes%s.", HX_MAX_DRIVES,
                        drives->binding == HX_BY_ENDURANCE
                            ? ", choose drives with a higher nvme-dwpd, or give up hits with serve --write-budget"
                            : ", or choose better drives");
}

void hx_warnings_check_plan(hx_warnings *warnings, const hx_capacity_plan *plan)
{
    check_target(warnings, plan);
    check_nodes(warnings, plan);
    for (hx_site_tier tier = 0; tier < HX_SITE_TIERS; tier++)
        check_tier(warnings, plan, tier);
    check_width(warnings, plan->site);
    check_times(warnings, plan->site);
    check_gaps(warnings, plan->site);
    check_length(warnings, plan);
}
