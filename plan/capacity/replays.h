/* A site's trace replayed at any size of any tier, remembering what need not be replayed again. One thread at a time.
 *
 * The store's tiers are inclusive, and each is told of every request. So each can be replayed alone. */
#ifndef HX_PLAN_CAPACITY_REPLAYS_H
#define HX_PLAN_CAPACITY_REPLAYS_H

#include "plan/capacity/site.h"
#include "plan/replay/replay.h"

/* The store's own policy, and those that it is compared with. */
typedef enum hx_compared_policy {
    HX_COMPARED_STORE,
    HX_COMPARED_LRU,
    HX_COMPARED_OPTIMUM,
    HX_COMPARED_POLICIES
} hx_compared_policy;

typedef struct hx_replay_case {
    const hx_trace *trace;
    hx_compared_policy policy;
    uint64_t blocks;
    bool takes_all;
} hx_replay_case;

typedef struct hx_known_replay {
    hx_replay_case what;
    double hit_rate;
} hx_known_replay;

enum { HX_KNOWN_REPLAYS = 512 };

/* Zeroed, with its site, it is ready. */
typedef struct hx_replays {
    const hx_site *site; /* borrowed */
    hx_known_replay known[HX_KNOWN_REPLAYS];
    size_t known_count;
    hx_replay_case latest[HX_SITE_TIERS];
    hx_replay_step *steps[HX_SITE_TIERS]; /* of `latest` */
} hx_replays;

void hx_replays_free(hx_replays *replays);

/* A tier of so many blocks, or as many as the index allows, beside tiers of these sizes. */
hx_replay_case hx_replays_case(const hx_site *site, const double sizes[HX_SITE_TIERS], hx_site_tier tier,
                               hx_compared_policy policy, double blocks);
hx_status hx_replays_hit_rate(hx_replays *replays, hx_replay_case what, double *hit_rate_out);
/* Fills `steps[tier]`, under the store's policy. */
hx_status hx_replays_step(hx_replays *replays, const double sizes[HX_SITE_TIERS], hx_site_tier tier);

static inline double hx_share_of_trace(const hx_trace *trace, double tokens)
{
    return trace->input_tokens ? tokens / (double)trace->input_tokens : 0;
}

#endif
