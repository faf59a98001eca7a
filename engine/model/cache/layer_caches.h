/* What one layer caches, each part as a group of that one layer. */
#ifndef HX_ENGINE_MODEL_CACHE_LAYER_CACHES_H
#define HX_ENGINE_MODEL_CACHE_LAYER_CACHES_H

#include "engine/model/cache/layer_kind.h"
#include "kvstore/schema/group.h"

typedef struct hx_layer_caches {
    hx_dtype kv_dtype;
    uint32_t block_tokens;
    uint32_t count;
    struct {
        const char *holds;
        hx_group group;
    } items[8];
} hx_layer_caches;

/* Fills in the group's layers and block size, and its ratio and dtype if it has none. */
void hx_add_layer_cache(hx_layer_caches *caches, const char *holds, hx_group group);

/* These add the caches of `keys->layer`. They are in attention_caches.c and state_caches.c. */
hx_status hx_read_attention_caches(hx_config_keys *keys, unsigned kind, hx_layer_caches *caches);
hx_status hx_read_state_caches(hx_config_keys *keys, unsigned kind, hx_layer_caches *caches);

#endif
