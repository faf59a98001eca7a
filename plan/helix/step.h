/* The time and memory of one decode step under one way of sharding a model, added up from the cost functions. Plain
 * values, for any thread. */
#ifndef HX_PLAN_HELIX_STEP_H
#define HX_PLAN_HELIX_STEP_H

#include "plan/model/model_shape.h"

/* One replica: `pp` stages, each of dp x kvp x tpa GPUs. */
typedef struct hx_sharding {
    uint32_t pp;
    uint32_t dp, kvp, tpa; /* attention splits the batch, each sequence, and the heads */
    uint32_t output_ways;  /* of the output projection: tpa, or kvp x tpa under Helix */
    uint32_t ffn_ways;     /* the whole stage, or only tpa under plain KVP; TPF x EP */
    uint32_t ep;
    uint32_t micro_batches; /* that HOP-B cuts the batch into; 1 without it */
    hx_precision weights, kv;
} hx_sharding;

static inline uint32_t hx_stage_gpus(const hx_sharding *sharding)
{
    return sharding->dp * sharding->kvp * sharding->tpa;
}

typedef enum hx_step_part {
    HX_PART_ATTENTION,
    HX_PART_PROJECTIONS,
    HX_PART_FFN,
    HX_PART_EXCHANGE, /* of attention's results, less what HOP-B hides */
    HX_PART_COLLECTIVES,
    HX_PART_OTHER,   /* norms, activations, routing, logits, and a pipeline's waits */
    HX_PART_OFFLOAD, /* the wait for KV from host DRAM, beyond the rest of the step */
    HX_STEP_PARTS
} hx_step_part;

/* On the busiest GPU. */
typedef struct hx_step_work {
    double part_s[HX_STEP_PARTS];
    double kv_bytes, weights_read, weights_held; /* weights are counted in values */
    unsigned beyond;                             /* HX_BEYOND bits, without the hardware's */
} hx_step_work;

typedef struct hx_workload {
    const hx_model_shape *model;
    const hx_hardware *hardware;
    double context; /* tokens in each sequence */
} hx_workload;

/* One layer, for `batch` requests. */
hx_step_work hx_layer_work(const hx_workload *load, const hx_sharding *sharding, double batch, bool with_experts);

/* Bytes are those of the fullest GPU. */
typedef struct hx_step_estimate {
    hx_sharding sharding;
    uint32_t batch; /* in the replica, over all stages */
    double seconds; /* from a request's token to its next; infinite if a fabric is missing */
    double part_s[HX_STEP_PARTS];
    double weight_bytes, kv_bytes;
    double kv_room_bytes;   /* in HBM; negative if the weights do not fit */
    double offloaded_bytes; /* of the KV */
    bool fits;              /* the weights in HBM, and the KV in HBM and host DRAM */
    unsigned beyond;
} hx_step_estimate;

hx_step_estimate hx_step_cost(const hx_workload *load, const hx_sharding *sharding, uint32_t batch);

/* A GPU's share of its node's DRAM that may hold KV; 0 without a host link. */
double hx_offload_room_bytes(const hx_hardware *hardware);

#endif
