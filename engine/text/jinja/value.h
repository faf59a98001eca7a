/* The Python values that a template handles, and what the language does with them. All but namespaces, generators and
 * loops are immutable, so a value borrows freely from the template, the caller's JSON and other values. */
#ifndef HX_ENGINE_TEXT_JINJA_VALUE_H
#define HX_ENGINE_TEXT_JINJA_VALUE_H

#include "engine/text/jinja/render.h"

typedef enum jj_kind {
    JJ_ABSENT, /* an argument that was not given; never seen by a template */
    JJ_UNDEFINED,
    JJ_NONE,
    JJ_BOOL,
    JJ_INT,
    JJ_FLOAT,
    JJ_STRING,
    JJ_LIST,
    JJ_TUPLE,
    JJ_VIEW, /* a range, or a dict's keys, values or items */
    JJ_DICT,
    JJ_GENERATOR, /* from filters such as map: always true, without a length, and empty once read */
    JJ_NAMESPACE,
    JJ_LOOP,
    JJ_MACRO,
    JJ_BUILTIN
} jj_kind;

typedef struct jj_value jj_value;

typedef struct jj_items {
    const jj_value *at;
    size_t count;
} jj_items;

struct jj_value {
    jj_kind kind;
    bool markup; /* a string marked safe, which escapes what is added to it */
    union {
        int64_t integer; /* and a bool */
        double real;
        hx_text text;   /* valid UTF-8; for an undefined value, the name that was missing */
        jj_items items; /* a dict's alternate between key and value */
        jj_items *unread;
        struct jj_loop *loop;
        struct {
            const struct jj_node *macro;
            struct jj_scope *scope;
        };
        struct {
            const struct jj_builtin *builtin;
            const jj_value *receiver;
        };
    };
    /* A namespace's keys and values. For a sum, where it lies, so that adding to it again need not copy it. */
    jj_buffer *buffer;
};

#define JJ_NONE_VALUE ((jj_value){.kind = JJ_NONE})

static inline jj_value jj_undefined(hx_text name)
{
    return (jj_value){.kind = JJ_UNDEFINED, .text = name};
}

static inline jj_value jj_bool(bool truth)
{
    return (jj_value){.kind = JJ_BOOL, .integer = truth};
}

static inline jj_value jj_int(int64_t integer)
{
    return (jj_value){.kind = JJ_INT, .integer = integer};
}

static inline jj_value jj_float(double real)
{
    return (jj_value){.kind = JJ_FLOAT, .real = real};
}

static inline jj_value jj_string(hx_text text)
{
    return (jj_value){.kind = JJ_STRING, .text = text};
}

static inline jj_items jj_pile_items(const jj_buffer *buffer)
{
    return (jj_items){buffer->bytes, buffer->size / sizeof(jj_value)};
}

static inline bool jj_is_integer(jj_value value)
{
    return value.kind == JJ_BOOL || value.kind == JJ_INT;
}

static inline bool jj_is_number(jj_value value)
{
    return jj_is_integer(value) || value.kind == JJ_FLOAT;
}

static inline bool jj_is_sequence(jj_value value)
{
    return value.kind >= JJ_LIST && value.kind <= JJ_VIEW;
}

/* Neither left out nor none. */
static inline bool jj_is_given(jj_value value)
{
    return value.kind != JJ_ABSENT && value.kind != JJ_NONE;
}

/* value.c */

jj_value jj_collection(jj_render *render, jj_kind kind, jj_items items);
jj_value jj_from_json(jj_render *render, const json_t *json);
void jj_push(jj_render *render, jj_buffer *buffer, jj_value value);
/* These two take alternating keys and values. The first gives an absent value if there is no such key. */
jj_value jj_find(jj_render *render, jj_items pairs, jj_value key);
void jj_put(jj_render *render, jj_buffer *pairs, jj_value key, jj_value value);

const char *jj_type_name(jj_value value);
/* Fails with "`wanted` is needed, not ...", or with the name of what is undefined. */
_Noreturn void jj_wrong_type(jj_render *render, const char *wanted, jj_value value);
hx_text jj_need_text(jj_render *render, jj_value value);
int64_t jj_need_integer(jj_render *render, jj_value value);
double jj_need_real(jj_render *render, jj_value value);

bool jj_truth(jj_value value);
bool jj_equal(jj_render *render, jj_value left, jj_value right);
bool jj_less(jj_render *render, jj_value left, jj_value right);
size_t jj_length(jj_render *render, jj_value value);
/* What a loop over the value sees. */
jj_items jj_iterate(jj_render *render, jj_value value);
/* A dict's (key, value) tuples. */
jj_items jj_entries(jj_render *render, jj_value dict);
/* Stable. `keys` has one for each item. */
jj_items jj_sort(jj_render *render, jj_items items, const jj_value *keys, bool reverse);

/* operators.c */

typedef enum jj_operator {
    JJ_ADD,
    JJ_SUBTRACT,
    JJ_MULTIPLY,
    JJ_DIVIDE,
    JJ_FLOOR_DIVIDE,
    JJ_MODULO,
    JJ_POWER,
    JJ_JOIN,
    JJ_EQUAL,
    JJ_UNEQUAL,
    JJ_LESS,
    JJ_AT_MOST,
    JJ_GREATER,
    JJ_AT_LEAST,
    JJ_IN,
    JJ_NOT_IN
} jj_operator;

jj_value jj_operate(jj_render *render, jj_operator operation, jj_value left, jj_value right);
jj_value jj_negate(jj_render *render, jj_value value);

/* access.c. As in Jinja, x.name tries a method before a key, and x[key] a key before a method. */

jj_value jj_attribute(jj_render *render, jj_value value, hx_text name);
jj_value jj_item(jj_render *render, jj_value value, jj_value key);
jj_value jj_slice(jj_render *render, jj_value value, jj_value start, jj_value stop, jj_value step);

/* print.c */

hx_text jj_str(jj_render *render, jj_value value);
hx_text jj_repr(jj_render *render, jj_value value);
/* For HTML, unless it is markup already. */
jj_value jj_escape(jj_render *render, jj_value value);

typedef struct jj_json_style {
    bool indents, ascii, sorted;
    hx_text indent, comma, colon;
} jj_json_style;

hx_text jj_json(jj_render *render, jj_value value, const jj_json_style *style);

/* format.c: Python's `format % values`. */

jj_value jj_percent_format(jj_render *render, hx_text format, jj_value values);

/* strings.c */

typedef enum jj_sides { JJ_LEFT = 1, JJ_RIGHT = 2, JJ_BOTH = 3 } jj_sides;

/* Python's white space. */
bool jj_is_space(int32_t character);
hx_text jj_strip_space(jj_render *render, hx_text text, jj_sides sides);
hx_text jj_lower(jj_render *render, hx_text text);
/* The byte where `part` first starts, or SIZE_MAX. */
size_t jj_search(jj_render *render, hx_text text, hx_text part);

#endif
