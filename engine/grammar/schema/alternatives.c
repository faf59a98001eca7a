/* Resolves "$ref", "allOf", "anyOf" and "oneOf". The last is enforced only if no value can fit two of its branches, in
 * which case it means what "anyOf" does. */
#include "engine/grammar/schema/private.h"

/* How deeply members are compared, to tell two branches apart. */
enum { MAX_PROOF_DEPTH = 3, NO_PARENT = HX_MAX_COMBINED };

static const char *const choosers[] = {"anyOf", "oneOf"};

/* The schemas that apply on the way to some alternatives. */
typedef struct expansion {
    hx_schema_compiler *compiler;
    hx_schemas applied;
    size_t parents[HX_MAX_COMBINED]; /* the schema that brought each one in */
    bool is_proof;                   /* the alternatives may take more values than the schemas do */
    hx_alternative_visitor *visit;
    void *context;
} expansion;

static void apply(expansion *way, const json_t *schema, size_t parent)
{
    hx_schema_compiler *compiler = way->compiler;
    for (size_t at = parent; at != NO_PARENT; at = way->parents[at])
        if (way->applied.items[at] == schema)
            HX_REFUSE(compiler, schema, HX_INVALID, "\"$ref\" leads back to this schema for the same value");
    if (way->applied.count == HX_MAX_COMBINED)
        HX_REFUSE(compiler, schema, HX_UNSUPPORTED, "more than %d schemas apply to one value; simplify them",
                  HX_MAX_COMBINED);
    hx_schema_check(compiler, schema);
    if (compiler->budget->status != HX_OK)
        return;
    size_t own = way->applied.count++;
    way->applied.items[own] = schema;
    way->parents[own] = parent;
    if (json_object_get(schema, "$ref"))
        apply(way, hx_schema_resolve(compiler, schema), own);
    const json_t *all = json_object_get(schema, "allOf");
    for (size_t i = 0; i < json_array_size(all); i++)
        apply(way, json_array_get(all, i), own);
}

static void expand(expansion *way, size_t choice);

typedef struct proof {
    uint32_t depth;
    bool may_fit;
} proof;

static void try_alternative(hx_schema_compiler *compiler, const hx_schemas *schemas, void *context);

/* False only if no value fits both the own keywords of `given`, and all of `schemas`. */
static bool may_fit(hx_schema_compiler *compiler, const hx_schemas *given, const hx_schemas *schemas, uint32_t depth)
{
    proof found = {depth, false};
    expansion way = {compiler, *given, .is_proof = true, try_alternative, &found};
    HX_EACH_SCHEMA (each, schemas)
        apply(&way, *each, NO_PARENT);
    expand(&way, given->count * HX_COUNT(choosers));
    return found.may_fit;
}

static bool members_may_fit(hx_schema_compiler *compiler, const hx_schemas *schemas, uint32_t depth)
{
    HX_EACH_SCHEMA (each, schemas) {
        const json_t *required = json_object_get(*each, "required");
        for (size_t i = 0; depth < MAX_PROOF_DEPTH && i < json_array_size(required); i++) {
            hx_schemas member = hx_schemas_member(compiler, schemas, hx_json_string(json_array_get(required, i)));
            bool is_shared = member.count > 1 || (member.count && json_is_false(member.items[0]));
            if (is_shared && !may_fit(compiler, &(hx_schemas){0}, &member, depth + 1))
                return false;
        }
    }
    return true;
}

static void try_alternative(hx_schema_compiler *compiler, const hx_schemas *schemas, void *context)
{
    proof *found = context;
    const json_t *values = hx_schemas_values(compiler, schemas, false);
    uint32_t kinds = values ? 0 : HX_KIND_ANY;
    for (size_t i = 0; i < json_array_size(values); i++)
        kinds |= hx_json_kind_of(json_array_get(values, i));
    kinds &= hx_schemas_kinds(schemas);
    hx_number_range range = hx_schemas_range(schemas);
    if (range.least > range.most)
        kinds &= ~HX_KIND_NUMBER;
    if (hx_schemas_least(schemas, "minLength") > hx_schemas_most(schemas, "maxLength"))
        kinds &= ~HX_KIND_STRING;
    if (hx_schemas_least(schemas, "minItems") > hx_schemas_most(schemas, "maxItems"))
        kinds &= ~HX_KIND_ARRAY;
    found->may_fit =
        found->may_fit || (kinds && (kinds != HX_KIND_OBJECT || members_may_fit(compiler, schemas, found->depth)));
}

/* A discriminator with a default is not listed as required, but a reader needs it. */
static void require_discriminator(expansion *way, const json_t *schema)
{
    const json_t *name = json_object_get(json_object_get(schema, "discriminator"), "propertyName");
    if (json_is_string(name))
        apply(way, hx_schema_keep(way->compiler, json_pack("{s[O]}", "required", name)), NO_PARENT);
}

static void check_exclusive(expansion *way, const json_t *schema, const json_t *branches)
{
    hx_schema_compiler *compiler = way->compiler;
    for (size_t i = 0; i < json_array_size(branches); i++) {
        for (size_t other = 0; other < i && compiler->budget->status == HX_OK; other++) {
            hx_schemas both = {2, {json_array_get(branches, other), json_array_get(branches, i)}};
            if (may_fit(compiler, &way->applied, &both, 0))
                HX_REFUSE(compiler, schema, HX_UNSUPPORTED,
                          "\"oneOf\" cannot be enforced, since a value might fit both branch %zu and branch %zu; use "
                          "\"anyOf\", or require a property with a different \"const\" in each",
                          other, i);
        }
    }
}

/* What a visitor may read of a schema. */
static size_t size_of(const json_t *schema)
{
    return json_object_size(schema) + json_array_size(json_object_get(schema, "enum")) +
           json_array_size(json_object_get(schema, "required")) + json_array_size(json_object_get(schema, "type"));
}

static void visit_applied(expansion *way)
{
    hx_schemas alternative = {0};
    HX_EACH_SCHEMA (each, &way->applied) {
        if (json_is_false(*each))
            return;
        if (hx_schema_has_limits(*each))
            hx_schemas_add(way->compiler, &alternative, *each);
        hx_budget_spend(way->compiler->budget, 64 + 4 * size_of(*each));
    }
    if (hx_budget_spend(way->compiler->budget, 64))
        way->visit(way->compiler, &alternative, way->context);
}

/* `choice` counts through each schema's choosers. */
static void expand(expansion *way, size_t choice)
{
    for (; choice < way->applied.count * HX_COUNT(choosers); choice++) {
        size_t owner = choice / HX_COUNT(choosers);
        const json_t *schema = way->applied.items[owner];
        const json_t *branches = json_object_get(schema, choosers[choice % HX_COUNT(choosers)]);
        if (!branches)
            continue;
        /* A proof is about what validators take, and they ignore a discriminator. */
        if (!way->is_proof)
            require_discriminator(way, schema);
        if (choice % HX_COUNT(choosers) && !way->is_proof && !way->compiler->source->is_lenient)
            check_exclusive(way, schema, branches);
        size_t count = way->applied.count;
        for (size_t i = 0; i < json_array_size(branches) && way->compiler->budget->status == HX_OK; i++) {
            apply(way, json_array_get(branches, i), owner);
            expand(way, choice + 1);
            way->applied.count = count;
        }
        return;
    }
    visit_applied(way);
}

void hx_schemas_each_alternative(hx_schema_compiler *compiler, const hx_schemas *schemas, hx_alternative_visitor *visit,
                                 void *context)
{
    expansion way = {compiler, .visit = visit, context};
    HX_EACH_SCHEMA (each, schemas)
        apply(&way, *each, NO_PARENT);
    expand(&way, 0);
}
