#include "plan/capacity/replays.h"

#include "plan/replay/optimum.h"

#include <math.h>
#include <stdlib.h>

void hx_replays_free(hx_replays *replays)
{
    for (size_t tier = 0; tier < HX_SITE_TIERS; tier++)
        free(replays->steps[tier]);
}

hx_replay_case hx_replays_case(const hx_site *site, const double sizes[HX_SITE_TIERS], hx_site_tier tier,
                               hx_compared_policy policy, double blocks)
{
    /* As in hx_victim_is_worth_more: only the tier that puts land in may decline, and only with no disk below it. */
    bool is_last = tier < HX_SITE_NVME && sizes[HX_SITE_NVME] == 0 && sizes[HX_SITE_POOL] == 0 &&
                   (tier == HX_SITE_DRAM || sizes[HX_SITE_DRAM] == 0);
    const hx_trace *trace = hx_site_trace(site, tier);
    blocks = fmin(fmin(blocks, hx_site_index_blocks(site, tier)), trace->block_count);
    return (hx_replay_case){trace, policy, (uint64_t)blocks, !is_last || policy != HX_COMPARED_STORE};
}

static bool is_same(hx_replay_case a, hx_replay_case b)
{
    return a.trace == b.trace && a.policy == b.policy && a.blocks == b.blocks && a.takes_all == b.takes_all;
}

static hx_status replay(hx_replays *replays, hx_replay_case what, hx_replay_step *steps_out, double *hit_rate_out)
{
    hx_replay_totals result;
    hx_replay_tier tier = {what.policy == HX_COMPARED_LRU ? HX_POLICY_LRU : HX_POLICY_LEARNED, what.blocks,
                           .takes_all = what.takes_all};
    HX_TRY(what.policy == HX_COMPARED_OPTIMUM ? hx_optimum(what.trace, what.blocks, &result.hit_tokens)
                                              : hx_replay(what.trace, tier, steps_out, &result));
    *hit_rate_out = hx_share_of_trace(what.trace, (double)result.hit_tokens);
    if (replays->known_count < HX_KNOWN_REPLAYS)
        replays->known[replays->known_count++] = (hx_known_replay){what, *hit_rate_out};
    return HX_OK;
}

hx_status hx_replays_hit_rate(hx_replays *replays, hx_replay_case what, double *hit_rate_out)
{
    if (!what.blocks) {
        *hit_rate_out = 0;
        return HX_OK;
    }
    /* A cache that never evicts has no use for a policy, and the optimum is the quickest. */
    if (what.blocks == what.trace->block_count)
        what = (hx_replay_case){what.trace, HX_COMPARED_OPTIMUM, what.blocks, true};
    for (const hx_known_replay *known = replays->known; known < replays->known + replays->known_count; known++) {
        if (is_same(known->what, what)) {
            *hit_rate_out = known->hit_rate;
            return HX_OK;
        }
    }
    return replay(replays, what, NULL, hit_rate_out);
}

hx_status hx_replays_step(hx_replays *replays, const double sizes[HX_SITE_TIERS], hx_site_tier tier)
{
    const hx_site *site = replays->site;
    hx_replay_case what =
        hx_replays_case(site, sizes, tier, HX_COMPARED_STORE, hx_site_blocks(site, tier, sizes[tier]));
    if (is_same(what, replays->latest[tier]))
        return HX_OK;
    free(replays->steps[tier]);
    replays->latest[tier] = (hx_replay_case){0};
    replays->steps[tier] = calloc(site->trace->request_count, sizeof(hx_replay_step));
    if (!replays->steps[tier])
        return HX_OUT_OF_MEMORY();
    if (what.blocks)
        HX_TRY(replay(replays, what, replays->steps[tier], &(double){0}));
    replays->latest[tier] = what;
    return HX_OK;
}
