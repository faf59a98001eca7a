/* Which added tokens structure a conversation, and so may not come from a message's text. Any thread. */
#ifndef HX_ENGINE_TEXT_CHAT_CHAT_CONTROL_TOKENS_H
#define HX_ENGINE_TEXT_CHAT_CHAT_CONTROL_TOKENS_H

#include "engine/text/jinja/jinja.h"
#include "engine/text/tokenizer/tokenizer.h"

/* Makes hx_encoding's `allowed` for a template, which is given the `named` tokens as variables. The caller frees it. */
hx_status hx_chat_control_tokens(const hx_tokenizer *tokenizer, const hx_jinja *template, hx_text source, json_t *named,
                                 uint8_t **allowed_out);

#endif
