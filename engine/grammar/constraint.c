/* The grammar of a whole reply: its reasoning, and then an answer or calls, as the model's syntax has them. */
#include "engine/grammar/constraint.h"

#include "engine/grammar/automata/regex.h"
#include "engine/grammar/private.h"
#include "engine/grammar/rules/spelling.h"
#include "engine/grammar/schema/schema.h"

#include <stdio.h>
#include <stdlib.h>

enum { MAX_TAGS = 6, PATH_BYTES = 64 };

typedef struct tag_list {
    hx_text tags[MAX_TAGS];
    size_t count;
} tag_list;

/* A rule that must have some text, since it was made from a caller's schema. */
typedef struct schema_rule {
    uint32_t node;
    size_t tool; /* SIZE_MAX for the answer */
} schema_rule;

typedef struct reply_builder {
    hx_grammar *grammar;
    const hx_constraint_spec *spec;
    const hx_call_syntax *calls; /* NULL if there can be none */
    const hx_reasoning_syntax *reasoning;
    hx_buffer schema_rules;
} reply_builder;

static const json_t *function_at(const hx_constraint_spec *spec, size_t index)
{
    return hx_json_get(json_array_get(spec->tools, index), "function");
}

static bool is_forced(const hx_constraint_spec *spec)
{
    return spec->requires_call || spec->tool_name;
}

static void name_schema(const hx_constraint_spec *spec, size_t tool, char path[PATH_BYTES])
{
    if (tool == SIZE_MAX)
        snprintf(path, PATH_BYTES, "%s", spec->schema_path ? spec->schema_path : "schema");
    else
        snprintf(path, PATH_BYTES, "tools[%zu].function.parameters", tool);
}

static uint32_t literal(const reply_builder *builder, const char *text, uint32_t next)
{
    return hx_spell_literal(builder->grammar, hx_text_from(text ? text : ""), next);
}

static uint32_t optional(const reply_builder *builder, const char *text, uint32_t next)
{
    return text && *text ? hx_grammar_either(builder->grammar, literal(builder, text, next), next) : next;
}

/* ---- Tags that a reader would act on, even if a model spelled them out in a text */

static void add_tag(tag_list *list, hx_text tag)
{
    assert(list->count < MAX_TAGS);
    if (tag.size)
        list->tags[list->count++] = tag;
}

static tag_list channel_tags(const reply_builder *builder)
{
    tag_list list = {0};
    if (builder->reasoning->has_channels)
        add_tag(&list, hx_text_from(builder->reasoning->closing));
    return list;
}

static tag_list answer_tags(const reply_builder *builder)
{
    tag_list list = channel_tags(builder);
    const hx_reasoning_syntax *reasoning = builder->reasoning;
    const hx_call_syntax *calls = builder->spec->format.calls;
    const char *tags[] = {reasoning->answer_opening,    reasoning->answer_closing,     reasoning->ending,
                          calls ? calls->marker : NULL, calls ? calls->tags[0] : NULL, calls ? calls->tags[1] : NULL};
    for (size_t i = 0; i < HX_COUNT(tags) && !reasoning->has_channels; i++)
        add_tag(&list, hx_text_from(tags[i] ? tags[i] : ""));
    return list;
}

static tag_list argument_tags(const reply_builder *builder)
{
    tag_list list = channel_tags(builder);
    if (builder->calls->values == HX_VALUES_RAW) {
        const char *tag = strchr(hx_argument_ending(builder->calls).bytes, '<');
        add_tag(&list, (hx_text){tag, strcspn(tag, ">") + 1});
    }
    if (builder->calls->values == HX_VALUES_GEMMA)
        add_tag(&list, hx_text_from(HX_GEMMA_QUOTE));
    if (builder->calls->has_cdata)
        add_tag(&list, hx_text_from("<![CDATA["));
    return list;
}

/* ---- Calls */

/* The text around calls, in which line feeds, and spaces after a colon or a comma, are as free as in JSON. Templates
 * that share a syntax differ there, and a model is best left to its own habit. */
static uint32_t frame(hx_grammar *grammar, hx_text text, uint32_t next)
{
    size_t end = text.size;
    for (size_t at = end; at--;) {
        if (text.bytes[at] != '\n' && !(at && text.bytes[at] == ' ' && strchr(":,", text.bytes[at - 1])))
            continue;
        size_t after = at + 1;
        while (after < end && text.bytes[after] == ' ')
            after++;
        next = hx_spell_space(grammar, hx_spell_literal(grammar, hx_text_slice(text, after, end), next));
        end = at;
    }
    return hx_spell_literal(grammar, hx_text_slice(text, 0, end), next);
}

static uint32_t arguments(reply_builder *builder, size_t tool, uint32_t next)
{
    hx_grammar *grammar = builder->grammar;
    const json_t *function = function_at(builder->spec, tool), *parameters = hx_json_get(function, "parameters");
    bool is_strict = hx_json_flag(function, "strict", false);
    json_t *none = json_pack("{sb}", "additionalProperties", false);
    if (!none)
        HX_GIVE_UP(&grammar->budget, HX_NO_MEMORY, "out of memory for a schema");
    if (grammar->budget.status != HX_OK) {
        json_decref(none);
        return HX_RETURN;
    }
    char path[PATH_BYTES];
    name_schema(builder->spec, tool, path);
    tag_list tags = argument_tags(builder);
    hx_schema_source source = {
        parameters ? parameters : none, path, builder->calls, tags.tags, tags.count, .objects_only = true,
        .is_lenient = !is_strict};
    hx_grammar_mark before = hx_grammar_mark_of(grammar);
    uint32_t start = hx_schema_compile(grammar, &source, next);
    if (grammar->budget.status != HX_OK && !is_strict) { /* such a tool's schema is only advice */
        hx_grammar_undo(grammar, before);
        source.root = json_true();
        start = hx_schema_compile(grammar, &source, next);
    }
    json_decref(none);
    return start;
}

/* Gives a rule for one call. */
static uint32_t call_rule(reply_builder *builder, const char *pattern, size_t tool)
{
    hx_grammar *grammar = builder->grammar;
    hx_text name = hx_json_string(hx_json_get(function_at(builder->spec, tool), "name"));
    if (!hx_is_bare_name(name))
        HX_GIVE_UP(&grammar->budget, HX_INVALID, "tools[%zu].function.name must be letters, digits, _ and -", tool);
    const char *end = pattern + strlen(pattern);
    uint32_t next = HX_RETURN, word;
    for (const char *at = end; at-- > pattern;) {
        if (!hx_is_slot(*at))
            continue;
        next = frame(grammar, (hx_text){at + 1, end - at - 1}, next);
        end = at;
        if (*at == HX_SLOT_NAME || *at == HX_SLOT_ARGUMENTS) {
            next = *at == HX_SLOT_NAME ? hx_grammar_bytes(grammar, name, next) : arguments(builder, tool, next);
            continue;
        }
        if (hx_grammar_share(grammar, *at, NULL, 0, &word)) {
            hx_text words = hx_text_from(*at == HX_SLOT_ID ? "^[A-Za-z0-9]{9}$" : "^\\d{1,4}$");
            hx_grammar_link(
                grammar, word,
                hx_spell_dfa(grammar, hx_regex_dfa(&grammar->budget, words), HX_SPELL_RAW, HX_NO_LIMIT, HX_RETURN));
        }
        next = hx_grammar_call(grammar, word, next);
    }
    next = frame(grammar, (hx_text){pattern, end - pattern}, next);
    HX_PUSH(&grammar->budget, &builder->schema_rules, schema_rule, {next, tool});
    return next;
}

static uint32_t any_call_rule(reply_builder *builder, const char *pattern)
{
    const hx_constraint_spec *spec = builder->spec;
    uint32_t rule = hx_grammar_add_node(builder->grammar), count = 0;
    for (size_t tool = 0; tool < json_array_size(spec->tools) && builder->grammar->budget.status == HX_OK; tool++) {
        if (spec->tool_name && strcmp(spec->tool_name, hx_json_text(function_at(spec, tool), "name", "")) != 0)
            continue;
        hx_grammar_link(builder->grammar, rule, call_rule(builder, pattern, tool));
        count++;
    }
    if (!count)
        HX_GIVE_UP(&builder->grammar->budget, HX_INVALID, "tool_choice names a function that is not in tools");
    return rule;
}

static uint32_t calls(reply_builder *builder)
{
    hx_grammar *grammar = builder->grammar;
    const hx_call_syntax *syntax = builder->calls;
    uint32_t after_call = hx_grammar_add_node(grammar);
    uint32_t call = hx_grammar_call(grammar, any_call_rule(builder, syntax->call), after_call);
    uint32_t end = hx_spell_space(grammar, optional(builder, builder->reasoning->ending, HX_RETURN));
    hx_grammar_link(grammar, after_call,
                    frame(grammar, hx_text_from(syntax->closing), optional(builder, syntax->tags[1], end)));
    if (!syntax->single && !builder->spec->single_call && !builder->spec->tool_name)
        hx_grammar_link(grammar, after_call, frame(grammar, hx_text_from(syntax->separator), call));
    uint32_t start = optional(builder, syntax->tags[0],
                              literal(builder, syntax->marker, frame(grammar, hx_text_from(syntax->opening), call)));
    /* gpt-oss's template names the function before the channel, and the model mostly after it. */
    static const char after_channel[] = "<|channel|>commentary to=functions.\1 <|constrain|>json" HX_CHANNEL_BODY "\2";
    if (syntax == hx_call_syntax_named("gpt-oss"))
        start = hx_grammar_either(grammar, start, hx_grammar_call(grammar, any_call_rule(builder, after_channel), end));
    return start;
}

/* ---- The answer */

static uint32_t json_answer(reply_builder *builder, uint32_t next)
{
    const hx_constraint_spec *spec = builder->spec;
    char path[PATH_BYTES];
    name_schema(spec, SIZE_MAX, path);
    tag_list tags = answer_tags(builder);
    hx_schema_source source = {
        spec->schema ? spec->schema : json_true(), path, NULL, tags.tags, tags.count, .objects_only = !spec->schema};
    uint32_t start = hx_schema_compile(builder->grammar, &source, next);
    HX_PUSH(&builder->grammar->budget, &builder->schema_rules, schema_rule, {start, SIZE_MAX});
    return hx_spell_space(builder->grammar, start);
}

/* Without a marker, a reader takes text for a call by how it starts. */
static uint32_t free_answer(const reply_builder *builder, uint32_t next)
{
    hx_budget *budget = &builder->grammar->budget;
    hx_dfa text = hx_dfa_of_length(budget, 0);
    tag_list list = answer_tags(builder);
    for (size_t i = 0; i < list.count; i++)
        text = hx_dfa_intersect(budget, text, hx_dfa_without(budget, list.tags[i]));
    char like_a_call[] = "^\\s*\\?";
    like_a_call[sizeof like_a_call - 2] = *(*builder->calls->opening ? builder->calls->opening : builder->calls->call);
    if (!*builder->calls->marker)
        text = hx_dfa_subtract(budget, text, hx_regex_dfa(budget, hx_text_from(like_a_call)));
    return hx_spell_dfa(builder->grammar, text, HX_SPELL_RAW, HX_NO_LIMIT, next);
}

static uint32_t after_reasoning(reply_builder *builder)
{
    hx_grammar *grammar = builder->grammar;
    const hx_reasoning_syntax *reasoning = builder->reasoning;
    bool is_json = builder->spec->schema || builder->spec->json_object;
    uint32_t start = hx_grammar_add_node(grammar), call = builder->calls ? calls(builder) : 0;
    /* The prompt may have opened an answer, which then stays empty. */
    const char *closing = reasoning->has_channels ? "" : reasoning->answer_closing;
    if (call)
        hx_grammar_link(grammar, start, optional(builder, closing, call));
    uint32_t end = hx_grammar_add_node(grammar);
    if (!is_forced(builder->spec))
        hx_grammar_link(grammar, end, optional(builder, closing, optional(builder, reasoning->ending, HX_RETURN)));
    if (call && !reasoning->has_channels && *builder->calls->marker && (!is_json || is_forced(builder->spec)))
        hx_grammar_link(grammar, end, optional(builder, closing, call));
    uint32_t answer = is_forced(builder->spec) ? end : is_json ? json_answer(builder, end) : free_answer(builder, end);
    hx_grammar_link(grammar, start,
                    (reasoning->has_channels ? literal : optional)(builder, reasoning->answer_opening, answer));
    return hx_spell_space(grammar, start);
}

static uint32_t whole_reply(reply_builder *builder)
{
    hx_grammar *grammar = builder->grammar;
    const hx_reasoning_syntax *reasoning = builder->reasoning;
    uint32_t answer = after_reasoning(builder);
    if (builder->spec->format.thinking == HX_THINKING_NEVER && !reasoning->has_channels)
        return answer;
    uint32_t thoughts = hx_spell_dfa(grammar, hx_dfa_without(&grammar->budget, hx_text_from(reasoning->closing)),
                                     HX_SPELL_RAW, HX_NO_LIMIT, literal(builder, reasoning->closing, answer));
    if (builder->spec->format.thinking == HX_THINKING_OPEN && !reasoning->has_channels)
        return thoughts;
    return hx_grammar_either(grammar, hx_spell_space(grammar, literal(builder, reasoning->opening, thoughts)), answer);
}

static hx_status build(hx_grammar *grammar, const hx_constraint_spec *spec)
{
    reply_builder builder = {grammar, spec, json_array_size(spec->tools) ? spec->format.calls : NULL,
                             .reasoning =
                                 spec->format.reasoning ? spec->format.reasoning : hx_reasoning_syntax_named("think")};
    if (is_forced(spec) && !builder.calls)
        return HX_FAIL(HX_INVALID, "tool_choice asks for a call, but there are no tools that this model can call");
    grammar->start = whole_reply(&builder);
    hx_grammar_finish(grammar);
    for (uint32_t i = 0; i < HX_ITEMS(builder.schema_rules, schema_rule) && grammar->budget.status == HX_OK; i++) {
        schema_rule rule = HX_ITEM(builder.schema_rules, schema_rule, i);
        char path[PATH_BYTES];
        name_schema(spec, rule.tool, path);
        if (hx_grammar_node_at(grammar, rule.node)->depth > HX_MAX_JSON_DEPTH)
            HX_GIVE_UP(&grammar->budget, HX_INVALID,
                       "%s: no %s that a model can write fits this schema; look for keywords that contradict each "
                       "other, or a required property that nests without end",
                       path, rule.tool == SIZE_MAX ? "value" : "object");
    }
    free(builder.schema_rules.bytes);
    return grammar->budget.status;
}

static bool constrains(const hx_constraint_spec *spec)
{
    bool has_strict_tool = false;
    for (size_t tool = 0; spec->format.calls && tool < json_array_size(spec->tools); tool++)
        has_strict_tool |= hx_json_flag(function_at(spec, tool), "strict", false);
    return has_strict_tool || spec->schema || spec->json_object || is_forced(spec);
}

hx_status hx_constraint_open(hx_token_index *tokens, const hx_constraint_spec *spec, hx_constraint **constraint_out)
{
    const hx_token_tables *tables;
    if (!constrains(spec)) {
        *constraint_out = NULL;
        return HX_OK;
    }
    HX_TRY(hx_token_index_tables(tokens, &tables));
    hx_constraint *constraint = malloc(sizeof *constraint);
    if (!constraint)
        return HX_OUT_OF_MEMORY();
    constraint->tables = tables;
    hx_grammar_init(&constraint->grammar, tables->tokenizer);
    hx_status status = build(&constraint->grammar, spec);
    if (status == HX_OK)
        *constraint_out = constraint;
    else
        hx_constraint_close(constraint);
    return status;
}

void hx_constraint_close(hx_constraint *constraint)
{
    if (constraint)
        hx_grammar_free(&constraint->grammar);
    free(constraint);
}
