#include "engine/text/chat/chat_control_tokens.h"

#include "base/error.h"
#include "engine/text/reply/reply.h"

#include <stdlib.h>

static bool is_between(hx_text text, const char *opening, const char *closing)
{
    return text.size > strlen(opening) + strlen(closing) && hx_text_starts(text, hx_text_from(opening)) &&
           hx_text_is(hx_text_slice(text, text.size - strlen(closing), text.size), closing);
}

static bool is_named(hx_text text, json_t *named)
{
    for (void *item = json_object_iter(named); item; item = json_object_iter_next(named, item))
        if (hx_text_equal(text, hx_json_string(json_object_iter_value(item))))
            return true;
    return false;
}

/* The flag `special` is not enough: DeepSeek's <｜User｜> and Qwen's <tool_response> lack it. Nor is every added token
 * markup: some are words, runs of spaces or tags of HTML, which a model expects in any text. */
static hx_origin last_origin_for(const hx_tokenizer *tokenizer, uint32_t token, hx_text source, json_t *named)
{
    hx_text text;
    text.bytes = hx_tokenizer_piece(tokenizer, token, &text.size);
    if (!text.size || is_named(text, named) || is_between(text, "<|", "|>") || is_between(text, "<｜", "｜>"))
        return HX_FROM_TEMPLATE;
    if (hx_reply_is_tag(text)) /* a reply that is sent back must give the tokens that were generated */
        return HX_FROM_ASSISTANT;
    bool is_tag = is_between(text, "<", ">") || is_between(text, "[", "]");
    return is_tag && memmem(source.bytes, source.size, text.bytes, text.size) ? HX_FROM_TEMPLATE : HX_FROM_CALLER;
}

hx_status hx_chat_control_tokens(const hx_tokenizer *tokenizer, hx_text source, json_t *named, uint8_t **allowed_out)
{
    uint8_t *allowed = malloc(hx_tokenizer_size(tokenizer));
    if (!allowed)
        return HX_OUT_OF_MEMORY();
    memset(allowed, HX_FROM_CALLER, hx_tokenizer_size(tokenizer));
    size_t count;
    const uint32_t *added = hx_tokenizer_added(tokenizer, &count);
    for (size_t i = 0; i < count; i++)
        allowed[added[i]] = last_origin_for(tokenizer, added[i], source, named);
    *allowed_out = allowed;
    return HX_OK;
}
