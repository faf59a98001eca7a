/* What the files that read the parts of config.json share. A section is borrowed. Any thread. */
#ifndef HX_ENGINE_MODEL_CONFIG_CONFIG_SECTION_H
#define HX_ENGINE_MODEL_CONFIG_CONFIG_SECTION_H

#include "base/error.h"
#include "base/text/json.h"
#include "engine/model/config/model_config.h"

/* Far past any published model, and low enough that heads * head_dim and tensor sizes cannot overflow. */
enum { HX_MAX_MODEL_WIDTH = 1 << 20, HX_MAX_MODEL_POSITIONS = 1 << 24 };

/* An object in a file. The hx_read_ functions leave their output as it is where the key is absent or null. */
typedef struct hx_section {
    const char *path;
    const json_t *object;
} hx_section;

hx_status hx_read_size(hx_section from, const char *key, uint32_t least, uint32_t most, uint32_t *size);
/* The same, for a key's value that is already at hand, or NULL. */
hx_status hx_read_size_value(const char *path, const char *key, const json_t *value, uint32_t least, uint32_t most,
                             uint32_t *size);
/* Fails too if the key is absent and `number` is 0. */
hx_status hx_read_positive(hx_section from, const char *key, double *number);
hx_status hx_read_flag(hx_section from, const char *key, bool *flag);
/* Refuses any text but `only`. */
hx_status hx_require_text(hx_section from, const char *key, const char *only);
/* For the keys where transformers takes null otherwise than absence. */
bool hx_is_null(hx_section from, const char *key);

/* config_rope.c. Needs the shape, and may raise `max_positions` and `score_scale`. */
hx_status hx_read_rope(hx_section root, hx_model_config *config);

/* config_experts.c. These need the shape. */
hx_status hx_read_qwen_experts(hx_section root, hx_model_config *config);
hx_status hx_read_deepseek_experts(hx_section root, hx_model_config *config);

#endif
