/* Log-probabilities, in the shape of chat completions and in the older one of completions. */
#include "rpc/http_api/openai/openai.h"

#include <stdlib.h>

#define IMPOSSIBLE (-9999.0) /* OpenAI's stand-in for minus infinity, which JSON lacks */

static json_t *logprob_of(hx_candidate candidate)
{
    return json_real(candidate.logprob > IMPOSSIBLE ? candidate.logprob : IMPOSSIBLE);
}

static hx_text spelling_of(const hx_tokenizer *tokenizer, uint32_t token)
{
    hx_text text;
    text.bytes = hx_tokenizer_piece(tokenizer, token, &text.size);
    if (!text.size)
        text.bytes = hx_tokenizer_special(tokenizer, token, &text.size);
    return text.size ? text : (hx_text){"", 0};
}

/* A token that is part of a character reads bytes:\xe2\x80, as OpenAI's do. So does one with a NUL, which is in no key
 * that Jansson makes. */
static json_t *name_of(hx_text text)
{
    if (hx_utf8_valid_bytes(text) == text.size && !memchr(text.bytes, '\0', text.size))
        return json_stringn(text.bytes, text.size);
    char *escaped = malloc(sizeof "bytes:" + text.size * strlen("\\xff"));
    if (!escaped)
        return NULL;
    int length = sprintf(escaped, "bytes:");
    for (size_t i = 0; i < text.size; i++)
        length += sprintf(escaped + length, "\\x%02x", (uint8_t)text.bytes[i]);
    json_t *name = json_string(escaped);
    free(escaped);
    return name;
}

/* Releases the item, even if either is NULL. */
static bool append(json_t *logprobs, const char *list, json_t *item)
{
    return json_array_append_new(json_object_get(logprobs, list), item) == 0;
}

static json_t *describe(const hx_tokenizer *tokenizer, hx_candidate candidate)
{
    hx_text text = spelling_of(tokenizer, candidate.token);
    json_t *entry = json_pack("{so so s[]}", "token", name_of(text), "logprob", logprob_of(candidate), "bytes");
    for (size_t i = 0; entry && i < text.size; i++) {
        if (!append(entry, "bytes", json_integer((uint8_t)text.bytes[i]))) {
            json_decref(entry);
            entry = NULL;
        }
    }
    return entry;
}

hx_status hx_api_add_chat_logprob(const hx_tokenizer *tokenizer, const hx_choice *choice, json_t **logprobs)
{
    if (!*logprobs)
        *logprobs = json_pack("{s[] sn}", "content", "refusal");
    json_t *entry = describe(tokenizer, choice->chosen);
    bool whole = json_object_set_new(entry, "top_logprobs", json_array()) == 0;
    for (uint32_t i = 0; whole && i < choice->top_count; i++)
        whole = append(entry, "top_logprobs", describe(tokenizer, choice->top[i]));
    return append(*logprobs, "content", entry) && whole ? HX_OK : HX_OUT_OF_MEMORY();
}

static bool set_candidate(const hx_tokenizer *tokenizer, json_t *top, hx_candidate candidate)
{
    json_t *name = name_of(spelling_of(tokenizer, candidate.token));
    bool set = json_object_set_new(top, json_string_value(name), logprob_of(candidate)) == 0;
    json_decref(name);
    return set;
}

hx_status hx_api_add_completion_logprob(const hx_tokenizer *tokenizer, const hx_choice *choice, size_t *offset,
                                        json_t **logprobs)
{
    if (!*logprobs)
        *logprobs = json_pack("{s[] s[] s[] s[]}", "tokens", "token_logprobs", "top_logprobs", "text_offset");
    json_t *top = json_object();
    bool whole = true;
    for (uint32_t i = 0; whole && i < choice->top_count; i++)
        whole = set_candidate(tokenizer, top, choice->top[i]);
    whole = whole && set_candidate(tokenizer, top, choice->chosen); /* this shape always has it */
    whole = append(*logprobs, "top_logprobs", top) && whole &&
            append(*logprobs, "tokens", name_of(spelling_of(tokenizer, choice->chosen.token))) &&
            append(*logprobs, "token_logprobs", logprob_of(choice->chosen)) &&
            append(*logprobs, "text_offset", json_integer((json_int_t)*offset));
    size_t bytes;
    const char *piece = hx_tokenizer_piece(tokenizer, choice->chosen.token, &bytes);
    for (size_t i = 0; i < bytes; i++)
        *offset += ((uint8_t)piece[i] & 0xc0) != 0x80;
    return whole ? HX_OK : HX_OUT_OF_MEMORY();
}
