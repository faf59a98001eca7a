#include "engine/grammar/schema/private.h"

#include <stdio.h>

typedef struct rule_key {
    hx_value_shape shape;
    hx_schemas schemas; /* only those that it has are part of the key */
} rule_key;

uint32_t hx_schema_rule(hx_schema_compiler *compiler, const hx_schemas *schemas, hx_value_shape shape)
{
    rule_key key = {shape, *schemas};
    uint32_t number = hx_intern(compiler->budget, &compiler->rules, &key,
                                offsetof(rule_key, schemas.items) + schemas->count * sizeof(json_t *));
    if (compiler->budget->status != HX_OK)
        return HX_RETURN;
    uint32_t *node = &hx_interner_entry(&compiler->rules, number)->value;
    return *node = *node ? *node : hx_grammar_add_node(compiler->grammar);
}

const json_t *hx_schema_keep(hx_schema_compiler *compiler, json_t *schema)
{
    hx_budget_spend(compiler->budget, 128 + 64 * json_object_size(schema));
    if (json_array_append_new(compiler->made, schema) == 0)
        return schema;
    HX_GIVE_UP(compiler->budget, HX_NO_MEMORY, "out of memory for a schema");
    return NULL;
}

/* A schema that only this array or object fits. NULL if memory runs out. */
static json_t *schema_of_value(hx_budget *budget, json_t *value)
{
    bool is_array = json_is_array(value);
    json_t *parts = is_array ? json_array() : json_object(), *names = json_array();
    int failed = !hx_budget_spend(budget, 256 * (json_array_size(value) + json_object_size(value)));
    for (size_t i = 0; i < json_array_size(value) && !failed; i++)
        failed = json_array_append_new(parts, json_pack("{sO}", "const", json_array_get(value, i)));
    for (void *at = json_object_iter(value); at && !failed; at = json_object_iter_next(value, at)) {
        hx_text name = {json_object_iter_key(at), json_object_iter_key_len(at)};
        failed = json_object_setn_new(parts, name.bytes, name.size,
                                      json_pack("{sO}", "const", json_object_iter_value(at))) ||
                 json_array_append_new(names, json_stringn(name.bytes, name.size));
    }
    json_t *schema = is_array
                         ? json_pack("{sssOsIsI}", "type", "array", "prefixItems", parts, "minItems",
                                     (json_int_t)json_array_size(value), "maxItems", (json_int_t)json_array_size(value))
                         : json_pack("{sssOsOsb}", "type", "object", "properties", parts, "required", names,
                                     "additionalProperties", false);
    json_decref(parts);
    json_decref(names);
    if (!failed)
        return schema;
    json_decref(schema);
    return NULL;
}

static void add_containers(hx_schema_compiler *compiler, const hx_schemas *schemas, hx_rule_site site)
{
    hx_value_form form = site.shape.form == HX_FORM_LITERAL ? HX_FORM_JSON : site.shape.form;
    if (site.shape.kinds & HX_KIND_ARRAY)
        hx_grammar_link(compiler->grammar, site.from, hx_schema_array(compiler, schemas, form, site.next));
    if (site.shape.kinds & HX_KIND_OBJECT)
        hx_grammar_link(compiler->grammar, site.from, hx_schema_object(compiler, schemas, form, site.next));
}

static void add_alternative(hx_schema_compiler *compiler, const hx_schemas *schemas, void *context)
{
    hx_rule_site site = *(const hx_rule_site *)context;
    const json_t *values = hx_schemas_values(compiler, schemas, true);
    site.shape.kinds &= hx_schemas_kinds(schemas);
    hx_schema_add_scalars(compiler, schemas, values, site);
    if (!values)
        add_containers(compiler, schemas, site);
    for (size_t i = 0; i < json_array_size(values) && compiler->budget->status == HX_OK; i++) {
        hx_rule_site own = site;
        own.shape.kinds &= hx_json_kind_of(json_array_get(values, i)) & (HX_KIND_ARRAY | HX_KIND_OBJECT);
        if (!own.shape.kinds)
            continue;
        hx_schemas exact = {0};
        hx_schemas_add(compiler, &exact,
                       hx_schema_keep(compiler, schema_of_value(compiler->budget, json_array_get(values, i))));
        HX_EACH_SCHEMA (each, schemas)
            hx_schemas_add(compiler, &exact, *each);
        add_containers(compiler, &exact, own);
    }
}

static void build_rules(hx_schema_compiler *compiler)
{
    for (uint32_t i = 0; i < hx_interner_count(&compiler->rules) && compiler->budget->status == HX_OK; i++) {
        const hx_interned *entry = hx_interner_entry(&compiler->rules, i);
        rule_key key;
        memcpy(&key, hx_interner_key(&compiler->rules, i), entry->size);
        compiler->culprit = key.schemas.count ? key.schemas.items[0] : NULL;
        hx_schemas_each_alternative(compiler, &key.schemas, add_alternative,
                                    &(hx_rule_site){key.shape, entry->value, HX_RETURN});
    }
}

/* Writes the way from `within` to `wanted`, if there is one and it fits. */
static bool find_path(json_t *within, const json_t *wanted, char *path, size_t room)
{
    const char *name;
    size_t index;
    json_t *part;
    json_object_foreach(within, name, part)
    {
        size_t size = snprintf(path, room, ".%s", name);
        if (size < room && find_path(part, wanted, path + size, room - size))
            return true;
    }
    json_array_foreach(within, index, part)
    {
        size_t size = snprintf(path, room, "[%zu]", index);
        if (size < room && find_path(part, wanted, path + size, room - size))
            return true;
    }
    *path = 0;
    return within == wanted;
}

uint32_t hx_schema_compile(hx_grammar *grammar, const hx_schema_source *source, uint32_t next)
{
    if (grammar->budget.status != HX_OK)
        return HX_RETURN;
    hx_schema_compiler compiler = {grammar, &grammar->budget, source, .made = json_array()};
    hx_schemas root = {1, {source->root}};
    hx_value_shape shape = {HX_FORM_JSON, .kinds = source->objects_only ? HX_KIND_OBJECT : HX_KIND_ANY};
    uint32_t start;
    if (source->calls && source->calls->values != HX_VALUES_JSON) {
        /* There may be no arguments at all, so they cannot be a rule. */
        start = hx_grammar_add_node(grammar);
        hx_schemas_each_alternative(&compiler, &root, add_alternative,
                                    &(hx_rule_site){{HX_FORM_ARGUMENTS, .kinds = HX_KIND_OBJECT}, start, next});
    } else {
        start = hx_grammar_call(grammar, hx_schema_rule(&compiler, &root, shape), next);
    }
    build_rules(&compiler);
    if (grammar->budget.status != HX_OK) {
        char place[160];
        find_path((json_t *)source->root, compiler.culprit, place, sizeof place);
        hx_error_set("%s%s: %s", source->path, place, hx_last_error());
    }
    hx_interner_free(&compiler.rules);
    json_decref(compiler.made);
    return start;
}
