/* The rules for null, booleans, numbers and strings. */
#include "engine/grammar/automata/regex.h"
#include "engine/grammar/schema/private.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* Small enough to be finite as a double. */
#define WITH_EXPONENT "^-?(0|[1-9]\\d{0,17})(\\.\\d{1,24})?[eE](-\\d{1,3}|\\+?(\\d{1,2}|1\\d\\d|2[0-8]\\d))$"

/* What a reader might take for a value of each kind, as JSON or as one of Python's literals. */
#define ALONE(word) "^\\s*(" word ")[\\s\\x00]*$"
static const struct {
    uint32_t kinds;
    const char *pattern;
} lookalikes[] = {{HX_KIND_NULL, ALONE("null|None")},
                  {HX_KIND_BOOLEAN, ALONE("[tT]rue|[fF]alse")},
                  {HX_KIND_NUMBER, ALONE("-?\\d+(\\.\\d+)?([eE][+-]?\\d+)?")},
                  {HX_KIND_ARRAY, "^\\s*[(\\[]"},
                  {HX_KIND_OBJECT, "^\\s*\\{"}};

static const hx_string_format *format_of(hx_schema_compiler *compiler, const json_t *schema)
{
    const json_t *name = json_object_get(schema, "format");
    const hx_string_format *format = name ? hx_string_format_find(hx_json_string(name)) : NULL;
    if (name && !format && !compiler->source->is_lenient)
        HX_REFUSE(compiler, schema, HX_UNSUPPORTED,
                  "\"format\": \"%s\" cannot be enforced; remove it, or give a \"pattern\"", json_string_value(name));
    return format && format->pattern ? format : NULL;
}

static hx_dfa strings_among(hx_budget *budget, const json_t *values)
{
    hx_buffer words = {0};
    for (size_t i = 0; i < json_array_size(values); i++)
        if (json_is_string(json_array_get(values, i)))
            HX_PUSH(budget, &words, hx_text, hx_json_string(json_array_get(values, i)));
    hx_dfa dfa = hx_dfa_of_words(budget, words.bytes, HX_ITEMS(words, hx_text));
    free(words.bytes);
    return dfa;
}

hx_dfa hx_schemas_strings(hx_schema_compiler *compiler, const hx_schemas *schemas, const json_t *values,
                          uint32_t *max_length_out)
{
    hx_budget *budget = compiler->budget;
    uint32_t most = hx_schemas_most(schemas, "maxLength");
    hx_dfa strings = hx_dfa_of_length(budget, hx_schemas_least(schemas, "minLength"));
    if (values)
        strings = hx_dfa_intersect(budget, strings_among(budget, values), strings);
    HX_EACH_SCHEMA (each, schemas) {
        const hx_string_format *format = format_of(compiler, *each);
        const json_t *pattern = json_object_get(*each, "pattern");
        if (budget->status == HX_OK)
            compiler->culprit = *each;
        if (format)
            strings = hx_dfa_intersect(budget, strings, hx_regex_dfa(budget, hx_text_from(format->pattern)));
        if (format && format->max_length)
            most = HX_MIN(most, format->max_length);
        if (pattern)
            strings = hx_dfa_intersect(budget, strings, hx_regex_dfa(budget, hx_json_string(pattern)));
    }
    *max_length_out = most;
    return strings;
}

uint32_t hx_schema_spell_string(hx_schema_compiler *compiler, hx_dfa strings, uint32_t max_length, hx_value_shape shape)
{
    hx_grammar *grammar = compiler->grammar;
    hx_budget *budget = compiler->budget;
    for (size_t i = 0; i < compiler->source->forbidden_count; i++)
        strings = hx_dfa_intersect(budget, strings, hx_dfa_without(budget, compiler->source->forbidden[i]));
    for (size_t i = 0; i < HX_COUNT(lookalikes); i++)
        if (shape.rivals & lookalikes[i].kinds)
            strings = hx_dfa_subtract(budget, strings, hx_regex_dfa(budget, hx_text_from(lookalikes[i].pattern)));
    bool is_raw = shape.form == HX_FORM_RAW, is_gemma = shape.form == HX_FORM_GEMMA;
    hx_text quote = hx_text_from(is_raw ? "" : is_gemma ? HX_GEMMA_QUOTE : "\"");
    uint32_t end = hx_spell_literal(grammar, is_raw ? hx_argument_ending(compiler->source->calls) : quote, HX_RETURN);
    uint32_t text = hx_spell_dfa(grammar, strings, is_raw || is_gemma ? HX_SPELL_RAW : HX_SPELL_JSON, max_length, end);
    return hx_spell_literal(grammar, quote, text);
}

static void add_to_key(hx_budget *budget, hx_buffer *key, hx_text text)
{
    HX_PUSH(budget, key, size_t, text.size);
    hx_budget_append(budget, key, text.bytes, text.size);
}

/* Strings with the same keywords share a rule, also across tools, since a format's takes long to build. */
static uint32_t string_rule(hx_schema_compiler *compiler, const hx_schemas *schemas, const json_t *values,
                            hx_value_shape shape)
{
    hx_buffer key = {0};
    size_t fixed[] = {shape.form,
                      shape.rivals,
                      compiler->source->forbidden_count,
                      hx_schemas_least(schemas, "minLength"),
                      hx_schemas_most(schemas, "maxLength"),
                      values != NULL,
                      schemas->count};
    hx_budget_append(compiler->budget, &key, fixed, sizeof fixed);
    for (size_t i = 0; i < compiler->source->forbidden_count; i++)
        add_to_key(compiler->budget, &key, compiler->source->forbidden[i]);
    HX_EACH_SCHEMA (each, schemas) {
        const hx_string_format *format = format_of(compiler, *each);
        add_to_key(compiler->budget, &key, hx_text_from(format ? format->name : ""));
        add_to_key(compiler->budget, &key, hx_json_string(json_object_get(*each, "pattern")));
    }
    for (size_t i = 0; i < json_array_size(values); i++)
        if (json_is_string(json_array_get(values, i)))
            add_to_key(compiler->budget, &key, hx_json_string(json_array_get(values, i)));
    uint32_t rule, max_length;
    if (hx_grammar_share(compiler->grammar, 's', key.bytes, key.size, &rule)) {
        hx_dfa strings = hx_schemas_strings(compiler, schemas, values, &max_length);
        hx_grammar_link(compiler->grammar, rule, hx_schema_spell_string(compiler, strings, max_length, shape));
    }
    free(key.bytes);
    return rule;
}

static uint32_t greatest_divisor(uint32_t one, uint32_t other)
{
    return other ? greatest_divisor(other, one % other) : one;
}

static hx_number_range number_range(hx_schema_compiler *compiler, const hx_schemas *schemas, uint32_t kinds)
{
    hx_number_range range = hx_schemas_range(schemas);
    range.multiple = !(kinds & HX_KIND_FRACTION);
    HX_EACH_SCHEMA (each, schemas) {
        const json_t *given = json_object_get(*each, "multipleOf");
        if (!given)
            continue;
        double step = json_number_value(given);
        uint32_t own = step >= 1 && step <= HX_MAX_MULTIPLE && step == trunc(step) ? (uint32_t)step : 0;
        uint32_t both = own ? HX_MAX(range.multiple, 1) / greatest_divisor(HX_MAX(range.multiple, 1), own) * own : 0;
        if (both && both <= HX_MAX_MULTIPLE)
            range.multiple = both;
        else if (!compiler->source->is_lenient)
            HX_REFUSE(compiler, *each, HX_UNSUPPORTED,
                      "\"multipleOf\" is enforced only for whole numbers from 1 to %d; remove it", HX_MAX_MULTIPLE);
    }
    return range;
}

static uint32_t number_rule(hx_grammar *grammar, hx_number_range range)
{
    char key[96];
    uint32_t rule;
    int size = snprintf(key, sizeof key, "%La %La %u", range.least, range.most, range.multiple);
    if (!hx_grammar_share(grammar, 'n', key, size, &rule))
        return rule;
    hx_dfa numbers = hx_number_dfa(&grammar->budget, range);
    hx_grammar_link(grammar, rule, hx_spell_dfa(grammar, numbers, HX_SPELL_RAW, HX_NO_LIMIT, HX_RETURN));
    if (!range.multiple && range.least == -INFINITY && range.most == INFINITY) {
        numbers = hx_regex_dfa(&grammar->budget, hx_text_from(WITH_EXPONENT));
        hx_grammar_link(grammar, rule, hx_spell_dfa(grammar, numbers, HX_SPELL_RAW, HX_NO_LIMIT, HX_RETURN));
    }
    return rule;
}

static void add_word(hx_grammar *grammar, hx_rule_site site, const char *word, const char *more)
{
    uint32_t rest = hx_grammar_bytes(grammar, hx_text_from(more), HX_RETURN);
    hx_grammar_link(grammar, site.from, hx_grammar_bytes(grammar, hx_text_from(word), rest));
}

static void add_number(hx_grammar *grammar, hx_rule_site site, const json_t *value, hx_number_range range)
{
    char text[HX_DECIMAL_BYTES];
    long double number = hx_json_number(value);
    if (number < range.least || number > range.most || (range.multiple && fmodl(number, range.multiple) != 0))
        return;
    hx_number_write(number, text);
    if (fabsl(number) < 0x1p63L || json_is_integer(value))
        add_word(grammar, site, text, "");
    if (json_is_real(value) && number == truncl(number))
        add_word(grammar, site, text, ".0");
}

void hx_schema_add_scalars(hx_schema_compiler *compiler, const hx_schemas *schemas, const json_t *values,
                           hx_rule_site site)
{
    hx_grammar *grammar = compiler->grammar;
    uint32_t kinds = site.shape.kinds;
    hx_number_range range = kinds & HX_KIND_NUMBER ? number_range(compiler, schemas, kinds) : (hx_number_range){0};
    if (kinds & HX_KIND_STRING)
        hx_grammar_link(grammar, site.from, string_rule(compiler, schemas, values, site.shape));
    if (kinds & HX_KIND_NUMBER && !values)
        hx_grammar_link(grammar, site.from, number_rule(grammar, range));
    const json_t *const words[] = {json_null(), json_true(), json_false()};
    for (size_t i = 0; i < (values ? json_array_size(values) : HX_COUNT(words)); i++) {
        const json_t *value = values ? json_array_get(values, i) : words[i];
        uint32_t kind = hx_json_kind_of(value) & kinds;
        if (kind & HX_KIND_NUMBER && hx_budget_spend(compiler->budget, 256))
            add_number(grammar, site, value, range);
        if (!(kind & (HX_KIND_NULL | HX_KIND_BOOLEAN)))
            continue;
        add_word(grammar, site, json_is_null(value) ? "null" : json_is_true(value) ? "true" : "false", "");
        if (site.shape.form == HX_FORM_LITERAL)
            add_word(grammar, site, json_is_null(value) ? "None" : json_is_true(value) ? "True" : "False", "");
    }
}
