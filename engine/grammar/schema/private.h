/* What the steps of the schema compiler share.
 *
 * A value must fit a list of schemas at once. alternatives.c resolves the keywords that combine schemas, which leaves
 * one or more lists whose own keywords all hold. scalars.c and containers.c make the rules for such a list, and the
 * latter asks schema.c for the rules of further lists, one for each item or member. */
#ifndef HX_ENGINE_GRAMMAR_SCHEMA_PRIVATE_H
#define HX_ENGINE_GRAMMAR_SCHEMA_PRIVATE_H

#include "engine/grammar/automata/numbers.h"
#include "engine/grammar/rules/spelling.h"
#include "engine/grammar/schema/schema.h"

enum { HX_MAX_COMBINED = 64 };

typedef struct hx_schemas {
    size_t count;
    const json_t *items[HX_MAX_COMBINED];
} hx_schemas;

#define HX_EACH_SCHEMA(each, schemas)                                                                                  \
    for (const json_t *const *(each) = (schemas)->items; (each) < (schemas)->items + (schemas)->count; (each)++)

typedef enum hx_json_kind {
    HX_KIND_NULL = 1,
    HX_KIND_BOOLEAN = 2,
    HX_KIND_INTEGER = 4,
    HX_KIND_FRACTION = 8,
    HX_KIND_STRING = 16,
    HX_KIND_ARRAY = 32,
    HX_KIND_OBJECT = 64,
    HX_KIND_NUMBER = HX_KIND_INTEGER | HX_KIND_FRACTION,
    HX_KIND_ANY = 127
} hx_json_kind;

typedef enum hx_value_form {
    HX_FORM_JSON,
    HX_FORM_LITERAL, /* JSON, or one of Python's constants */
    HX_FORM_GEMMA,
    HX_FORM_RAW,      /* a string, and then the rest of its argument's pattern */
    HX_FORM_ARGUMENTS /* an object, as the patterns of its members */
} hx_value_form;

/* How a value is written, and which kinds of it are. */
typedef struct hx_value_shape {
    hx_value_form form;
    uint16_t kinds;
    uint16_t rivals; /* the kinds that a raw string must not look like */
} hx_value_shape;

typedef struct hx_schema_compiler {
    hx_grammar *grammar;
    hx_budget *budget; /* the grammar's */
    const hx_schema_source *source;
    hx_interner rules;     /* by shape and schemas; the value is the node */
    json_t *made;          /* an array that owns the schemas that the compiler made */
    const json_t *culprit; /* the schema that an error is about */
} hx_schema_compiler;

#define HX_REFUSE(compiler, schema, failure, ...)                                                                      \
    ((compiler)->culprit = (compiler)->budget->status == HX_OK ? (schema) : (compiler)->culprit,                       \
     HX_GIVE_UP((compiler)->budget, failure, __VA_ARGS__))

/* Where a rule is built. */
typedef struct hx_rule_site {
    hx_value_shape shape;
    uint32_t from, next;
} hx_rule_site;

/* ---- schema.c */

/* The rule is built later. */
uint32_t hx_schema_rule(hx_schema_compiler *compiler, const hx_schemas *schemas, hx_value_shape shape);
/* Takes over a schema that was just made, or the NULL of a failed allocation, and keeps it until the end. */
const json_t *hx_schema_keep(hx_schema_compiler *compiler, json_t *schema);

/* ---- keywords.c. All but the first take schemas that it has passed. */

/* Refuses the keywords that are malformed or never enforced. */
void hx_schema_check(hx_schema_compiler *compiler, const json_t *schema);
/* Whether any of its own keywords limits a value. */
bool hx_schema_has_limits(const json_t *schema);
/* Passes over NULL and a schema that is there already. */
void hx_schemas_add(hx_schema_compiler *compiler, hx_schemas *schemas, const json_t *schema);
/* The schema that a "$ref" names, or NULL after a failure. */
const json_t *hx_schema_resolve(hx_schema_compiler *compiler, const json_t *schema);
uint32_t hx_json_kind_of(const json_t *value);
uint32_t hx_schemas_kinds(const hx_schemas *schemas);
/* The strictest value of a keyword such as minItems, or 0; and of one such as maxItems, or HX_NO_LIMIT. */
uint32_t hx_schemas_least(const hx_schemas *schemas, const char *name);
uint32_t hx_schemas_most(const hx_schemas *schemas, const char *name);
/* By the bounds alone. */
hx_number_range hx_schemas_range(const hx_schemas *schemas);
long double hx_json_number(const json_t *value);
/* What the member of that name must fit, by "properties" and "additionalProperties". */
hx_schemas hx_schemas_member(hx_schema_compiler *compiler, const hx_schemas *schemas, hx_text name);
/* The values that every "enum" and "const" has, as an array that the compiler keeps. NULL if there are none of those.
 * Unless `exactly`, it may have more arrays and objects than that. */
const json_t *hx_schemas_values(hx_schema_compiler *compiler, const hx_schemas *schemas, bool exactly);

/* ---- alternatives.c */

typedef void hx_alternative_visitor(hx_schema_compiler *compiler, const hx_schemas *alternative, void *context);
void hx_schemas_each_alternative(hx_schema_compiler *compiler, const hx_schemas *schemas, hx_alternative_visitor *visit,
                                 void *context);

/* ---- scalars.c and containers.c, for an alternative */

/* `values` is as hx_schemas_values gives them. */
hx_dfa hx_schemas_strings(hx_schema_compiler *compiler, const hx_schemas *schemas, const json_t *values,
                          uint32_t *max_length_out);
/* Takes over the automaton, and gives a rule. */
uint32_t hx_schema_spell_string(hx_schema_compiler *compiler, hx_dfa strings, uint32_t max_length,
                                hx_value_shape shape);
/* Adds the alternative's values that are neither arrays nor objects. */
void hx_schema_add_scalars(hx_schema_compiler *compiler, const hx_schemas *schemas, const json_t *values,
                           hx_rule_site site);
/* Each gives a node from which such a value leads to `next`. */
uint32_t hx_schema_array(hx_schema_compiler *compiler, const hx_schemas *schemas, hx_value_form form, uint32_t next);
uint32_t hx_schema_object(hx_schema_compiler *compiler, const hx_schemas *schemas, hx_value_form form, uint32_t next);

/* ---- arguments.c */

/* One argument, by its syntax's pattern. `key` is the rule for its name, which is `name` unless that is empty. */
uint32_t hx_schema_argument(hx_schema_compiler *compiler, uint32_t key, hx_text name, const hx_schemas *value,
                            uint32_t next);

#endif
