/* The steps that no other beats in both tokens/s a user and tokens/s a GPU. One thread at a time. */
#ifndef HX_PLAN_HELIX_FRONTIER_H
#define HX_PLAN_HELIX_FRONTIER_H

#include "plan/helix/step.h"

/* A step, on as many replicas as the GPUs hold. */
typedef struct hx_frontier_point {
    hx_step_estimate step;
    uint32_t replicas;       /* 0 for no candidate */
    double tokens_per_gpu_s; /* idle GPUs count */
} hx_frontier_point;

/* All zero is empty. Free `points`. */
typedef struct hx_frontier {
    hx_frontier_point *points; /* from the fastest for a user to the best for a GPU */
    size_t count, room;
} hx_frontier;

/* Of equals, the first stays. */
hx_status hx_frontier_add(hx_frontier *frontier, const hx_frontier_point *candidate);

#endif
