/* What a capacity plan is for: the traffic, the model and the machines. It turns tiers' sizes into blocks of the trace,
 * and tokens into seconds. Once open, any thread may use it. */
#ifndef HX_PLAN_CAPACITY_SITE_H
#define HX_PLAN_CAPACITY_SITE_H

#include "base/dtype.h"
#include "plan/model/model_shape.h"
#include "plan/replay/trace.h"

/* Fastest first. The sizes of these are for each GPU, each node, each node, and all nodes with all replicas. */
typedef enum hx_site_tier { HX_SITE_HBM, HX_SITE_DRAM, HX_SITE_NVME, HX_SITE_POOL, HX_SITE_TIERS } hx_site_tier;

typedef struct hx_site_tier_words {
    const char *name;  /* "HBM" */
    const char *key;   /* in JSON, as the server calls it: "device" */
    const char *flag;  /* "--device-mem" */
    const char *scope; /* of its size: "a GPU" */
} hx_site_tier_words;

extern const hx_site_tier_words hx_site_tiers[HX_SITE_TIERS];

typedef struct hx_site {
    /* The caller fills these. */
    const hx_trace *trace; /* borrowed */
    const char *trace_name, *model_name;
    hx_model_shape model;
    hx_hardware hardware;
    hx_precision weights;
    hx_dtype kv_dtype;
    uint32_t block_tokens; /* the store's, not the trace's */
    uint32_t replicas;
    bool random_routing; /* if not, a request goes to the node that has its context */
    double prefill_efficiency, write_amplification;
    /* These may be left 0, for hx_site_open to choose. */
    uint32_t nodes;
    uint32_t model_gpus;   /* that one copy of the model runs on */
    double requests_per_s; /* to all nodes; NAN if the trace has no times either */

    /* hx_site_open works these out. */
    double gpus; /* that the model's copies run on */
    double token_bytes;
    double disk_share;     /* of its size, that holds KV */
    double free_hbm_bytes; /* on each GPU, beside the weights */
    double trace_s;        /* NAN if it has no times */
    double scale;          /* the traffic is this many traces at once */
    hx_trace spread;       /* the trace under random routing, or empty */
} hx_site;

/* HX_INVALID if the model does not fit, or the hardware lacks a figure. After success, call hx_site_close. */
hx_status hx_site_open(hx_site *site);
void hx_site_close(hx_site *site);

/* The requests as that tier of all nodes together sees them. */
const hx_trace *hx_site_trace(const hx_site *site, hx_site_tier tier);
/* How many of the trace's blocks a size stands for, and the least size for some, were the index unlimited. */
double hx_site_blocks(const hx_site *site, hx_site_tier tier, double size_bytes);
double hx_site_size(const hx_site *site, hx_site_tier tier, double blocks);
/* The largest size that the machine has room for, which is infinite for flash. */
double hx_site_room(const hx_site *site, hx_site_tier tier);
/* The most blocks that the nodes' indexes have room for. */
double hx_site_index_blocks(const hx_site *site, hx_site_tier tier);
/* In a server's own blocks: what its index holds even if --dram takes nearly all of the node. */
double hx_site_node_index_blocks(const hx_site *site);

/* When a request arrives, and how long all take: by the trace's clock, or else evenly at the given rate. */
double hx_site_arrival_s(const hx_site *site, size_t request);
double hx_site_duration_s(const hx_site *site);

/* A node's links, in bytes a second each way. The network is infinite if there is only one node. */
double hx_site_host_link(const hx_site *site);
double hx_site_network(const hx_site *site);

/* What one copy of the model takes to compute the rest of a prompt. */
double hx_site_prefill_s(const hx_site *site, double cached_tokens, double tokens);
/* To the first token on an idle node with so many drives, when each tier supplies so many of the prompt's tokens. */
double hx_site_first_token_s(const hx_site *site, const double cached_tokens[HX_SITE_TIERS], double tokens,
                             double drives);

#endif
