/* What the files beside tokenizer.json declare, read as transformers 5 reads them. Any thread. */
#ifndef HX_ENGINE_TEXT_TOKENIZER_TOKENIZER_CONFIG_H
#define HX_ENGINE_TEXT_TOKENIZER_TOKENIZER_CONFIG_H

#include "base/text/json.h"

/* tokenizer_config.json, with an older model's special_tokens_map.json and added_tokens.json merged into it, and the
 * tokens that its class has by default. The caller releases it. */
hx_status hx_tokenizer_config_read(const char *model_dir, json_t **config_out);
/* Puts the text of eos_token and the like into the object `named`. */
hx_status hx_tokenizer_config_named_tokens(json_t *config, json_t *named);
/* Updates and extends `added`, which is tokenizer.json's list of added tokens. */
hx_status hx_tokenizer_config_add_tokens(json_t *config, json_t *added);

#endif
