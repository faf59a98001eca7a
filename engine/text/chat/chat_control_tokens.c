#include "engine/text/chat/chat_control_tokens.h"

#include "base/error.h"
#include "engine/text/chat/chat_sample.h"

#include <stdlib.h>

static bool is_between(hx_text text, const char *opening, const char *closing)
{
    return text.size > strlen(opening) + strlen(closing) && hx_text_starts(text, hx_text_from(opening)) &&
           hx_text_is(hx_text_slice(text, text.size - strlen(closing), text.size), closing);
}

static bool is_reply_tag(hx_text text)
{
    return hx_text_is(text, HX_THINK) || hx_text_is(text, HX_THINK_END) || hx_text_is(text, "<tool_call>") ||
           hx_text_is(text, "</tool_call>");
}

static bool is_named(hx_text text, json_t *named)
{
    for (void *item = json_object_iter(named); item; item = json_object_iter_next(named, item))
        if (hx_text_equal(text, hx_json_string(json_object_iter_value(item))))
            return true;
    return false;
}

typedef struct spelling {
    bool has_letters;
    bool has_symbols; /* more than words and white space have */
} spelling;

static spelling spelling_of(hx_text text)
{
    spelling found = {0};
    for (size_t offset = 0; offset < text.size;) {
        int32_t character = hx_utf8_next(text, &offset);
        bool is_letter = character != '_' && hx_unicode_is_word(character);
        bool joins_words = (character == '-' || character == '\'') && found.has_letters && offset < text.size;
        found.has_symbols |= !is_letter && !joins_words && !hx_unicode_is_space(character);
        found.has_letters |= is_letter;
    }
    return found;
}

/* The flag `special` is not enough: DeepSeek's <｜User｜> and Qwen's <tool_response> lack it. Nor is every added token
 * markup: some are words, runs of spaces or tags of HTML, which a model expects in any text. */
static hx_origin last_origin_for(const hx_tokenizer *tokenizer, uint32_t token, bool is_rendered, hx_text source,
                                 json_t *named)
{
    hx_text text;
    text.bytes = hx_tokenizer_piece(tokenizer, token, &text.size);
    if (!text.size || is_named(text, named) || is_between(text, "<|", "|>") || is_between(text, "<｜", "｜>"))
        return HX_FROM_TEMPLATE;
    if (is_reply_tag(text)) /* a reply that is sent back must give the tokens that were generated */
        return HX_FROM_ASSISTANT;
    spelling kind = spelling_of(text);
    if (!kind.has_symbols || text.size == 1)
        return HX_FROM_CALLER;
    /* The source shows the branches that no sample takes; but symbols alone may be Jinja's own there. */
    bool is_tag = kind.has_letters || is_between(text, "<", ">") || is_between(text, "[", "]");
    return is_rendered || (is_tag && memmem(source.bytes, source.size, text.bytes, text.size)) ? HX_FROM_TEMPLATE
                                                                                               : HX_FROM_CALLER;
}

/* Sets the flag of each token that the template gives for the samples. */
static hx_status find_rendered(const hx_tokenizer *tokenizer, const hx_jinja *template, json_t *named, bool *rendered)
{
    hx_buffer text = hx_chat_sample_all(template, named);
    uint32_t *tokens = NULL;
    size_t count = 0;
    hx_status status =
        hx_tokenizer_encode_with(tokenizer, hx_text_of(&text), &(hx_encoding){.bare = true}, &tokens, &count);
    for (size_t i = 0; i < count; i++)
        rendered[tokens[i]] = true;
    free(tokens);
    free(text.bytes);
    return status;
}

hx_status hx_chat_control_tokens(const hx_tokenizer *tokenizer, const hx_jinja *template, hx_text source, json_t *named,
                                 uint8_t **allowed_out)
{
    size_t size = hx_tokenizer_size(tokenizer), count;
    uint8_t *allowed = malloc(size);
    bool *rendered = calloc(size, sizeof *rendered);
    hx_status status = allowed && rendered ? find_rendered(tokenizer, template, named, rendered) : HX_OUT_OF_MEMORY();
    if (status == HX_OK) {
        memset(allowed, HX_FROM_CALLER, size);
        const uint32_t *added = hx_tokenizer_added(tokenizer, &count);
        for (size_t i = 0; i < count; i++)
            allowed[added[i]] = last_origin_for(tokenizer, added[i], rendered[added[i]], source, named);
        *allowed_out = allowed;
    } else {
        free(allowed);
    }
    free(rendered);
    return status;
}
