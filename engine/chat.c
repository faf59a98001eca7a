#include "engine/chat.h"

#include "engine/chat_files.h"
#include "engine/chat_input.h"
#include "engine/hub.h"
#include "engine/jinja/jinja.h"

#include <ctype.h>
#include <stdlib.h>

typedef struct template
{
    hx_jinja *compiled;
    hx_error trouble; /* why there is none */
    hx_call_syntax calls;
    bool shows_tools, thinks, knows_developer;
}
template;

struct hx_chat {
    const hx_tokenizer *tokenizer;
    json_t *special_tokens;
    template usual, tool_use; /* the second is zeroed unless the model has one for conversations with tools */
};

static bool has(hx_text source, const char *part)
{
    return memmem(source.bytes, source.size, part, strlen(part));
}

/* From the words in which the template asks for calls. Qwen3-Coder, GLM and MiniMax put XML inside Qwen's tag. */
static hx_call_syntax syntax_of(hx_text source)
{
    if (has(source, "<function=") || has(source, "arg_key>") || has(source, "<invoke"))
        return HX_CALLS_NONE;
    if (has(source, "<tool_call>"))
        return HX_CALLS_TAGGED;
    bool llama = has(source, "<|start_header_id|>") || has(source, "<|python_tag|>") || has(source, "ipython");
    bool json = has(source, "\"parameters\":") || has(source, "\\\"parameters\\\":");
    return llama && json ? HX_CALLS_BARE : HX_CALLS_NONE;
}

static bool is_one_token(const hx_tokenizer *tokenizer, const char *text)
{
    uint32_t *tokens = NULL;
    size_t count = 0;
    hx_status status = hx_tokenizer_encode_bare(tokenizer, text, strlen(text), &tokens, &count);
    free(tokens);
    return status == HX_OK && count == 1;
}

static hx_status compile(const hx_tokenizer *tokenizer, const json_t *text, template *made)
{
    if (!text)
        return HX_FAIL(HX_UNSUPPORTED,
                       "this model has no chat template; use an instruct model, put a chat_template.jinja "
                       "beside its tokenizer, or send a raw prompt to /v1/completions");
    hx_text source = hx_json_string(text);
    if (hx_jinja_compile(source, &made->compiled) != HX_OK)
        return HX_FAIL(HX_UNSUPPORTED, "this model's chat template cannot be used: %s", hx_last_error());
    made->shows_tools = hx_jinja_mentions(made->compiled, "tools");
    made->calls = syntax_of(source);
    made->thinks = has(source, "think>") || is_one_token(tokenizer, "<think>");
    made->knows_developer = has(source, "'developer'") || has(source, "\"developer\"");
    return HX_OK;
}

static hx_status load(hx_chat *chat, const char *model, json_t *sources)
{
    hx_path model_dir;
    if (hx_hub_resolve(model, HX_CHAT_FILES, &model_dir) != HX_OK ||
        hx_chat_files_read(model_dir.text, sources, chat->special_tokens) != HX_OK)
        return HX_FAIL(HX_UNSUPPORTED, "this model's chat template cannot be read: %s", hx_last_error());
    if (hx_json_get(sources, "tool_use"))
        hx_error_save(&chat->tool_use.trouble,
                      compile(chat->tokenizer, hx_json_get(sources, "tool_use"), &chat->tool_use));
    return compile(chat->tokenizer, hx_json_get(sources, "default"), &chat->usual);
}

hx_status hx_chat_open(const char *model, const hx_tokenizer *tokenizer, hx_chat **chat_out)
{
    hx_chat *chat = calloc(1, sizeof *chat);
    if (!chat)
        return HX_OUT_OF_MEMORY();
    chat->tokenizer = tokenizer;
    chat->special_tokens = json_object();
    json_t *sources = json_object();
    hx_error_save(&chat->usual.trouble,
                  sources && chat->special_tokens ? load(chat, model, sources) : HX_OUT_OF_MEMORY());
    json_decref(sources);
    *chat_out = chat;
    return HX_OK;
}

void hx_chat_close(hx_chat *chat)
{
    if (!chat)
        return;
    hx_jinja_free(chat->tool_use.compiled);
    hx_jinja_free(chat->usual.compiled);
    json_decref(chat->special_tokens);
    free(chat);
}

hx_status hx_chat_check(const hx_chat *chat)
{
    return chat->tool_use.compiled ? HX_OK : hx_error_restore(&chat->usual.trouble);
}

static hx_status render(const template *chosen, const hx_conversation *conversation, json_t *variables, hx_buffer *text)
{
    HX_TRY(hx_chat_input_add(conversation, chosen->knows_developer, variables));
    if (json_array_size(conversation->tools) && (!chosen->shows_tools || chosen->calls == HX_CALLS_NONE))
        return HX_FAIL(HX_UNSUPPORTED,
                       "tools are not supported for this model, whose chat template %s; leave them out, or "
                       "use a model such as Qwen 2.5, Qwen 3 or Llama 3.1",
                       chosen->shows_tools ? "asks for calls in an unknown syntax" : "never shows them");
    hx_status status = hx_jinja_render(chosen->compiled, variables, NULL, text);
    if (status != HX_OK)
        return HX_FAIL(status, "messages failed in the model's chat template: %s", hx_last_error());
    return text->size ? HX_OK : HX_FAIL(HX_INVALID, "messages came out empty from the model's chat template");
}

static bool ends_with_tag(hx_text text, const char *tag)
{
    while (text.size && isspace((unsigned char)text.bytes[text.size - 1]))
        text.size--;
    return text.size >= strlen(tag) && hx_text_is(hx_text_slice(text, text.size - strlen(tag), text.size), tag);
}

static hx_thinking thinking_after(const template *chosen, hx_text prompt)
{
    if (!chosen->thinks || ends_with_tag(prompt, "</think>"))
        return HX_THINKING_NEVER;
    return ends_with_tag(prompt, "<think>") ? HX_THINKING_OPEN : HX_THINKING_MAYBE;
}

hx_status hx_chat_encode(const hx_chat *chat, const hx_conversation *conversation, hx_chat_prompt *prompt_out)
{
    bool has_tools = json_array_size(conversation->tools);
    bool has_tool_template = chat->tool_use.compiled || chat->tool_use.trouble.status != HX_OK;
    const template *chosen = has_tools && has_tool_template ? &chat->tool_use : &chat->usual;
    HX_TRY(hx_error_restore(&chosen->trouble));
    json_t *variables = json_deep_copy(chat->special_tokens);
    hx_buffer text = {0};
    hx_chat_prompt prompt = {.format.calls = has_tools ? chosen->calls : HX_CALLS_NONE};
    hx_status status = variables ? render(chosen, conversation, variables, &text) : HX_OUT_OF_MEMORY();
    json_decref(variables);
    if (status == HX_OK)
        status = hx_tokenizer_encode_bare(chat->tokenizer, text.bytes, text.size, &prompt.tokens, &prompt.token_count);
    if (status == HX_OK) {
        prompt.format.thinking = thinking_after(chosen, hx_text_of(&text));
        *prompt_out = prompt;
    }
    free(text.bytes);
    return status;
}
