/* What a site's traffic does to tiers of given sizes: hits, bandwidth, wear and waits. One thread at a time. */
#ifndef HX_PLAN_CAPACITY_OUTCOME_H
#define HX_PLAN_CAPACITY_OUTCOME_H

#include "plan/capacity/replays.h"

enum { HX_PEAK_WINDOW_S = 60 };

/* For one node, in a second. Both are NAN where the request rate is unknown, as is all that follows from them. */
typedef struct hx_flow {
    double mean, peak;
} hx_flow;

typedef struct hx_tier_load {
    double size_bytes;
    double hit_rate;                    /* of the tokens that it supplies, since no faster tier has them */
    double alone[HX_COMPARED_POLICIES]; /* of the tokens that it has; see hx_outcome_compare */
    hx_flow read, written;              /* bytes; those to drives count replicas and the store's write amplification */
    double busy;                        /* the share of its speed that the peak takes */
    double fills;                       /* how often the trace writes as much as it holds; NAN if it is off */
} hx_tier_load;

typedef enum hx_bound { HX_BY_CAPACITY, HX_BY_BANDWIDTH, HX_BY_ENDURANCE, HX_BOUNDS } hx_bound;

/* For one node. NVMe and the pool share the drives. */
typedef struct hx_drives {
    double needed[HX_BOUNDS]; /* not rounded */
    double count;
    hx_bound binding;
    double daily_bytes;    /* written to all */
    double writes_per_day; /* of each whole drive */
} hx_drives;

typedef struct hx_prefill {
    double mean_s, p50_s, p99_s; /* to the first token, without queueing */
    double busy_gpus;            /* of all nodes, on average */
} hx_prefill;

typedef struct hx_capacity_outcome {
    hx_tier_load tiers[HX_SITE_TIERS];
    double hit_rate;
    double late_hit_rate; /* in the trace's second half */
    hx_drives drives;
    hx_prefill prefill;
} hx_capacity_outcome;

hx_status hx_outcome_predict(hx_replays *replays, const double sizes[HX_SITE_TIERS], hx_capacity_outcome *outcome_out);
/* Fills in one tier's `alone`. */
hx_status hx_outcome_compare(hx_replays *replays, hx_capacity_outcome *outcome, hx_site_tier tier);

void hx_outcome_sizes(const hx_capacity_outcome *outcome, double sizes_out[HX_SITE_TIERS]);
hx_bound hx_drives_binding(const hx_drives *drives);
const char *hx_bound_name(hx_bound bound);

#endif
