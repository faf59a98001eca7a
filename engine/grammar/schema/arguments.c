/* One argument of a call that is not a JSON object. It is written only in ways that read back as the value meant. */
#include "engine/grammar/schema/private.h"
#include "engine/text/reply/call_values.h"

#include <ctype.h>

enum { MAX_NAME_BYTES = 200 };

typedef struct value_type {
    const char *name;
    uint16_t kinds;
    json_type read_as;
} value_type;

static const value_type types[] = {{"string", HX_KIND_STRING, JSON_STRING}, {"null", HX_KIND_NULL, JSON_NULL},
                                   {"boolean", HX_KIND_BOOLEAN, JSON_TRUE}, {"number", HX_KIND_NUMBER, JSON_REAL},
                                   {"integer", HX_KIND_INTEGER, JSON_REAL}, {"array", HX_KIND_ARRAY, JSON_ARRAY},
                                   {"object", HX_KIND_OBJECT, JSON_OBJECT}};

bool hx_is_bare_name(hx_text name)
{
    for (size_t i = 0; i < name.size; i++) {
        uint8_t byte = name.bytes[i];
        if (byte < 0x80 && !isalnum(byte) && (!byte || !strchr("_-./$@", byte)))
            return false;
    }
    return name.size && name.size <= MAX_NAME_BYTES;
}

hx_text hx_argument_ending(const hx_call_syntax *calls)
{
    return hx_text_from(strchr(calls->argument, HX_SLOT_VALUE) + 1);
}

/* The pattern up to the value. */
static uint32_t spell_start(hx_schema_compiler *compiler, uint32_t key, const char *type, uint32_t next)
{
    const char *pattern = compiler->source->calls->argument, *end = strchr(pattern, HX_SLOT_VALUE);
    for (const char *at = end; at-- > pattern;) {
        if (!hx_is_slot(*at))
            continue;
        next = hx_spell_literal(compiler->grammar, (hx_text){at + 1, end - at - 1}, next);
        const char *word = *at == HX_SLOT_TYPE ? type : type == types[0].name ? "true" : "false";
        next = *at == HX_SLOT_KEY ? hx_grammar_call(compiler->grammar, key, next)
                                  : hx_grammar_bytes(compiler->grammar, hx_text_from(word), next);
        end = at;
    }
    return hx_spell_literal(compiler->grammar, (hx_text){pattern, end - pattern}, next);
}

static uint32_t spell_argument(hx_schema_compiler *compiler, uint32_t key, const char *type, const hx_schemas *value,
                               hx_value_shape shape, uint32_t next)
{
    if (shape.form != HX_FORM_RAW)
        next = hx_spell_literal(compiler->grammar, hx_argument_ending(compiler->source->calls), next);
    uint32_t node = hx_grammar_add_node(compiler->grammar);
    hx_grammar_add_edge(compiler->grammar,
                        (hx_grammar_edge){node, next, hx_schema_rule(compiler, value, shape), .nests = true});
    return spell_start(compiler, key, type, node);
}

uint32_t hx_schema_argument(hx_schema_compiler *compiler, uint32_t key, hx_text name, const hx_schemas *value,
                            uint32_t next)
{
    const hx_call_syntax *calls = compiler->source->calls;
    hx_value_shape other = {calls->values == HX_VALUES_GEMMA ? HX_FORM_GEMMA : HX_FORM_LITERAL, .kinds = HX_KIND_ANY};
    if (calls->values != HX_VALUES_RAW)
        return spell_argument(compiler, key, "", value, other, next);
    /* Unless the pattern names a value's type, the reader goes by the schema. */
    bool names_type = strchr(calls->argument, HX_SLOT_TYPE);
    bool says_if_string = names_type || strchr(calls->argument, HX_SLOT_IS_STRING);
    unsigned expected = says_if_string ? HX_NOT_STRING : hx_argument_types(compiler->source->root, name);
    other.kinds = 0;
    for (const value_type *type = types + 1; type < types + HX_COUNT(types); type++)
        other.kinds |= !(expected & HX_ONLY_STRING) || expected >> type->read_as & 1 ? type->kinds : 0;
    hx_value_shape string = {HX_FORM_RAW, HX_KIND_STRING, says_if_string ? 0 : other.kinds};
    uint32_t start = spell_argument(compiler, key, types[0].name, value, string, next);
    for (const value_type *type = types + 1; type < types + (names_type ? HX_COUNT(types) : 2); type++) {
        other.kinds = names_type ? type->kinds : other.kinds;
        start =
            hx_grammar_either(compiler->grammar, start, spell_argument(compiler, key, type->name, value, other, next));
    }
    return start;
}
