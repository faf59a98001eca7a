/* Which kinds of cache a layer has, from the many ways in which configs give a pattern of layers. */
#ifndef HX_ENGINE_MODEL_CACHE_LAYER_KIND_H
#define HX_ENGINE_MODEL_CACHE_LAYER_KIND_H

#include "engine/model/cache/config_keys.h"

/* Flags. A layer with none caches nothing. */
typedef enum hx_layer_kind {
    HX_LAYER_ATTENDS = 1,
    HX_LAYER_SLIDES = 2,
    HX_LAYER_CHUNKED = 4,
    HX_LAYER_INDEXED = 8,
    HX_LAYER_COMPRESSED = 16, /* besides its window */
    HX_LAYER_RECURRENT = 32,
    HX_LAYER_CONVOLVES = 64
} hx_layer_kind;

#define HX_LAYER_TYPE_KEYS "layer_types layers_block_type attention_layers"
#define HX_WINDOW_KEYS "sliding_window sliding_window_size window_length window_size"

hx_status hx_count_layers(hx_config_keys *keys, uint32_t *count_out);
/* Of `keys->layer`. */
hx_status hx_read_layer_kind(hx_config_keys *keys, unsigned *kind_out);

#endif
