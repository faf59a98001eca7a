/* Runs constraints for the Python tests: `grammar_probe MODEL`, with a JSON list of cases on stdin, and their results
 * on stdout. Without a model, it lists the syntaxes. For each case it says which of its `texts` the masks let through,
 * and has a model that chooses at random write `seeds` replies, which the engine's own reader takes apart. */
#include "base/arith.h"
#include "engine/grammar/constraint.h"
#include "engine/grammar/matcher.h"
#include "tests/support/check.h"
#include "tests/support/random.h"

enum { MAX_REPLY_TOKENS = 3000, FREE_CHOICES = 100 };

static hx_tokenizer *tokenizer;
static uint32_t vocab, end_token;

typedef struct walk {
    hx_matcher *matcher;
    hx_reply *reply; /* or NULL */
    hx_buffer content;
    json_t *calls;
    bool ended;
} walk;

static bool allows(const uint32_t *mask, uint32_t token)
{
    return mask[token / 32] >> token % 32 & 1;
}

static const uint32_t *mask_of(walk *own)
{
    const uint32_t *mask = hx_matcher_mask(own->matcher);
    require(mask, "%s", hx_last_error());
    return mask;
}

static bool try_token(walk *own, uint32_t token)
{
    if (!allows(mask_of(own), token))
        return false;
    assert_ok(hx_matcher_advance(own->matcher, token));
    own->ended = token == end_token;
    if (own->reply && !own->ended)
        assert_ok(hx_reply_add(own->reply, token, &(bool){false}));
    return true;
}

/* Goes as far as the masks allow. */
static bool try_text(walk *own, hx_text text)
{
    uint32_t *tokens;
    size_t count, taken = 0;
    assert_ok(hx_tokenizer_encode_with(tokenizer, text, &(hx_encoding){.bare = true}, &tokens, &count));
    while (taken < count && try_token(own, tokens[taken]))
        taken++;
    free(tokens);
    return taken == count;
}

static hx_status take_event(void *context, const hx_reply_event *event)
{
    walk *own = context;
    require(event->kind != HX_REPLY_WAS_REASONING, "content became reasoning");
    if (event->kind == HX_REPLY_CALL)
        json_array_append_new(
            own->calls, json_pack("[s%s%]", event->name.bytes, event->name.size, event->text.bytes, event->text.size));
    return event->kind == HX_REPLY_CONTENT ? hx_buffer_append(&own->content, event->text.bytes, event->text.size)
                                           : HX_OK;
}

/* Where almost anything may come, it often tries a phrase, since chance would never find a way out. */
static void choose(walk *own, const json_t *phrases, uint32_t *allowed, uint64_t *seed)
{
    const uint32_t *mask = mask_of(own);
    uint32_t count = 0;
    for (uint32_t word = 0; word < hx_div_up(vocab, 32); word++)
        for (uint32_t bits = mask[word]; bits; bits &= bits - 1)
            allowed[count++] = word * 32 + __builtin_ctz(bits);
    require(count, "a mask is empty");
    if (test_random(seed) % 4 == 0 && try_token(own, end_token))
        return;
    if (test_random(seed) % 4 < (count > FREE_CHOICES ? 3 : 2))
        try_text(own, hx_json_string(json_array_get(phrases, test_random(seed) % json_array_size(phrases))));
    else
        require(try_token(own, allowed[test_random(seed) % count]), "a mask has changed");
}

static json_t *write_reply(const hx_constraint *constraint, hx_reply_format format, const json_t *phrases,
                           uint64_t seed)
{
    walk own = {.calls = json_array()};
    uint32_t *allowed = calloc(vocab, sizeof *allowed);
    assert_ok(hx_matcher_open(constraint, &end_token, 1, &own.matcher));
    assert_ok(
        hx_reply_open(&(hx_reply_options){tokenizer, format, .on_event = take_event, .context = &own}, &own.reply));
    for (size_t step = 0; step < MAX_REPLY_TOKENS && !own.ended; step++)
        choose(&own, phrases, allowed, &seed);
    assert_ok(hx_reply_end(own.reply, !own.ended));
    json_t *result = json_pack("{sbss%so}", "ended", own.ended, "content", own.content.size ? own.content.bytes : "",
                               own.content.size, "calls", own.calls);
    hx_reply_close(own.reply);
    hx_matcher_close(own.matcher);
    free(own.content.bytes);
    free(allowed);
    return result;
}

static json_t *list_phrases(const json_t *given, hx_reply_format format)
{
    const hx_call_syntax *calls = format.calls;
    const char *ending = calls && calls->argument ? strchr(calls->argument, HX_SLOT_VALUE) + 1 : "";
    const char *own[] = {format.reasoning->opening, format.reasoning->closing, format.reasoning->answer_closing,
                         calls ? calls->marker : "",
                         calls && calls->values == HX_VALUES_GEMMA ? HX_GEMMA_QUOTE : ending};
    json_t *phrases = json_deep_copy(given);
    for (size_t i = 0; i < 3 * HX_COUNT(own); i++)
        if (*own[i / 3])
            json_array_append_new(phrases, json_string(own[i / 3]));
    return phrases;
}

static json_t *run_case(hx_token_index *index, const json_t *test)
{
    hx_constraint_spec spec = {
        .format = {.calls = hx_call_syntax_named(hx_json_text(test, "calls", "")),
                   .thinking = (hx_thinking)json_integer_value(hx_json_get(test, "thinking")),
                   .reasoning = hx_reasoning_syntax_named(hx_json_text(test, "reasoning", "think")),
                   .tools = hx_json_get(test, "tools"),
                   .is_constrained = true},
        .json_object = hx_json_flag(test, "json_object", false),
        .schema = hx_json_get(test, "schema"),
        .tools = hx_json_get(test, "tools"),
        .requires_call = hx_json_flag(test, "requires_call", false),
        .tool_name = hx_json_text(test, "tool_name", NULL),
        .single_call = hx_json_flag(test, "single_call", false)};
    hx_constraint *constraint;
    if (hx_constraint_open(index, &spec, &constraint) != HX_OK)
        return json_pack("{ss}", "error", hx_error_text_to_ascii((char *)hx_last_error()));
    if (!constraint)
        return json_object();
    json_t *passed = json_array(), *replies = json_array();
    for (size_t i = 0; i < json_array_size(hx_json_get(test, "texts")); i++) {
        walk own = {0};
        assert_ok(hx_matcher_open(constraint, &end_token, 1, &own.matcher));
        bool passes = try_text(&own, hx_json_string(json_array_get(hx_json_get(test, "texts"), i)));
        json_array_append_new(passed, json_boolean(passes && try_token(&own, end_token)));
        hx_matcher_close(own.matcher);
    }
    json_t *phrases = list_phrases(hx_json_get(test, "phrases"), spec.format);
    for (json_int_t seed = 0; seed < json_integer_value(hx_json_get(test, "seeds")); seed++)
        json_array_append_new(replies, write_reply(constraint, spec.format, phrases, hx_mix(seed + 1)));
    json_decref(phrases);
    hx_constraint_close(constraint);
    return json_pack("{soso}", "passed", passed, "replies", replies);
}

static json_t *run_cases(const char *model)
{
    hx_token_index *index;
    json_t *cases = json_loadf(stdin, JSON_ALLOW_NUL, NULL), *results = json_array();
    assert_ok(hx_tokenizer_open(model, &tokenizer));
    require(cases && hx_tokenizer_eos(tokenizer, &end_token), "no cases, or no eos_token");
    vocab = (uint32_t)hx_tokenizer_size(tokenizer) + 5; /* a model has more logits than tokens */
    assert_ok(hx_token_index_open(tokenizer, vocab, &index));
    for (size_t i = 0; i < json_array_size(cases); i++)
        json_array_append_new(results, run_case(index, json_array_get(cases, i)));
    hx_token_index_close(index);
    hx_tokenizer_close(tokenizer);
    json_decref(cases);
    return results;
}

static json_t *list_syntaxes(void)
{
    json_t *calls = json_array(), *reasoning = json_array();
    for (const hx_call_syntax *row = HX_CALL_SYNTAXES; row->name; row++)
        json_array_append_new(calls, json_string(row->name));
    for (const hx_reasoning_syntax *row = HX_REASONING_SYNTAXES; row->name; row++)
        json_array_append_new(reasoning, json_string(row->name));
    return json_pack("{soso}", "calls", calls, "reasoning", reasoning);
}

int main(int argc, char **argv)
{
    json_t *results = argc > 1 ? run_cases(argv[1]) : list_syntaxes();
    json_dumpf(results, stdout, 0);
    json_decref(results);
    return 0;
}
