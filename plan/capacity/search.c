#include "plan/capacity/search.h"

#include "base/log.h"

#include <math.h>

#define DEFAULT_TARGET 0.95 /* of what an unbounded cache hits */
#define PRECISION 0.01      /* of the smallest sizes */
enum { DRAM_SHARES = 4 };   /* as serve takes */

typedef struct capacity_search {
    hx_replays replays;
    hx_capacity_plan *plan;
    double sizes[HX_SITE_TIERS];
} capacity_search;

/* A flash tier that the plan lacks is tried in place of the other, since there is seldom a use for both. */
static hx_status predict_with(capacity_search *in, hx_site_tier tier, double size_bytes,
                              hx_capacity_outcome *outcome_out)
{
    double sizes[HX_SITE_TIERS];
    memcpy(sizes, in->sizes, sizeof sizes);
    if (tier >= HX_SITE_NVME && sizes[tier] == 0)
        sizes[HX_SITE_NVME] = sizes[HX_SITE_POOL] = 0;
    sizes[tier] = size_bytes;
    return hx_outcome_predict(&in->replays, sizes, outcome_out);
}

/* By bisection of the ratio. Under the store's policy the hit rate can dip as the size grows, so this finds a size that
 * reaches the target just above one that does not. */
static hx_status find_smallest(capacity_search *in, hx_site_tier tier, hx_compared_policy policy, double *size_out)
{
    const hx_site *site = in->plan->site;
    double enough = hx_site_trace(site, tier)->block_count, too_few = 0, hit_rate;
    HX_TRY(hx_replays_hit_rate(&in->replays, hx_replays_case(site, in->sizes, tier, policy, enough), &hit_rate));
    if (hit_rate < in->plan->target || in->plan->target == 0) {
        *size_out = in->plan->target == 0 ? 0 : NAN;
        return HX_OK;
    }
    while (enough - too_few > fmax(1, PRECISION * enough)) {
        double blocks = fmax(too_few + 1, floor(too_few > 0 ? sqrt(too_few * enough) : enough / 8));
        HX_TRY(hx_replays_hit_rate(&in->replays, hx_replays_case(site, in->sizes, tier, policy, blocks), &hit_rate));
        *(hit_rate >= in->plan->target ? &enough : &too_few) = blocks;
    }
    *size_out = hx_site_size(site, tier, fmin(enough, hx_site_index_blocks(site, tier)));
    return HX_OK;
}

/* The fewest drives that reach the target and bear their own traffic. More of them miss less, and so write less. */
static hx_status size_flash(capacity_search *in, hx_site_tier tier, double *capacity_drives_out)
{
    const hx_site *site = in->plan->site;
    double drive_bytes = site->hardware.nvme_bytes * (tier == HX_SITE_POOL ? site->nodes : 1), least_bytes;
    hx_capacity_outcome outcome;
    HX_TRY(predict_with(in, tier, 0, &outcome));
    if (outcome.hit_rate >= fmin(in->plan->target, in->plan->unbounded_hit_rate))
        return HX_OK;
    HX_TRY(find_smallest(in, tier, HX_COMPARED_STORE, &least_bytes));
    if (isnan(least_bytes)) /* then come as near as any size does */
        least_bytes = hx_site_size(site, tier,
                                   (double)hx_replays_case(site, in->sizes, tier, HX_COMPARED_STORE, INFINITY).blocks);
    *capacity_drives_out = least_bytes / drive_bytes;
    double too_few = fmax(ceil(*capacity_drives_out), 1) - 1;
    HX_TRY(predict_with(in, tier, (too_few + 1) * drive_bytes, &outcome));
    for (double enough = fmin(outcome.drives.count, 0x1p50);;) {
        double drives = floor((too_few + enough) / 2);
        if (drives == too_few) {
            in->sizes[tier] = enough * drive_bytes;
            return HX_OK;
        }
        HX_TRY(predict_with(in, tier, drives * drive_bytes, &outcome));
        *(outcome.drives.count <= drives ? &enough : &too_few) = drives;
    }
}

static hx_status choose(capacity_search *in, const hx_capacity_goal *goal)
{
    hx_capacity_plan *plan = in->plan;
    const hx_site *site = plan->site;
    const double defaults[HX_SITE_TIERS] = {site->free_hbm_bytes, floor(site->hardware.dram_bytes / DRAM_SHARES)};
    for (size_t tier = 0; tier < HX_SITE_TIERS; tier++)
        in->sizes[tier] = isnan(goal->sizes[tier]) ? defaults[tier] : goal->sizes[tier];
    plan->sized = !isnan(goal->sizes[HX_SITE_NVME]) || in->sizes[HX_SITE_POOL] > 0 ? HX_SITE_TIERS
                  : site->nodes > 1 && isnan(goal->sizes[HX_SITE_POOL])            ? HX_SITE_POOL
                                                                                   : HX_SITE_NVME;
    double capacity_drives = 0;
    if (plan->sized != HX_SITE_TIERS)
        HX_TRY(size_flash(in, plan->sized, &capacity_drives));
    HX_TRY(hx_outcome_predict(&in->replays, in->sizes, &plan->chosen));
    if (plan->sized != HX_SITE_TIERS) {
        plan->chosen.drives.needed[HX_BY_CAPACITY] = capacity_drives;
        plan->chosen.drives.binding = hx_drives_binding(&plan->chosen.drives);
    }
    for (hx_site_tier tier = 0; tier < HX_SITE_TIERS; tier++)
        HX_TRY(hx_outcome_compare(&in->replays, &plan->chosen, tier));
    return HX_OK;
}

/* Powers of two, up to one that holds all that it can, or the last that the machine has room for. */
static hx_status sweep(capacity_search *in, hx_site_tier tier)
{
    const hx_site *site = in->plan->site;
    double all_blocks = (double)hx_replays_case(site, in->sizes, tier, HX_COMPARED_STORE, INFINITY).blocks;
    double top =
        fmin(ceil(log2(hx_site_size(site, tier, fmax(all_blocks, 1)))), floor(log2(fmax(hx_site_room(site, tier), 1))));
    hx_sweep *rows = &in->plan->sweeps[tier];
    double own_bytes = in->sizes[tier];
    for (int below = HX_SWEEP_SIZES - 1; below >= 0; below--) {
        double size_bytes = exp2(top - below);
        if (own_bytes > 0 && own_bytes <= size_bytes) {
            rows->outcomes[rows->count++] = in->plan->chosen;
            own_bytes = 0;
        }
        if (size_bytes == in->sizes[tier] || (below && hx_site_blocks(site, tier, size_bytes) < 1))
            continue;
        HX_TRY(predict_with(in, tier, size_bytes, &rows->outcomes[rows->count]));
        HX_TRY(hx_outcome_compare(&in->replays, &rows->outcomes[rows->count++], tier));
    }
    if (own_bytes > 0)
        rows->outcomes[rows->count++] = in->plan->chosen;
    return HX_OK;
}

static hx_status fill_plan(capacity_search *in, const hx_capacity_goal *goal, hx_progress *progress)
{
    hx_capacity_plan *plan = in->plan;
    const hx_trace *trace = plan->site->trace;
    HX_TRY(hx_outcome_predict(&in->replays, (double[HX_SITE_TIERS]){0}, &plan->uncached));
    HX_TRY(hx_replays_hit_rate(&in->replays, (hx_replay_case){.trace = trace, .blocks = trace->block_count},
                               &plan->unbounded_hit_rate));
    plan->target = isnan(goal->hit_rate) ? DEFAULT_TARGET * plan->unbounded_hit_rate : goal->hit_rate;
    HX_TRY(choose(in, goal));
    for (hx_site_tier tier = 0; tier < HX_SITE_TIERS; tier++) {
        hx_progress_update(progress, tier, HX_SITE_TIERS);
        HX_TRY(sweep(in, tier));
        for (hx_compared_policy policy = 0; policy < HX_COMPARED_POLICIES; policy++)
            HX_TRY(find_smallest(in, tier, policy, &plan->smallest[tier][policy]));
    }
    return HX_OK;
}

hx_status hx_capacity_search(const hx_site *site, const hx_capacity_goal *goal, hx_capacity_plan *plan_out)
{
    hx_capacity_plan plan = {.site = site};
    capacity_search in = {.replays = {.site = site}, .plan = &plan};
    hx_progress progress = hx_progress_start("sweeping", "tiers");
    hx_status status = fill_plan(&in, goal, &progress);
    hx_progress_end(&progress);
    hx_replays_free(&in.replays);
    if (status == HX_OK)
        *plan_out = plan;
    return status;
}
