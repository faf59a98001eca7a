#include "engine/text/chat/chat_traits.h"

#include "engine/text/chat/chat_calls.h"
#include "engine/text/chat/chat_sample.h"

#include <stdlib.h>

const char *const HX_EFFORTS[HX_EFFORT_COUNT] = {"none", "minimal", "low", "medium", "high", "xhigh", "max"};
enum { NONE, LOW = 2, HIGH = 4 };

static bool has(hx_text text, const char *part)
{
    return !*part || (text.size && memmem(text.bytes, text.size, part, strlen(part)));
}

static bool is_one_token(const hx_tokenizer *tokenizer, const char *text)
{
    uint32_t *tokens = NULL;
    size_t count = 0;
    hx_status status =
        hx_tokenizer_encode_with(tokenizer, hx_text_from(text), &(hx_encoding){.bare = true}, &tokens, &count);
    free(tokens);
    return status == HX_OK && count == 1;
}

static const hx_reasoning_syntax *find_reasoning(const hx_tokenizer *tokenizer, const hx_chat_sampler *sampler,
                                                 hx_text source)
{
    hx_buffer text = hx_chat_sample_all(sampler->template, sampler->named);
    (void)hx_buffer_append(&text, source.bytes, source.size); /* for the branches that no sample takes */
    hx_text all = hx_text_of(&text);
    const hx_reasoning_syntax *row = HX_REASONING_SYNTAXES;
    while (row->name && !(has(all, row->opening) && has(all, row->closing) && has(all, row->answer_opening)))
        row++;
    free(text.bytes);
    if (row->name)
        return row;
    return has(source, "think>") || is_one_token(tokenizer, HX_THINK) ? hx_reasoning_syntax_named("think") : NULL;
}

static bool thinks_by_default(const hx_chat_sampler *sampler)
{
    hx_buffer usual = hx_chat_sample_with(sampler, "documents", json_null());
    hx_buffer off = hx_chat_sample_with(sampler, "enable_thinking", json_false());
    hx_buffer on = hx_chat_sample_with(sampler, "enable_thinking", json_true());
    bool thinks =
        hx_text_equal(hx_text_of(&usual), hx_text_of(&on)) || !hx_text_equal(hx_text_of(&usual), hx_text_of(&off));
    free(on.bytes);
    free(off.bytes);
    free(usual.bytes);
    return thinks;
}

/* Whether the template takes the effort, and whether it then prints it. */
static bool takes_effort(const hx_chat_sampler *sampler, const char *effort, bool *prints_out)
{
    hx_buffer text = hx_chat_sample_with(sampler, "reasoning_effort", json_string(effort));
    *prints_out = has(hx_text_of(&text), effort);
    free(text.bytes);
    return text.size;
}

/* A template that prints any word, as gpt-oss's does, gets only the three that such models are trained with. A request
 * for some reasoning never gets none. */
static void find_efforts(const hx_chat_sampler *sampler, const char **names)
{
    bool taken[HX_EFFORT_COUNT], prints, prints_any = takes_effort(sampler, "sample_effort", &prints) && prints;
    for (int i = 0; i < HX_EFFORT_COUNT; i++)
        taken[i] = prints_any ? i >= LOW && i <= HIGH : takes_effort(sampler, HX_EFFORTS[i], &prints);
    for (int i = 0; i < HX_EFFORT_COUNT; i++) {
        for (int distance = 0; distance < HX_EFFORT_COUNT && !names[i]; distance++) {
            if (i + distance < HX_EFFORT_COUNT && taken[i + distance])
                names[i] = HX_EFFORTS[i + distance];
            else if (i - distance > NONE && taken[i - distance])
                names[i] = HX_EFFORTS[i - distance];
        }
    }
}

hx_chat_traits hx_chat_traits_learn(const hx_tokenizer *tokenizer, const hx_jinja *template, hx_text source,
                                    const json_t *named)
{
    hx_chat_sampler sampler = {template, named};
    hx_chat_traits traits = {.knows_developer = has(source, "'developer'") || has(source, "\"developer\""),
                             .shows_tools = hx_jinja_mentions(template, "tools"),
                             .reasoning = find_reasoning(tokenizer, &sampler, source),
                             .has_enable_thinking = hx_jinja_mentions(template, "enable_thinking"),
                             .has_thinking = hx_jinja_mentions(template, "thinking")};
    traits.thinks_by_default = traits.has_enable_thinking && thinks_by_default(&sampler);
    if (hx_jinja_mentions(template, "reasoning_effort"))
        find_efforts(&sampler, traits.effort_names);
    hx_chat_calls_learn(&sampler, &traits);
    return traits;
}
