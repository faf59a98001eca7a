/* Reads the keywords of schemas. */
#include "engine/grammar/schema/private.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>

enum { SCHEMA = HX_KIND_OBJECT | HX_KIND_BOOLEAN, REFUSED = 0, A_COUNT = HX_KIND_INTEGER };

typedef struct keyword {
    const char *name;
    uint32_t takes; /* the kinds of its value */
    bool combines;  /* other schemas, and limits nothing itself */
} keyword;

/* Sorted. JSON Schema takes any other keyword for a comment. */
static const keyword keywords[] = {
    {"$dynamicRef", REFUSED, false},
    {"$recursiveRef", REFUSED, false},
    {"$ref", HX_KIND_STRING, true},
    {"additionalItems", SCHEMA, false},
    {"additionalProperties", SCHEMA, false},
    {"allOf", HX_KIND_ARRAY, true},
    {"anyOf", HX_KIND_ARRAY, true},
    {"const", HX_KIND_ANY, false},
    {"contains", REFUSED, false},
    {"dependencies", REFUSED, false},
    {"dependentRequired", REFUSED, false},
    {"dependentSchemas", REFUSED, false},
    {"else", REFUSED, false},
    {"enum", HX_KIND_ARRAY, false},
    {"exclusiveMaximum", HX_KIND_NUMBER, false},
    {"exclusiveMinimum", HX_KIND_NUMBER, false},
    {"format", HX_KIND_STRING, false},
    {"if", REFUSED, false},
    {"items", SCHEMA | HX_KIND_ARRAY, false},
    {"maxContains", REFUSED, false},
    {"maxItems", A_COUNT, false},
    {"maxLength", A_COUNT, false},
    {"maxProperties", A_COUNT, false},
    {"maximum", HX_KIND_NUMBER, false},
    {"minContains", REFUSED, false},
    {"minItems", A_COUNT, false},
    {"minLength", A_COUNT, false},
    {"minProperties", A_COUNT, false},
    {"minimum", HX_KIND_NUMBER, false},
    {"multipleOf", HX_KIND_NUMBER, false},
    {"not", REFUSED, false},
    {"oneOf", HX_KIND_ARRAY, true},
    {"pattern", HX_KIND_STRING, false},
    {"patternProperties", HX_KIND_OBJECT, false},
    {"prefixItems", HX_KIND_ARRAY, false},
    {"properties", HX_KIND_OBJECT, false},
    {"propertyNames", SCHEMA, false},
    {"required", HX_KIND_ARRAY, false},
    {"then", REFUSED, false},
    {"type", HX_KIND_STRING | HX_KIND_ARRAY, false},
    {"unevaluatedItems", REFUSED, false},
    {"unevaluatedProperties", REFUSED, false},
    {"uniqueItems", HX_KIND_BOOLEAN, false},
};

static int by_name(const void *name, const void *row)
{
    return strcmp(name, ((const keyword *)row)->name);
}

static const keyword *find_keyword(const char *name)
{
    return bsearch(name, keywords, HX_COUNT(keywords), sizeof *keywords, by_name);
}

long double hx_json_number(const json_t *value)
{
    return json_is_integer(value) ? (long double)json_integer_value(value) : (long double)json_real_value(value);
}

uint32_t hx_json_kind_of(const json_t *value)
{
    if (json_is_number(value))
        return truncl(hx_json_number(value)) == hx_json_number(value) ? HX_KIND_INTEGER : HX_KIND_FRACTION;
    if (json_is_object(value) || json_is_array(value))
        return json_is_object(value) ? HX_KIND_OBJECT : HX_KIND_ARRAY;
    return json_is_string(value) ? HX_KIND_STRING : json_is_boolean(value) ? HX_KIND_BOOLEAN : HX_KIND_NULL;
}

/* 0 if it names no type. */
static uint32_t kinds_named(const json_t *name)
{
    static const struct {
        const char *name;
        uint32_t kinds;
    } types[] = {{"null", HX_KIND_NULL},     {"boolean", HX_KIND_BOOLEAN}, {"integer", HX_KIND_INTEGER},
                 {"number", HX_KIND_NUMBER}, {"string", HX_KIND_STRING},   {"array", HX_KIND_ARRAY},
                 {"object", HX_KIND_OBJECT}};
    for (size_t i = 0; i < HX_COUNT(types); i++)
        if (hx_text_is(hx_json_string(name), types[i].name))
            return types[i].kinds;
    return 0;
}

static bool is_well_formed(const keyword *known, const json_t *value)
{
    bool is_type = !strcmp(known->name, "type"), is_required = !strcmp(known->name, "required");
    for (size_t i = 0; (is_type || is_required) && i < json_array_size(value); i++)
        if (is_type ? !kinds_named(json_array_get(value, i)) : !json_is_string(json_array_get(value, i)))
            return false;
    if (is_type && json_is_string(value))
        return kinds_named(value);
    return hx_json_kind_of(value) & known->takes && (known->takes != A_COUNT || hx_json_number(value) >= 0);
}

void hx_schema_check(hx_schema_compiler *compiler, const json_t *schema)
{
    const char *name;
    json_t *value;
    if (!(hx_json_kind_of(schema) & SCHEMA))
        HX_REFUSE(compiler, schema, HX_INVALID, "a schema must be an object, true or false");
    if (schema != compiler->source->root && json_is_string(json_object_get(schema, "$id")))
        HX_REFUSE(compiler, schema, HX_UNSUPPORTED, "\"$id\" is supported only at the root; remove it");
    json_object_foreach((json_t *)schema, name, value)
    {
        const keyword *known = find_keyword(name);
        if (!hx_budget_spend(compiler->budget, 16 + 2 * json_array_size(value)) || !known)
            continue;
        if (known->takes == REFUSED && !compiler->source->is_lenient)
            HX_REFUSE(compiler, schema, HX_UNSUPPORTED, "\"%s\" cannot be enforced; remove it", name);
        else if (known->takes != REFUSED && !is_well_formed(known, value))
            HX_REFUSE(compiler, schema, HX_INVALID, "\"%s\" has a value that JSON Schema does not allow", name);
    }
}

bool hx_schema_has_limits(const json_t *schema)
{
    const char *name;
    json_t *value;
    json_object_foreach((json_t *)schema, name, value)
    {
        const keyword *known = find_keyword(name);
        if (known && !known->combines)
            return true;
    }
    return false;
}

void hx_schemas_add(hx_schema_compiler *compiler, hx_schemas *schemas, const json_t *schema)
{
    HX_EACH_SCHEMA (each, schemas)
        if (*each == schema)
            return;
    if (schema && schemas->count == HX_MAX_COMBINED)
        HX_REFUSE(compiler, schema, HX_UNSUPPORTED, "more than %d schemas apply to one value; simplify them",
                  HX_MAX_COMBINED);
    else if (schema)
        schemas->items[schemas->count++] = schema;
}

/* Reads one step of a JSON pointer that is part of a URI. */
static const char *read_step(hx_budget *budget, const char *at, hx_buffer *step)
{
    step->size = 0;
    for (; *at && *at != '/'; at++) {
        char byte = *at;
        if (byte == '~' && (at[1] == '0' || at[1] == '1')) {
            byte = *++at == '0' ? '~' : '/';
        } else if (byte == '%' && isxdigit((uint8_t)at[1]) && isxdigit((uint8_t)at[2])) {
            byte = (char)strtol((char[]){at[1], at[2], 0}, NULL, 16);
            at += 2;
        }
        hx_budget_append(budget, step, &byte, 1);
    }
    hx_budget_append(budget, step, "", 1);
    return at;
}

const json_t *hx_schema_resolve(hx_schema_compiler *compiler, const json_t *schema)
{
    const char *reference = hx_json_text(schema, "$ref", ""), *at = reference + (*reference == '#');
    const json_t *found = at > reference && (!*at || *at == '/') ? compiler->source->root : NULL;
    hx_buffer step = {0};
    while (found && *at) {
        at = read_step(compiler->budget, at + 1, &step);
        if (compiler->budget->status != HX_OK)
            found = NULL;
        else if (json_is_array(found) && isdigit(*(uint8_t *)step.bytes))
            found = json_array_get(found, strtoul(step.bytes, NULL, 10));
        else
            found = json_object_get(found, step.bytes);
    }
    free(step.bytes);
    if (!found)
        HX_REFUSE(compiler, schema, HX_INVALID, "\"$ref\" names no part of this schema; give one such as #/$defs/Name");
    return found;
}

uint32_t hx_schemas_kinds(const hx_schemas *schemas)
{
    uint32_t kinds = HX_KIND_ANY;
    HX_EACH_SCHEMA (each, schemas) {
        const json_t *type = json_object_get(*each, "type");
        uint32_t own = type ? kinds_named(type) : HX_KIND_ANY;
        for (size_t i = 0; i < json_array_size(type); i++)
            own |= kinds_named(json_array_get(type, i));
        kinds &= own;
    }
    return kinds;
}

static uint32_t count_in(const json_t *schema, const char *name, uint32_t fallback)
{
    const json_t *value = json_object_get(schema, name);
    return value ? (uint32_t)fmin(json_number_value(value), HX_NO_LIMIT) : fallback;
}

uint32_t hx_schemas_least(const hx_schemas *schemas, const char *name)
{
    uint32_t least = 0;
    HX_EACH_SCHEMA (each, schemas)
        least = HX_MAX(least, count_in(*each, name, 0));
    return least;
}

uint32_t hx_schemas_most(const hx_schemas *schemas, const char *name)
{
    uint32_t most = HX_NO_LIMIT;
    HX_EACH_SCHEMA (each, schemas)
        most = HX_MIN(most, count_in(*each, name, HX_NO_LIMIT));
    return most;
}

hx_number_range hx_schemas_range(const hx_schemas *schemas)
{
    hx_number_range range = {-INFINITY, INFINITY, 0};
    HX_EACH_SCHEMA (each, schemas) {
        const json_t *bound;
        if ((bound = json_object_get(*each, "minimum")))
            range.least = fmaxl(range.least, hx_json_number(bound));
        if ((bound = json_object_get(*each, "exclusiveMinimum")))
            range.least = fmaxl(range.least, hx_number_past(hx_json_number(bound), 1));
        if ((bound = json_object_get(*each, "maximum")))
            range.most = fminl(range.most, hx_json_number(bound));
        if ((bound = json_object_get(*each, "exclusiveMaximum")))
            range.most = fminl(range.most, hx_number_past(hx_json_number(bound), -1));
    }
    return range;
}

hx_schemas hx_schemas_member(hx_schema_compiler *compiler, const hx_schemas *schemas, hx_text name)
{
    hx_schemas member = {0};
    if (!hx_budget_spend(compiler->budget, (16 + name.size) * schemas->count))
        return member;
    HX_EACH_SCHEMA (each, schemas) {
        const json_t *own = json_object_getn(json_object_get(*each, "properties"), name.bytes, name.size);
        if (!own && !json_object_size(json_object_get(*each, "patternProperties")))
            own = json_object_get(*each, "additionalProperties");
        hx_schemas_add(compiler, &member, own);
    }
    return member;
}

/* Pays for comparing a value with another. */
static bool spend_on(hx_budget *budget, json_t *value)
{
    for (size_t i = 0; i < json_array_size(value); i++)
        spend_on(budget, json_array_get(value, i));
    for (void *at = json_object_iter(value); at; at = json_object_iter_next(value, at))
        if (hx_budget_spend(budget, json_object_iter_key_len(at)))
            spend_on(budget, json_object_iter_value(at));
    return hx_budget_spend(budget, 4 + json_string_length(value) / 16);
}

/* Jansson tells 1 from 1.0, and JSON Schema does not. */
static bool is_among(hx_budget *budget, json_t *value, const json_t *values, bool exactly)
{
    bool is_container = json_is_array(value) || json_is_object(value);
    for (size_t i = 0; i < json_array_size(values) && spend_on(budget, value); i++) {
        const json_t *other = json_array_get(values, i);
        if (json_is_number(value) && json_is_number(other) ? hx_json_number(value) == hx_json_number(other)
                                                           : (is_container && !exactly) || json_equal(value, other))
            return true;
    }
    return false;
}

static const json_t *intersect(hx_schema_compiler *compiler, const json_t *one, const json_t *other, bool exactly)
{
    if (!one || !other)
        return one ? one : other;
    json_t *both = (json_t *)hx_schema_keep(compiler, json_array());
    for (size_t i = 0; i < json_array_size(one); i++)
        if (is_among(compiler->budget, json_array_get(one, i), other, exactly) &&
            json_array_append(both, json_array_get(one, i)) != 0)
            hx_schema_keep(compiler, NULL);
    return both;
}

const json_t *hx_schemas_values(hx_schema_compiler *compiler, const hx_schemas *schemas, bool exactly)
{
    const json_t *values = NULL;
    HX_EACH_SCHEMA (each, schemas) {
        const json_t *constant = json_object_get(*each, "const");
        if (constant)
            values = intersect(compiler, values, hx_schema_keep(compiler, json_pack("[O]", constant)), exactly);
        values = intersect(compiler, values, json_object_get(*each, "enum"), exactly);
    }
    return values;
}
