/* The ways to shard a model over a replica's GPUs, their names, and which of them the engine runs. Any thread. */
#ifndef HX_PLAN_HELIX_SHARDINGS_H
#define HX_PLAN_HELIX_SHARDINGS_H

#include "plan/helix/step.h"

/* By how attention is split. Each may split experts, and those after the second may be pipelined too. */
typedef enum hx_strategy {
    HX_STRATEGY_TENSOR,
    HX_STRATEGY_PIPELINE,
    HX_STRATEGY_DATA,
    HX_STRATEGY_PLAIN_KVP,
    HX_STRATEGY_HELIX,
    HX_STRATEGY_HOP_B,
    HX_STRATEGIES
} hx_strategy;

enum { HX_MAX_STAGES = 16, HX_MAX_MICRO_BATCHES = 8 };

hx_strategy hx_sharding_strategy(const hx_sharding *sharding);

typedef struct hx_sharding_text {
    char text[96];
} hx_sharding_text;

/* Like "KVP8 TPA8 EP16". Use as `hx_sharding_format(sharding).text` within one expression. */
hx_sharding_text hx_sharding_format(const hx_sharding *sharding);

typedef void hx_sharding_visitor(void *context, const hx_sharding *sharding);

/* Visits each sharding of exactly `gpus`. They have `pattern`'s formats, and its kvp, tpa and ep unless those are 0. */
void hx_shardings_visit(const hx_model_shape *model, uint32_t gpus, const hx_sharding *pattern,
                        hx_sharding_visitor *visit, void *context);

/* NULL if `helixkv serve` can run this step; otherwise what it lacks, such as "pipeline stages". */
const char *hx_engine_lacks(const hx_workload *load, const hx_step_estimate *step);

typedef struct hx_serve_flags {
    char text[192];
} hx_serve_flags;

/* For a step that it can run. Without --model. */
hx_serve_flags hx_serve_flags_format(const hx_workload *load, const hx_step_estimate *step);

#endif
