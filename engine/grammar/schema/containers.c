/* The rules for arrays and objects. An object's members come in the schema's order, and any others after those. */
#include "engine/grammar/automata/regex.h"
#include "engine/grammar/schema/private.h"

#include <stdlib.h>

#define BARE_KEY "^[A-Za-z_][A-Za-z0-9_]{0,63}$"
#define QUOTED_KEY "^[^\\x00]*$" /* many readers refuse a NUL there */

typedef struct container {
    hx_schema_compiler *compiler;
    hx_grammar *grammar;
    const hx_schemas *schemas;
    hx_value_form form;
} container;

static uint32_t space(const container *own, uint32_t next)
{
    return own->form == HX_FORM_JSON ? hx_spell_space(own->grammar, next) : next;
}

static uint32_t opening(const container *own, const char *bracket, uint32_t next)
{
    return own->form == HX_FORM_ARGUMENTS ? next
                                          : hx_grammar_bytes(own->grammar, hx_text_from(bracket), space(own, next));
}

static uint32_t closing(const container *own, const char *bracket, uint32_t next)
{
    return own->form == HX_FORM_ARGUMENTS ? next : hx_grammar_bytes(own->grammar, hx_text_from(bracket), next);
}

static uint32_t separator(const container *own, uint32_t next)
{
    if (own->form == HX_FORM_ARGUMENTS)
        return hx_spell_literal(own->grammar, hx_text_from(own->compiler->source->calls->argument_separator), next);
    return hx_grammar_bytes(own->grammar, hx_text_from(","), space(own, next));
}

static uint32_t nested_value(const container *own, const hx_schemas *value, uint32_t next)
{
    uint32_t rule = hx_schema_rule(own->compiler, value, (hx_value_shape){own->form, .kinds = HX_KIND_ANY});
    uint32_t node = hx_grammar_add_node(own->grammar);
    hx_grammar_add_edge(own->grammar, (hx_grammar_edge){node, next, rule, .nests = true});
    return node;
}

/* An edge that is open while the container can take one more entry, and still keep `reserved` places. */
static void link_entry(const container *own, uint32_t from, uint32_t entry, uint32_t most, uint32_t reserved)
{
    if (most > reserved)
        hx_grammar_add_edge(own->grammar,
                            (hx_grammar_edge){from, entry, .limit = most == HX_NO_LIMIT ? 0 : most - reserved});
}

/* ---- Arrays */

/* Older drafts list a tuple in "items". */
static const json_t *tuple_of(const json_t *schema)
{
    const json_t *items = json_object_get(schema, "items");
    return json_is_array(items) ? items : json_object_get(schema, "prefixItems");
}

static hx_schemas item_at(const container *own, size_t index)
{
    hx_schemas item = {0};
    HX_EACH_SCHEMA (each, own->schemas) {
        const json_t *listed = json_array_get(tuple_of(*each), index), *rest = json_object_get(*each, "items");
        hx_schemas_add(own->compiler, &item,
                       listed                ? listed
                       : json_is_array(rest) ? json_object_get(*each, "additionalItems")
                                             : rest);
    }
    return item;
}

uint32_t hx_schema_array(hx_schema_compiler *compiler, const hx_schemas *schemas, hx_value_form form, uint32_t next)
{
    hx_grammar *grammar = compiler->grammar;
    container own = {compiler, grammar, schemas, form};
    uint32_t least = hx_schemas_least(schemas, "minItems"), most = hx_schemas_most(schemas, "maxItems");
    size_t distinct = HX_MAX(least, 1); /* after this many items, each state is like the last */
    HX_EACH_SCHEMA (each, schemas) {
        distinct = HX_MAX(distinct, json_array_size(tuple_of(*each)));
        if (hx_json_flag(*each, "uniqueItems", false) && most > 1 && !compiler->source->is_lenient)
            HX_REFUSE(compiler, *each, HX_UNSUPPORTED, "\"uniqueItems\" cannot be enforced; remove it");
    }
    uint32_t end = closing(&own, "]", next), spaced_end = space(&own, end);
    uint32_t first = hx_grammar_add_node(grammar), state = first;
    for (size_t count = 0; count <= HX_MIN(distinct, most) && compiler->budget->status == HX_OK; count++) {
        uint32_t after = count == distinct ? state : hx_grammar_add_node(grammar);
        hx_schemas item = item_at(&own, count);
        if (count >= least)
            hx_grammar_link(grammar, state, count ? spaced_end : end);
        if (count < most) {
            uint32_t value = nested_value(&own, &item, after);
            link_entry(&own, state, count ? separator(&own, value) : value, most, 0);
        }
        state = after;
    }
    return opening(&own, "[", first);
}

/* ---- Objects */

typedef struct member_name {
    hx_text text;
    bool is_required;
} member_name;

static void add_name(hx_budget *budget, hx_interner *seen, hx_buffer *names, member_name name)
{
    uint32_t number = hx_intern(budget, seen, name.text.bytes, name.text.size);
    if (number < HX_ITEMS(*names, member_name))
        HX_ITEM(*names, member_name, number).is_required |= name.is_required;
    else
        HX_PUSH(budget, names, member_name, name);
}

static hx_buffer list_names(const container *own)
{
    hx_buffer names = {0};
    hx_interner seen = {0};
    const char *name;
    size_t size;
    json_t *value;
    HX_EACH_SCHEMA (each, own->schemas)
        json_object_keylen_foreach(json_object_get(*each, "properties"), name, size, value)
            add_name(own->compiler->budget, &seen, &names, (member_name){{name, size}, false});
    HX_EACH_SCHEMA (each, own->schemas)
        json_array_foreach(json_object_get(*each, "required"), size, value)
            add_name(own->compiler->budget, &seen, &names, (member_name){hx_json_string(value), true});
    hx_interner_free(&seen);
    return names;
}

/* `key` is a rule. */
static uint32_t member(const container *own, uint32_t key, hx_text name, const hx_schemas *value, uint32_t next)
{
    if (own->form == HX_FORM_ARGUMENTS)
        return hx_schema_argument(own->compiler, key, name, value, next);
    next = hx_grammar_bytes(own->grammar, hx_text_from(":"), space(own, nested_value(own, value, next)));
    return hx_grammar_call(own->grammar, key, next);
}

static uint32_t listed_member(const container *own, hx_text name, uint32_t next)
{
    hx_schemas value = hx_schemas_member(own->compiler, own->schemas, name);
    if (own->form == HX_FORM_JSON)
        return member(own, hx_spell_quoted(own->grammar, name, HX_RETURN), name, &value, next);
    if (!hx_is_bare_name(name))
        HX_REFUSE(own->compiler, NULL, HX_UNSUPPORTED,
                  "this model's tool calls cannot spell the property \"%s\"; rename it", name.bytes);
    return member(own, hx_grammar_bytes(own->grammar, name, HX_RETURN), name, &value, next);
}

typedef struct other_keys {
    const container *object;
    const hx_buffer *listed;
    uint32_t rule;
} other_keys;

static void add_other_keys(hx_schema_compiler *compiler, const hx_schemas *schemas, void *context)
{
    const other_keys *keys = context;
    hx_budget *budget = compiler->budget;
    bool is_quoted = keys->object->form == HX_FORM_JSON;
    if (!(hx_schemas_kinds(schemas) & HX_KIND_STRING))
        return;
    hx_buffer words = {0};
    for (uint32_t i = 0; i < HX_ITEMS(*keys->listed, member_name); i++)
        HX_PUSH(budget, &words, hx_text, HX_ITEM(*keys->listed, member_name, i).text);
    uint32_t max_length;
    hx_dfa names = hx_schemas_strings(compiler, schemas, hx_schemas_values(compiler, schemas, true), &max_length);
    names = hx_dfa_intersect(budget, names, hx_regex_dfa(budget, hx_text_from(is_quoted ? QUOTED_KEY : BARE_KEY)));
    names = hx_dfa_subtract(budget, names, hx_dfa_of_words(budget, words.bytes, HX_ITEMS(words, hx_text)));
    free(words.bytes);
    hx_grammar_link(compiler->grammar, keys->rule,
                    is_quoted
                        ? hx_schema_spell_string(compiler, names, max_length, (hx_value_shape){.form = HX_FORM_JSON})
                        : hx_spell_dfa(compiler->grammar, names, HX_SPELL_RAW, max_length, HX_RETURN));
}

/* What the names and values of unlisted members must fit. With "patternProperties", their names match its pattern. */
static void read_others(const container *own, bool has_listed, hx_schemas *names, hx_schemas *value)
{
    hx_schema_compiler *compiler = own->compiler;
    HX_EACH_SCHEMA (each, own->schemas) {
        json_t *patterns = json_object_get(*each, "patternProperties");
        const json_t *own_names = json_object_get(*each, "propertyNames");
        bool any_name = !own_names || json_is_true(own_names) ||
                        (json_object_size(own_names) == 1 && !strcmp(hx_json_text(own_names, "type", ""), "string"));
        if (has_listed && (json_object_size(patterns) || !any_name))
            HX_REFUSE(compiler, *each, HX_UNSUPPORTED,
                      "\"%s\" cannot be enforced beside \"properties\" or \"required\"; remove one of them",
                      any_name ? "patternProperties" : "propertyNames");
        if (json_object_size(patterns) > 1)
            HX_REFUSE(compiler, *each, HX_UNSUPPORTED,
                      "\"patternProperties\" is enforced with one pattern only; join them");
        void *first = json_object_iter(patterns);
        if (first)
            hx_schemas_add(compiler, names,
                           hx_schema_keep(compiler, json_pack("{ss%}", "pattern", json_object_iter_key(first),
                                                              json_object_iter_key_len(first))));
        hx_schemas_add(compiler, names, own_names);
        hx_schemas_add(compiler, value,
                       first ? json_object_iter_value(first) : json_object_get(*each, "additionalProperties"));
    }
}

/* 0 if there can be none. */
static uint32_t other_member(const container *own, const hx_buffer *listed, uint32_t next)
{
    hx_schemas names = {0}, value = {0};
    read_others(own, listed->size, &names, &value);
    HX_EACH_SCHEMA (each, &value)
        if (json_is_false(*each))
            return 0;
    other_keys keys = {own, listed, hx_grammar_add_node(own->grammar)};
    hx_schemas_each_alternative(own->compiler, &names, add_other_keys, &keys);
    return member(own, keys.rule, hx_text_from(""), &value, next);
}

uint32_t hx_schema_object(hx_schema_compiler *compiler, const hx_schemas *schemas, hx_value_form form, uint32_t next)
{
    hx_grammar *grammar = compiler->grammar;
    container own = {compiler, grammar, schemas, form};
    uint32_t least = hx_schemas_least(schemas, "minProperties"), most = hx_schemas_most(schemas, "maxProperties");
    hx_buffer names = list_names(&own);
    /* Each place between members has two nodes: for when none has been written, and for when one has. */
    uint32_t first = hx_grammar_add_node(grammar), later = hx_grammar_add_node(grammar), required = 0;
    uint32_t end = closing(&own, "}", next), entry = other_member(&own, &names, later);
    if (!least)
        hx_grammar_link(grammar, first, end);
    hx_grammar_link(grammar, later, space(&own, end));
    if (entry) {
        link_entry(&own, first, entry, most, 0);
        link_entry(&own, later, separator(&own, entry), most, 0);
    }
    for (uint32_t i = HX_ITEMS(names, member_name); i-- && compiler->budget->status == HX_OK;) {
        member_name name = HX_ITEM(names, member_name, i);
        uint32_t own_first = hx_grammar_add_node(grammar), own_later = hx_grammar_add_node(grammar);
        entry = listed_member(&own, name.text, later);
        link_entry(&own, own_first, entry, most, required);
        link_entry(&own, own_later, separator(&own, entry), most, required);
        if (!name.is_required) {
            hx_grammar_link(grammar, own_first, first);
            hx_grammar_link(grammar, own_later, later);
        }
        required += name.is_required;
        first = own_first, later = own_later;
    }
    free(names.bytes);
    /* Unlisted names may repeat, and a reader counts them once. */
    if (least > HX_MAX(required, 1) && !compiler->source->is_lenient)
        HX_REFUSE(compiler, schemas->items[0], HX_UNSUPPORTED,
                  "\"minProperties\" is enforced only up to 1, or the number of required properties; remove it");
    return opening(&own, "{", first);
}
