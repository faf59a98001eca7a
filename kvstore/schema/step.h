/* The blocks of all layer groups in one step, which a pool finds and deletes by the step's key alone. Without groups a
 * step is one block. Pure functions; any thread. */
#ifndef HX_KVSTORE_SCHEMA_STEP_H
#define HX_KVSTORE_SCHEMA_STEP_H

#include "kvstore/schema/spec.h"
#include "tiers/common/tier.h"

/* A step's blocks are counted through each group's in turn. */
typedef struct hx_step_layout {
    uint32_t blocks;
    hx_range groups[HX_MAX_GROUPS];
} hx_step_layout;

hx_step_layout hx_step_layout_of(const hx_namespace_spec *spec);
/* Of the block of the spec's own group that has this many of that group's blocks after it in the step. */
hx_key hx_step_block_key(const hx_namespace_spec *spec, const hx_key *step_key, uint32_t later_blocks);

/* Where other stores have the blocks of some steps of a chain. */
typedef struct hx_step_tiers {
    hx_step_layout layout;
    hx_range steps;
    uint8_t tiers[]; /* [step][block]: one more than the hx_tier, or 0 for none */
} hx_step_tiers;

/* Of a block within its steps. HX_TIERS for none. */
hx_tier hx_step_tiers_find(const hx_step_tiers *table, uint32_t group, size_t depth);

#endif
