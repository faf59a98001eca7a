#include "engine/text/chat/chat.h"

#include "base/arith.h"
#include "engine/hub/hub.h"
#include "engine/text/chat/chat_control_tokens.h"
#include "engine/text/chat/chat_files.h"
#include "engine/text/chat/chat_input.h"
#include "engine/text/chat/chat_tool_list.h"
#include "engine/text/jinja/jinja.h"

#include <ctype.h>
#include <stdlib.h>

typedef struct template
{
    hx_jinja *compiled;
    hx_error trouble; /* why there is none */
    uint8_t *allowed; /* hx_encoding's */
    hx_chat_traits traits;
}
template;

struct hx_chat {
    const hx_tokenizer *tokenizer;
    json_t *special_tokens;
    template usual, tool_use; /* the second is zeroed unless the model has one for conversations with tools */
};

static hx_status compile(const hx_chat *chat, const json_t *text, template *made)
{
    if (!text)
        return HX_FAIL(HX_UNSUPPORTED,
                       "this model has no chat template; use an instruct model, give one with --chat-template, "
                       "or send a raw prompt to /v1/completions");
    hx_text source = hx_json_string(text);
    hx_jinja *compiled;
    if (hx_jinja_compile(source, &compiled) != HX_OK)
        return HX_FAIL(HX_UNSUPPORTED, "this model's chat template cannot be used: %s", hx_last_error());
    hx_status status = hx_chat_control_tokens(chat->tokenizer, compiled, source, chat->special_tokens, &made->allowed);
    if (status != HX_OK) {
        hx_jinja_free(compiled);
        return status;
    }
    made->compiled = compiled;
    made->traits = hx_chat_traits_learn(chat->tokenizer, compiled, source, chat->special_tokens);
    return HX_OK;
}

static hx_status load(hx_chat *chat, const char *model, const char *template_file, json_t *sources)
{
    hx_path model_dir;
    if (hx_hub_resolve(model, HX_CHAT_FILES, &model_dir) != HX_OK ||
        hx_chat_files_read(model_dir.text, sources, chat->special_tokens) != HX_OK)
        return HX_FAIL(HX_UNSUPPORTED, "this model's chat template cannot be read: %s", hx_last_error());
    if (template_file)
        HX_TRY(hx_chat_files_replace(template_file, sources));
    if (hx_json_get(sources, "tool_use"))
        hx_error_save(&chat->tool_use.trouble, compile(chat, hx_json_get(sources, "tool_use"), &chat->tool_use));
    return compile(chat, hx_json_get(sources, "default"), &chat->usual);
}

hx_status hx_chat_open(const char *model, const char *template_file, const hx_tokenizer *tokenizer, hx_chat **chat_out)
{
    hx_chat *chat = calloc(1, sizeof *chat);
    if (!chat)
        return HX_OUT_OF_MEMORY();
    chat->tokenizer = tokenizer;
    chat->special_tokens = json_object();
    json_t *sources = json_object();
    hx_error_save(&chat->usual.trouble,
                  sources && chat->special_tokens ? load(chat, model, template_file, sources) : HX_OUT_OF_MEMORY());
    json_decref(sources);
    if (template_file && hx_chat_check(chat) != HX_OK) {
        hx_chat_close(chat);
        return HX_FAIL(HX_INVALID, "the chat template in %s was refused: %s", template_file, hx_last_error());
    }
    *chat_out = chat;
    return HX_OK;
}

void hx_chat_close(hx_chat *chat)
{
    if (!chat)
        return;
    hx_jinja_free(chat->tool_use.compiled);
    hx_jinja_free(chat->usual.compiled);
    free(chat->tool_use.allowed);
    free(chat->usual.allowed);
    json_decref(chat->special_tokens);
    free(chat);
}

hx_status hx_chat_check(const hx_chat *chat)
{
    return chat->tool_use.compiled ? HX_OK : hx_error_restore(&chat->usual.trouble);
}

/* One conversation on its way to a text. */
typedef struct rendering {
    json_t *variables;
    json_t *strings[HX_FROM_CALLER]; /* hx_jinja_trace's */
    hx_buffer text, origins;
} rendering;

/* The role is the template's own text, since it is one of a few, and some templates make a token of it. */
static hx_status trace_message(json_t *message, rendering *made)
{
    static const char *const SAID[] = {"content", "reasoning_content", "thinking", "reasoning"};
    bool whole = json_array_append(made->strings[HX_FROM_TEMPLATE], hx_json_get(message, "role")) == 0;
    for (size_t i = 0; i < HX_COUNT(SAID) && !strcmp(hx_json_text(message, "role", ""), "assistant"); i++)
        if (hx_json_get(message, SAID[i]))
            whole &= json_array_append(made->strings[HX_FROM_ASSISTANT], hx_json_get(message, SAID[i])) == 0;
    return whole ? HX_OK : HX_OUT_OF_MEMORY();
}

static hx_status prepare(const hx_chat *chat, const template *chosen, const hx_conversation *conversation,
                         rendering *made)
{
    *made = (rendering){.variables = json_deep_copy(chat->special_tokens), .strings = {json_array(), json_array()}};
    if (!made->variables)
        return HX_OUT_OF_MEMORY();
    for (void *item = json_object_iter(made->variables); item; item = json_object_iter_next(made->variables, item))
        if (json_array_append(made->strings[HX_FROM_TEMPLATE], json_object_iter_value(item)) != 0)
            return HX_OUT_OF_MEMORY();
    HX_TRY(hx_chat_input_add(conversation, &chosen->traits, made->variables));
    if (chosen->traits.needs_tool_list && json_array_size(conversation->tools))
        HX_TRY(hx_chat_tool_list_add(made->variables, chosen->traits.calls, made->strings[HX_FROM_TEMPLATE]));
    const json_t *messages = hx_json_get(made->variables, "messages");
    for (size_t i = 0; i < json_array_size(messages); i++)
        HX_TRY(trace_message(json_array_get(messages, i), made));
    return HX_OK;
}

/* As transformers does. A template that trims the space after the mark would have trimmed the message. */
static hx_status cut_at_mark(rendering *made)
{
    hx_text text = hx_text_of(&made->text), mark = hx_text_from(HX_CONTINUATION_MARK);
    size_t end = text.size;
    while (end && !hx_text_starts(hx_text_slice(text, end, text.size), mark))
        end--;
    if (!hx_text_starts(hx_text_slice(text, end, text.size), mark))
        return HX_FAIL(HX_UNSUPPORTED,
                       "messages cannot end with the assistant's, which this model's chat template leaves out");
    bool trims = !hx_text_starts(hx_text_slice(text, end + mark.size, text.size), hx_text_from(" "));
    while (trims && end && isspace((unsigned char)text.bytes[end - 1]))
        end--;
    made->text.size = made->origins.size = end;
    return HX_OK;
}

static hx_status render(const template *chosen, const hx_conversation *conversation, rendering *made)
{
    bool takes_tools = chosen->traits.calls && (chosen->traits.shows_tools || chosen->traits.needs_tool_list);
    if (json_array_size(conversation->tools) && !takes_tools)
        return HX_FAIL(HX_UNSUPPORTED,
                       "tools are not supported for this model, whose chat template %s; leave them out, or "
                       "give another template with --chat-template",
                       chosen->traits.shows_tools ? "asks for calls in an unknown syntax" : "never shows them");
    hx_jinja_trace trace = {
        {made->strings[HX_FROM_TEMPLATE], made->strings[HX_FROM_ASSISTANT]}, &made->origins, conversation->cancel};
    hx_status status = hx_jinja_render_traced(chosen->compiled, made->variables, &trace, &made->text);
    if (status == HX_INVALID || status == HX_UNSUPPORTED)
        return HX_FAIL(status, "messages failed in the model's chat template: %s", hx_last_error());
    HX_TRY(status);
    if (conversation->continues_last)
        HX_TRY(cut_at_mark(made));
    return made->text.size ? HX_OK : HX_FAIL(HX_INVALID, "messages came out empty from the model's chat template");
}

static bool ends_with_tag(const rendering *prompt, const char *tag)
{
    hx_text text = hx_text_of(&prompt->text);
    while (text.size && isspace((unsigned char)text.bytes[text.size - 1]))
        text.size--;
    return text.size >= strlen(tag) && hx_text_is(hx_text_slice(text, text.size - strlen(tag), text.size), tag) &&
           ((const uint8_t *)prompt->origins.bytes)[text.size - 1] != HX_FROM_CALLER;
}

/* Where an answer has its own opening, the closing of reasoning may be how any turn starts. */
static hx_thinking thinking_after(const hx_reasoning_syntax *tags, const rendering *prompt)
{
    if (!tags || ends_with_tag(prompt, *tags->answer_opening ? tags->answer_opening : tags->closing))
        return HX_THINKING_NEVER;
    return ends_with_tag(prompt, tags->opening) ? HX_THINKING_OPEN : HX_THINKING_MAYBE;
}

static hx_reply_format format_of(const hx_chat_traits *traits, const hx_conversation *conversation,
                                 const rendering *prompt)
{
    hx_thinking thinking = thinking_after(traits->reasoning, prompt);
    return (hx_reply_format){
        .calls = json_array_size(conversation->tools) ? traits->calls : NULL,
        .thinking = conversation->continues_last && thinking == HX_THINKING_MAYBE ? HX_THINKING_NEVER : thinking,
        .reasoning = traits->reasoning,
        .tools = conversation->tools,
        .starts_text = !conversation->continues_last,
        .newlines_before_calls = traits->newlines_before_calls,
        .expects_reasoning = traits->has_enable_thinking &&
                             hx_json_flag(prompt->variables, "enable_thinking", traits->thinks_by_default)};
}

static hx_status encode(const hx_chat *chat, const hx_conversation *conversation, rendering *made,
                        hx_chat_prompt *prompt_out)
{
    bool has_tools = json_array_size(conversation->tools);
    bool has_tool_template = chat->tool_use.compiled || chat->tool_use.trouble.status != HX_OK;
    const template *chosen = has_tools && has_tool_template ? &chat->tool_use : &chat->usual;
    HX_TRY(hx_error_restore(&chosen->trouble));
    HX_TRY(prepare(chat, chosen, conversation, made));
    HX_TRY(render(chosen, conversation, made));
    hx_chat_prompt prompt = {.format = format_of(&chosen->traits, conversation, made)};
    hx_encoding how = {true, conversation->max_tokens, conversation->cancel, made->origins.bytes, chosen->allowed};
    HX_TRY(
        hx_tokenizer_encode_with(chat->tokenizer, hx_text_of(&made->text), &how, &prompt.tokens, &prompt.token_count));
    *prompt_out = prompt;
    return HX_OK;
}

hx_status hx_chat_encode(const hx_chat *chat, const hx_conversation *conversation, hx_chat_prompt *prompt_out)
{
    rendering made = {0};
    hx_status status = encode(chat, conversation, &made, prompt_out);
    free(made.origins.bytes);
    free(made.text.bytes);
    for (size_t i = 0; i < HX_COUNT(made.strings); i++)
        json_decref(made.strings[i]);
    json_decref(made.variables);
    return status;
}
