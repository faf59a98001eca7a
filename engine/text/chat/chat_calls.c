#include "engine/text/chat/chat_calls.h"

#include "base/arith.h"
#include "base/error.h"
#include "engine/text/reply/reply_parts.h"

#include <limits.h>
#include <stdlib.h>

/* What follows the first `part`. Its bytes are NULL if there is none. */
static hx_text after(hx_text text, const char *part)
{
    const char *found = text.size ? memmem(text.bytes, text.size, part, strlen(part)) : NULL;
    return found ? hx_text_slice(text, (size_t)(found - text.bytes) + strlen(part), text.size) : (hx_text){0};
}

typedef struct sample_reading {
    json_t *expected; /* the arguments */
    size_t right_calls;
} sample_reading;

static hx_status note_call(void *context, const hx_reply_event *event)
{
    sample_reading *result = context;
    if (event->kind != HX_REPLY_CALL || !hx_text_is(event->name, HX_SAMPLE_FUNCTION))
        return HX_OK;
    json_t *arguments = json_loadb(event->text.bytes, event->text.size, 0, NULL);
    result->right_calls += json_equal(arguments, result->expected);
    json_decref(arguments);
    return HX_OK;
}

/* Whether every call that the reply shows is read as it was given. */
static bool reads_all(const hx_reply_format *format, hx_text reply)
{
    sample_reading result = {.expected = json_loads(HX_SAMPLE_ARGUMENTS, 0, NULL)};
    hx_reply_parts parts;
    hx_reply_parts_init(&parts, &(hx_reply_options){.format = *format, .on_event = note_call, .context = &result});
    (void)hx_reply_parts_add(&parts, reply);
    hx_reply_parts_free(&parts);
    json_decref(result.expected);
    size_t shown = 0;
    while ((reply = after(reply, HX_SAMPLE_VALUE)).bytes)
        shown++;
    return shown && result.right_calls == shown;
}

/* The literal texts of the row that the history has, less those that it lacks. Reading alone cannot tell rows apart
 * that differ in white space, but a forced call must be written as the template would. */
static int fit_of(const hx_call_syntax *row, hx_text history)
{
    const char *patterns[] = {row->opening,  row->call,    row->separator, row->closing,
                              row->argument, row->tags[0], row->tags[1]};
    int fit = 0;
    for (size_t i = 0; i < HX_COUNT(patterns); i++) {
        for (const char *rest = patterns[i]; rest && *rest;) {
            size_t size = 0;
            while (rest[size] && !hx_is_slot(rest[size]))
                size++;
            fit += !size ? 0 : memmem(history.bytes, history.size, rest, size) ? 1 : -1;
            rest += size ? size : 1;
        }
    }
    return fit;
}

/* The history after the opening of the reply, and after any reasoning. */
static hx_text answer_in(hx_text opening, hx_text history, const hx_reasoning_syntax *reasoning)
{
    size_t same = 0;
    while (same < HX_MIN(opening.size, history.size) && opening.bytes[same] == history.bytes[same])
        same++;
    hx_text reply = hx_text_slice(history, same, history.size);
    hx_text answer = reasoning && !reasoning->has_channels ? after(reply, reasoning->closing) : reply;
    return answer.bytes && after(answer, HX_SAMPLE_VALUE).bytes ? answer : reply;
}

typedef struct syntax_search {
    const hx_chat_sampler *sampler;
    hx_text opening; /* of a reply, from the question on */
    hx_chat_traits best;
    int best_fit;
    bool renders_calls;
} syntax_search;

static void try_rows(syntax_search *found, hx_chat_traits traits)
{
    hx_buffer text = hx_chat_sample_calls(found->sampler, &traits, HX_SAMPLE_TWO_CALLS);
    if (!text.size) {
        free(text.bytes);
        text = hx_chat_sample_calls(found->sampler, &traits, 0);
    }
    hx_text history = after(hx_text_of(&text), HX_SAMPLE_QUESTION);
    bool renders = after(history, HX_SAMPLE_VALUE).bytes, channels = traits.reasoning && traits.reasoning->has_channels;
    found->renders_calls |= renders;
    for (const hx_call_syntax *row = HX_CALL_SYNTAXES; renders && row->name; row++) {
        if (row->ids != traits.ids || channels != (strstr(row->call, HX_CHANNEL_BODY) != NULL))
            continue;
        hx_text reply = *row->marker && !channels ? history : answer_in(found->opening, history, traits.reasoning);
        int fit = fit_of(row, history);
        if (fit > found->best_fit &&
            reads_all(&(hx_reply_format){.calls = row, .reasoning = traits.reasoning}, reply)) {
            found->best = traits;
            found->best.calls = row;
            found->best_fit = fit;
        }
    }
    free(text.bytes);
}

/* Whether the prompt has a pattern such as <tool_call>{"name": NAME, "arguments": ARGUMENTS}</tool_call>. */
static bool shows_hermes_pattern(hx_text prompt)
{
    while ((prompt = after(prompt, "<tool_call>")).bytes) {
        hx_text inside = {prompt.bytes, prompt.size - after(prompt, "</tool_call>").size};
        if (hx_match_loosely(hx_text_from("{"), inside, &(size_t){0}) == HX_MATCH_WHOLE &&
            after(inside, "name").bytes && after(after(inside, "arguments"), "</tool_call>").bytes)
            return true;
    }
    return false;
}

static bool renders(const hx_chat_sampler *sampler, const hx_chat_traits *traits, unsigned variant)
{
    hx_buffer text = hx_chat_sample_calls(sampler, traits, variant);
    free(text.bytes);
    return text.size;
}

static unsigned count_newlines_before_calls(const hx_chat_sampler *sampler, const hx_chat_traits *traits)
{
    hx_buffer text = hx_chat_sample_calls(sampler, traits, HX_SAMPLE_WITH_CONTENT);
    hx_text rest = after(hx_text_of(&text), HX_SAMPLE_CONTENT);
    unsigned count = 0;
    while (count < HX_MIN(rest.size, 2) && rest.bytes[count] == '\n')
        count++;
    bool is_shown =
        rest.size && hx_text_starts(hx_text_slice(rest, count, rest.size), hx_text_from(traits->calls->marker));
    free(text.bytes);
    return is_shown ? count : 1;
}

static bool takes_tool_list(const hx_chat_sampler *sampler, hx_chat_traits traits)
{
    if (traits.calls->values != HX_VALUES_JSON)
        return false;
    traits.needs_tool_list = true;
    hx_buffer text = hx_chat_sample_calls(sampler, &traits, HX_SAMPLE_QUESTION_ONLY);
    bool shows_both = after(after(hx_text_of(&text), HX_SAMPLE_FUNCTION), "TOOL_NAME").bytes;
    free(text.bytes);
    return shows_both;
}

void hx_chat_calls_learn(const hx_chat_sampler *sampler, hx_chat_traits *traits)
{
    enum { TEXT_ARGUMENTS = 1, NULL_CONTENT = 2, REASONING = 4, WAYS = 8 };
    hx_buffer prompt = hx_chat_sample_calls(sampler, traits, HX_SAMPLE_QUESTION_ONLY);
    syntax_search found = {sampler, after(hx_text_of(&prompt), HX_SAMPLE_QUESTION), *traits, INT_MIN, false};
    for (unsigned way = 0; way < WAYS && !found.best.calls; way++) {
        hx_chat_traits tried = *traits;
        tried.needs_text_arguments = way & TEXT_ARGUMENTS;
        tried.needs_null_content = way & NULL_CONTENT;
        tried.needs_reasoning = way & REASONING;
        for (tried.ids = HX_IDS_ANY; tried.ids <= HX_IDS_NAME_AND_NUMBER; tried.ids++)
            try_rows(&found, tried);
    }
    *traits = found.best;
    if (!found.renders_calls && shows_hermes_pattern(hx_text_of(&prompt))) /* as SmolLM3's does */
        traits->calls = hx_call_syntax_named("hermes");
    free(prompt.bytes);
    if (!traits->calls)
        return;
    traits->needs_tool_list = !traits->shows_tools && takes_tool_list(sampler, *traits);
    traits->newlines_before_calls = count_newlines_before_calls(sampler, traits);
    traits->needs_whole_tools = !renders(sampler, traits, HX_SAMPLE_QUESTION_ONLY | HX_SAMPLE_BARE_TOOL);
    traits->refuses_content_with_reasoning =
        renders(sampler, traits, HX_SAMPLE_WITH_REASONING) &&
        !renders(sampler, traits, HX_SAMPLE_WITH_REASONING | HX_SAMPLE_WITH_CONTENT);
}
