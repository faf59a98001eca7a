/* A caller's prompt as tokens, after those of the named context that it continues. */
#include "rpc/api/inference.h"
#include "rpc/store/context_service.h"

#include <stdlib.h>

hx_status hx_served_model_check_text(const hx_served_model *model)
{
    if (model->tokenizer)
        return HX_OK;
    return HX_FAIL(HX_UNSUPPORTED, "%s has no tokenizer that the server can use; send token ids to the Generate RPC",
                   model->ids[0].text);
}

size_t hx_served_model_max_text_bytes(const hx_served_model *model)
{
    enum { LEAST_BYTES = 64 << 10 }; /* for what a template leaves out, however short the context */
    size_t bytes = model->tokenizer ? hx_tokenizer_max_text_bytes(model->tokenizer, model->config->max_positions) : 0;
    return HX_MAX(bytes, LEAST_BYTES);
}

/* Agent frameworks look for the first words. */
hx_status hx_served_model_refuse_length(const hx_served_model *model, size_t tokens)
{
    uint32_t context = model->config->max_positions;
    return HX_FAIL(HX_NO_SPACE,
                   "This model's maximum context length is %u tokens. However, the prompt has %s%zu tokens; shorten it",
                   context, tokens ? "" : "more than ", tokens ? tokens : context);
}

static hx_status check_caller(const void *caller)
{
    return hx_caller_check(caller);
}

/* Tokens are counted some way past the context, so that a client which is not far over learns how much to cut. */
static hx_encoding encoding_for(const hx_caller *caller)
{
    return (hx_encoding){.max_tokens = 2 * (size_t)caller->model->config->max_positions,
                         .cancel = {.check = check_caller, .context = caller}};
}

static hx_conversation bounded(const hx_caller *caller, hx_conversation conversation)
{
    conversation.max_tokens = encoding_for(caller).max_tokens;
    conversation.cancel = encoding_for(caller).cancel;
    return conversation;
}

static hx_status append(hx_served_prompt *prompt, const uint32_t *tokens, size_t count)
{
    return count ? hx_buffer_append(&prompt->tokens, tokens, count * sizeof *tokens) : HX_OK;
}

static hx_status add_context(const hx_caller *caller, const char *name, hx_served_prompt *prompt)
{
    hx_context_info info;
    hx_chain *chain;
    hx_status status = hx_context_open_granted(caller->model->store, caller->grant, name, &info, &chain);
    if (status != HX_OK)
        return HX_FAIL(status, "context: %s", hx_last_error());
    size_t count, salt_bytes;
    const uint32_t *tokens = hx_chain_tokens(chain, &count);
    const void *salt = hx_chain_salt(chain, &salt_bytes);
    hx_key digest = hx_spec_digest(hx_chain_spec(chain));
    if (!hx_key_equal(&digest, &prompt->space.digest))
        status = HX_FAIL(HX_INVALID, "context '%s' is of another model or KV dtype; create it again", name);
    else if (prompt->salt_bytes && (prompt->salt_bytes != salt_bytes || memcmp(prompt->salt, salt, salt_bytes) != 0))
        status = HX_FAIL(HX_INVALID, "cache_salt is not that of the context '%s'; leave it out", name);
    else
        status = append(prompt, tokens, count);
    memcpy(prompt->salt, salt, prompt->salt_bytes = salt_bytes);
    hx_chain_free(chain);
    return status;
}

/* ---- Text */

/* How many of `tokens` are those that the tokenizer opens every text with, if the prompt has begun already. */
static hx_status count_reopening(const hx_served_model *model, const hx_served_prompt *prompt, const uint32_t *tokens,
                                 size_t count, size_t *skipped_out)
{
    uint32_t *opening = NULL;
    size_t opening_count = 0, same = 0;
    if (prompt->tokens.size)
        HX_TRY(hx_tokenizer_encode(model->tokenizer, "", 0, &opening, &opening_count));
    while (same < HX_MIN(opening_count, count) && opening[same] == tokens[same])
        same++;
    free(opening);
    *skipped_out = same;
    return HX_OK;
}

/* Frees the tokens. */
static hx_status add_encoded(const hx_served_model *model, hx_served_prompt *prompt, uint32_t *tokens, size_t count)
{
    size_t skipped;
    hx_status status = count_reopening(model, prompt, tokens, count, &skipped);
    if (status == HX_OK)
        status = append(prompt, tokens + skipped, count - skipped);
    free(tokens);
    return status;
}

static hx_status add_text(const hx_caller *caller, hx_text text, hx_served_prompt *prompt)
{
    uint32_t *tokens;
    size_t count;
    hx_encoding how = encoding_for(caller);
    HX_TRY(hx_tokenizer_encode_with(caller->model->tokenizer, text, &how, &tokens, &count));
    return add_encoded(caller->model, prompt, tokens, count);
}

/* ---- Conversations. A context holds only tokens, so what the template puts around a system message is found by
 * rendering two that differ: their common start comes before it, and their common end after. */

static bool is_system_message(const json_t *message)
{
    const char *role = hx_json_text(message, "role", "");
    return !strcmp(role, "system") || !strcmp(role, "developer");
}

static json_t *content_after(hx_text document, const json_t *content)
{
    json_t *joined = json_is_string(content)
                         ? json_pack("s%++%", document.bytes, document.size, "\n\n", json_string_value(content),
                                     json_string_length(content))
                         : json_pack("[{ss ss%}]", "type", "text", "text", document.bytes, document.size);
    if (json_is_array(joined) && json_is_array(content))
        json_array_extend(joined, (json_t *)content);
    return joined;
}

/* The conversation with `document` as its system message, or at the start of the one that it has. */
static hx_status encode_under(const hx_chat *chat, hx_text document, hx_conversation conversation,
                              hx_chat_prompt *prompt_out)
{
    const json_t *first = json_array_get(conversation.messages, 0);
    bool joins = is_system_message(first);
    json_t *content =
        joins ? content_after(document, hx_json_get(first, "content")) : json_stringn(document.bytes, document.size);
    json_t *messages = json_pack("[{ss so}]", "role", "system", "content", content);
    bool whole = messages != NULL;
    for (size_t i = joins; whole && i < json_array_size(conversation.messages); i++)
        whole = json_array_append(messages, json_array_get(conversation.messages, i)) == 0;
    conversation.messages = messages;
    hx_status status = whole ? hx_chat_encode(chat, &conversation, prompt_out) : HX_OUT_OF_MEMORY();
    json_decref(messages);
    return status;
}

typedef struct system_frame {
    hx_chat_prompt sample; /* its tokens are the owner's to free */
    size_t before, after;  /* how many of them come before the document, and after it */
} system_frame;

static hx_status find_frame(const hx_chat *chat, hx_conversation conversation, system_frame *found)
{
    hx_chat_prompt other;
    HX_TRY(encode_under(chat, (hx_text){"A", 1}, conversation, &found->sample));
    HX_TRY(encode_under(chat, (hx_text){"B", 1}, conversation, &other));
    const hx_chat_prompt *one = &found->sample;
    size_t most = HX_MIN(one->token_count, other.token_count);
    while (found->before < most && one->tokens[found->before] == other.tokens[found->before])
        found->before++;
    while (found->before + found->after < most &&
           one->tokens[one->token_count - 1 - found->after] == other.tokens[other.token_count - 1 - found->after])
        found->after++;
    free(other.tokens);
    return HX_OK;
}

/* How many tokens close the system message that the prompt is so far, or 0 if it is none. Only the first token of the
 * opening is compared, as the rest may hold the date. */
static size_t count_closing(const hx_chat *chat, const hx_served_prompt *prompt)
{
    const uint32_t *tokens = prompt->tokens.bytes;
    size_t count = hx_served_prompt_tokens(prompt);
    system_frame alone = {0};
    bool framed = count && find_frame(chat, (hx_conversation){.prefix_only = true}, &alone) == HX_OK && alone.before &&
                  count > alone.after && tokens[0] == alone.sample.tokens[0] &&
                  !memcmp(tokens + count - alone.after, alone.sample.tokens + alone.sample.token_count - alone.after,
                          alone.after * sizeof *tokens);
    free(alone.sample.tokens);
    return framed ? alone.after : 0;
}

/* Opens the system message again, since the template may put the tools there. */
static hx_status continue_system_message(const hx_chat *chat, const hx_conversation *conversation, size_t closing,
                                         hx_served_prompt *prompt)
{
    system_frame whole = {0};
    hx_status status = find_frame(chat, *conversation, &whole);
    prompt->tokens.size -= closing * sizeof(uint32_t);
    if (status == HX_OK)
        status = append(prompt, whole.sample.tokens + whole.sample.token_count - whole.after, whole.after);
    free(whole.sample.tokens);
    return status;
}

static hx_status add_conversation(const hx_served_model *model, const hx_conversation *conversation,
                                  hx_served_prompt *prompt)
{
    hx_chat_prompt own; /* first, in any case, so that an error counts the messages as the caller does */
    HX_TRY(hx_chat_encode(model->chat, conversation, &own));
    prompt->format = own.format;
    size_t closing = count_closing(model->chat, prompt);
    if (!closing)
        return add_encoded(model, prompt, own.tokens, own.token_count);
    free(own.tokens);
    return continue_system_message(model->chat, conversation, closing, prompt);
}

static hx_status add_system_message(const hx_caller *caller, hx_text text, hx_served_prompt *prompt)
{
    hx_chat_prompt own;
    HX_TRY(encode_under(caller->model->chat, text, bounded(caller, (hx_conversation){.prefix_only = true}), &own));
    return add_encoded(caller->model, prompt, own.tokens, own.token_count);
}

/* ---- All sources */

/* HX_NO_SPACE for one that is too long to count. */
static hx_status add_source(const hx_caller *caller, const hx_prompt_source *source, hx_served_prompt *prompt)
{
    const hx_served_model *model = caller->model;
    if (source->as_system_message && !source->text.size)
        return HX_FAIL(HX_INVALID, "prompt must be a text, to be a system message");
    if (!source->conversation && !source->text.size)
        return source->token_count > encoding_for(caller).max_tokens
                   ? HX_NO_SPACE
                   : append(prompt, source->tokens, source->token_count);
    HX_TRY(hx_served_model_check_text(model));
    if (source->conversation) {
        hx_conversation conversation = bounded(caller, *source->conversation);
        return add_conversation(model, &conversation, prompt);
    }
    if (source->text.size > hx_served_model_max_text_bytes(model))
        return HX_NO_SPACE;
    size_t valid_bytes = hx_utf8_valid_bytes(source->text);
    if (valid_bytes < source->text.size)
        return HX_FAIL(HX_INVALID, "prompt is not UTF-8, from byte %zu on; convert it", valid_bytes);
    return (source->as_system_message ? add_system_message : add_text)(caller, source->text, prompt);
}

hx_status hx_served_prompt_make(const hx_caller *caller, const hx_prompt_source *source, hx_served_prompt *prompt)
{
    const hx_served_model *model = caller->model;
    hx_namespace_spec spec = *model->spec;
    snprintf(spec.tenant, sizeof spec.tenant, "%s", caller->grant->tenant);
    HX_TRY(hx_model_register(model->store, model->name, &spec, &prompt->space));
    HX_TRY(hx_grant_check_namespace(caller->grant, prompt->space.name));
    if (source->salt.size > HX_MAX_SALT_BYTES)
        return HX_FAIL(HX_INVALID, "cache_salt may have at most %d bytes", HX_MAX_SALT_BYTES);
    if (source->salt.size)
        memcpy(prompt->salt, source->salt.bytes, prompt->salt_bytes = source->salt.size);
    if (source->context)
        HX_TRY(add_context(caller, source->context, prompt));
    hx_status status = add_source(caller, source, prompt);
    size_t tokens = status == HX_OK ? hx_served_prompt_tokens(prompt) : 0;
    prompt->is_too_long = status == HX_NO_SPACE || tokens > model->config->max_positions;
    HX_TRY(prompt->is_too_long ? hx_served_model_refuse_length(model, tokens) : status);
    return prompt->tokens.size ? HX_OK : HX_FAIL(HX_INVALID, "prompt is empty; give some text or token ids");
}
