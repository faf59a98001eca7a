/* Tries every sharding, format and batch size of a model on some GPUs. Any thread. */
#ifndef HX_PLAN_HELIX_SEARCH_H
#define HX_PLAN_HELIX_SEARCH_H

#include "plan/helix/frontier.h"
#include "plan/helix/shardings.h"

enum { HX_MAX_REPLICA_GPUS = 1024, HX_MAX_FORMATS = 5 };

typedef struct hx_search {
    hx_workload load;
    uint32_t gpus;
    double limit_s;               /* between a request's tokens */
    hx_precision weights, kv;     /* HX_PRECISIONS for any */
    uint32_t kvp, tpa, ep, batch; /* 0 for any */
} hx_search;

/* A best candidate has the most tokens/s a GPU within the limit or, if none is within it, is the fastest. */
typedef struct hx_format_result {
    hx_precision weights, kv;
    hx_frontier_point best;
    /* Where HBM holds no request of this format: the fewest GPUs whose HBM does, or 0 if no replica is so large. */
    bool outgrows_hbm;
    uint32_t gpus_needed;
} hx_format_result;

typedef struct hx_search_result {
    hx_frontier frontier, strategy_frontiers[HX_STRATEGIES];
    hx_frontier_point best, best_runnable, strategy_bests[HX_STRATEGIES];
    hx_format_result formats[HX_MAX_FORMATS]; /* the narrowest first */
    size_t format_count, tried;
} hx_search_result;

/* If nothing fits, the error says how many GPUs would do. After success, call hx_search_result_free. */
hx_status hx_search_run(const hx_search *search, hx_search_result *result_out);
void hx_search_result_free(hx_search_result *result);

#endif
