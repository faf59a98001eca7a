/* The keys of a config that shape its cache, under the names that publishers give them. It remembers which were asked
 * for, so that one which nothing understood can be refused. It borrows its JSON. One thread at a time.
 *
 * `names` lists a key's spellings, best first, with spaces between. "a.b" is the key b in the object a. */
#ifndef HX_ENGINE_MODEL_CACHE_CONFIG_KEYS_H
#define HX_ENGINE_MODEL_CACHE_CONFIG_KEYS_H

#include "base/error.h"
#include "base/text/json.h"

enum { HX_MAX_KEY_NAME = 64 };

typedef struct hx_config_keys {
    const char *path;
    json_t *root, *text; /* the file, and the language model's part of it */
    json_t *asked;       /* owned: a set of names */
    uint32_t layers, layer;
    json_t *overrides;           /* that layer's own keys, or NULL */
    char found[HX_MAX_KEY_NAME]; /* the spelling that the last search ended at */
} hx_config_keys;

/* Finds the language model's part, and adds what its family leaves unsaid. Close it after a failure too. */
hx_status hx_keys_open(hx_config_keys *keys, const char *path, json_t *root);
void hx_keys_close(hx_config_keys *keys);

/* NULL if absent or null. */
json_t *hx_keys_find(hx_config_keys *keys, const char *names);
/* Leaves `size` alone if it is absent. A list gives a size for each layer. */
hx_status hx_keys_size(hx_config_keys *keys, const char *names, uint32_t least, uint32_t *size);
/* A size that must be there, and not 0. */
hx_status hx_keys_require(hx_config_keys *keys, const char *names, uint32_t *size_out);
/* The layer's entry in a list, which may go on to a draft model's layers. NULL if there is no list. */
hx_status hx_keys_entry(hx_config_keys *keys, const char *names, json_t **entry_out);
/* Refuses the key that was last found. */
hx_status hx_keys_refuse(const hx_config_keys *keys, const char *reason);
/* Refuses a key of `object` that nothing has asked for, if its name suggests that it shapes the cache. */
hx_status hx_keys_check_rest(const hx_config_keys *keys, json_t *object);

#define HX_HIDDEN_KEYS "hidden_size d_model n_embd n_embed"
#define HX_HEAD_COUNT_KEYS "num_attention_heads n_head n_heads num_heads attention_heads"

#endif
