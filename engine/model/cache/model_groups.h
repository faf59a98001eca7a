/* The layer groups of a model's cache, from its config.json alone. docs/reference/groups.md lists the keys that it
 * reads. Plain values, for any thread. */
#ifndef HX_ENGINE_MODEL_CACHE_MODEL_GROUPS_H
#define HX_ENGINE_MODEL_CACHE_MODEL_GROUPS_H

#include "kvstore/schema/group.h"

/* What a group is to the model. */
typedef struct hx_group_origin {
    const char *holds;              /* static, such as "attention" or "recurrent state" */
    uint16_t layers[HX_MAX_LAYERS]; /* the model's number for each of the group's layers, from 0 and rising */
} hx_group_origin;

typedef struct hx_model_groups {
    hx_group_list list; /* checked, with the full groups first */
    hx_group_origin origins[HX_MAX_GROUPS];
} hx_model_groups;

/* `kv_dtype` is for keys and values; a state has the dtype that the config gives it. `block_tokens` is raised for a
 * compressed group to a multiple of its ratio. What it cannot be sure of, it refuses, and names the key. */
hx_status hx_model_groups_read(const char *config_path, hx_dtype kv_dtype, uint32_t block_tokens,
                               hx_model_groups *groups_out);

#endif
