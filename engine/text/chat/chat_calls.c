#include "engine/text/chat/chat_calls.h"

#include "base/arith.h"
#include "base/error.h"
#include "engine/text/chat/chat_sample.h"
#include "engine/text/reply/reply_parts.h"

#include <ctype.h>
#include <stdlib.h>

/* What follows the first `part`. Its bytes are NULL if there is none. */
static hx_text after(hx_text text, const char *part)
{
    const char *found = text.size ? memmem(text.bytes, text.size, part, strlen(part)) : NULL;
    return found ? hx_text_slice(text, (size_t)(found - text.bytes) + strlen(part), text.size) : (hx_text){0};
}

static hx_status note_call(void *context, const hx_reply_event *event)
{
    if (event->kind != HX_REPLY_CALL || !hx_text_is(event->name, HX_SAMPLE_FUNCTION))
        return HX_OK;
    json_t *arguments = json_loadb(event->text.bytes, event->text.size, 0, NULL);
    *(bool *)context |= !strcmp(hx_json_text(arguments, "key", ""), HX_SAMPLE_VALUE);
    json_decref(arguments);
    return HX_OK;
}

static bool reads_the_call(hx_call_syntax syntax, hx_text reply)
{
    bool found = false;
    hx_reply_parts parts;
    hx_reply_parts_init(&parts, &(hx_reply_options){.format.calls = syntax, .on_event = note_call, .context = &found});
    (void)hx_reply_parts_add(&parts, reply);
    hx_reply_parts_free(&parts);
    return found;
}

/* Both texts start after the question. A call without a tag counts only where the reply's content begins. */
static hx_call_syntax syntax_in_history(hx_text opening, hx_text history)
{
    if (reads_the_call(HX_CALLS_TAGGED, history))
        return HX_CALLS_TAGGED;
    size_t same = 0;
    while (same < HX_MIN(opening.size, history.size) && opening.bytes[same] == history.bytes[same])
        same++;
    hx_text reply = hx_text_slice(history, same, history.size), answer = after(reply, HX_THINK_END);
    return reads_the_call(HX_CALLS_BARE, answer.bytes ? answer : reply) ? HX_CALLS_BARE : HX_CALLS_NONE;
}

/* Whether the prompt has a pattern such as <tool_call>{"name": NAME, "arguments": ARGUMENTS}</tool_call>. */
static bool shows_tagged_pattern(hx_text prompt)
{
    while ((prompt = after(prompt, HX_CALL)).bytes) {
        hx_text inside = {prompt.bytes, prompt.size - after(prompt, HX_CALL_END).size};
        while (inside.size && isspace((unsigned char)inside.bytes[0]))
            inside = hx_text_slice(inside, 1, inside.size);
        if (hx_text_starts(inside, hx_text_from("{")) && after(inside, "name").bytes &&
            after(after(inside, "arguments"), HX_CALL_END).bytes)
            return true;
    }
    return false;
}

hx_call_syntax hx_chat_call_syntax(const hx_jinja *template, const json_t *named)
{
    hx_buffer prompt = hx_chat_sample_call(template, named, 1), whole = hx_chat_sample_call(template, named, 3);
    hx_text history = after(hx_text_of(&whole), HX_SAMPLE_QUESTION);
    hx_call_syntax syntax = HX_CALLS_NONE;
    if (after(history, HX_SAMPLE_VALUE).bytes)
        syntax = syntax_in_history(after(hx_text_of(&prompt), HX_SAMPLE_QUESTION), history);
    else if (shows_tagged_pattern(hx_text_of(&prompt))) /* some templates, such as SmolLM3's, never render a call */
        syntax = HX_CALLS_TAGGED;
    free(whole.bytes);
    free(prompt.bytes);
    return syntax;
}
