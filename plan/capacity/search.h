/* A capacity plan: the tiers to buy, what other sizes would do, and the smallest that reach a hit rate. Calls share
 * nothing but their site. */
#ifndef HX_PLAN_CAPACITY_SEARCH_H
#define HX_PLAN_CAPACITY_SEARCH_H

#include "plan/capacity/outcome.h"

/* NAN leaves a figure to the plan. */
typedef struct hx_capacity_goal {
    double sizes[HX_SITE_TIERS];
    double hit_rate;
} hx_capacity_goal;

enum { HX_SWEEP_SIZES = 7 };

/* One tier's size changes, from small to large, and the others stay as in the plan. NVMe or a pool that the plan
 * lacks takes the other's place. */
typedef struct hx_sweep {
    hx_capacity_outcome outcomes[HX_SWEEP_SIZES + 1]; /* with the plan's own size */
    size_t count;
} hx_sweep;

typedef struct hx_capacity_plan {
    const hx_site *site;
    double target, unbounded_hit_rate;
    hx_site_tier sized; /* the flash whose size the plan chose, or HX_SITE_TIERS */
    hx_capacity_outcome chosen;
    hx_capacity_outcome uncached;
    hx_sweep sweeps[HX_SITE_TIERS];
    double smallest[HX_SITE_TIERS][HX_COMPARED_POLICIES]; /* that reach the target alone; NAN where none does */
} hx_capacity_plan;

/* It borrows the site. */
hx_status hx_capacity_search(const hx_site *site, const hx_capacity_goal *goal, hx_capacity_plan *plan_out);

#endif
