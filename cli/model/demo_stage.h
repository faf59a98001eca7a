/* The demo's stages: each continues the same document, from a different place in the store. Main thread only. */
#ifndef HX_CLI_MODEL_DEMO_STAGE_H
#define HX_CLI_MODEL_DEMO_STAGE_H

#include "engine/sched/generation.h"
#include "server/runtime.h"

enum { HX_DEMO_TOKENS = 48 };
typedef enum hx_demo_stage {
    HX_STAGE_COLD,
    HX_STAGE_DEVICE,
    HX_STAGE_DRAM,
    HX_STAGE_DISK,
    HX_STAGE_RELAID,
    HX_STAGES
} hx_demo_stage;

typedef struct hx_demo_result {
    hx_layout layout;
    hx_outcome outcome;
    size_t count;
    uint32_t tokens[HX_DEMO_TOKENS];
} hx_demo_result;

typedef struct hx_demo {
    const hx_options *options;
    hx_model model;
    hx_path data_dir;
    uint32_t *prompt;
    size_t prompt_tokens;
    /* Results: */
    hx_demo_result results[HX_STAGES];
    char device[128];
    bool exact; /* the back end promises the same bits from every tier */
    hx_namespace_info space;
    char *context; /* its bytes, as the store gave them in process; the caller frees them */
    size_t context_bytes;
    uint64_t fetched_tokens;
    double fetch_ms;
} hx_demo;

/* Runs them all in an empty data directory. It forks, so no other thread may be running. */
hx_status hx_demo_run_stages(hx_demo *demo);

#endif
