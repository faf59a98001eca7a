/* Filters, tests, methods and global functions: one way to describe, find and call them all. */
#ifndef HX_ENGINE_TEXT_JINJA_BUILTIN_H
#define HX_ENGINE_TEXT_JINJA_BUILTIN_H

#include "engine/text/jinja/value.h"

enum { JJ_MAX_PARAMETERS = 4 };

typedef struct jj_arguments {
    jj_items positional;
    jj_items keywords; /* names and values */
} jj_arguments;

typedef struct jj_call {
    jj_render *render;
    jj_value subject;                  /* what is filtered or tested, or a method's receiver */
    jj_value given[JJ_MAX_PARAMETERS]; /* in the order of `parameters`; absent if left out */
    jj_arguments arguments;
    int variant;
} jj_call;

/* Tables end with one that has no name. */
typedef struct jj_builtin {
    const char *name;
    jj_value (*apply)(const jj_call *call);
    const char
        *parameters; /* names with spaces between, ! before those it needs; NULL if it reads `arguments` itself */
    int variant;     /* for a function that serves several names */
} jj_builtin;

extern const jj_builtin jj_string_methods[], jj_string_filters[], jj_sequence_filters[], jj_value_filters[];
extern const jj_builtin jj_tests[], jj_functions[], jj_dict_methods[], jj_loop_methods[];

/* NULL if there is none. */
const jj_builtin *jj_find_filter(jj_render *render, hx_text name);
const jj_builtin *jj_find_test(jj_render *render, hx_text name);
const jj_builtin *jj_find_function(jj_render *render, hx_text name);
const jj_builtin *jj_find_method(jj_render *render, jj_kind kind, hx_text name);
/* Fails, with the name, if a filter or test was not found. */
const jj_builtin *jj_implemented(jj_render *render, const jj_builtin *found, hx_text name);

jj_value jj_apply(jj_render *render, const jj_builtin *builtin, jj_value subject, jj_arguments arguments);

/* By its position, or else its name. Absent if it was not given. */
jj_value jj_argument(jj_render *render, jj_arguments arguments, size_t position, hx_text name);
void jj_check_all_used(jj_render *render, jj_arguments arguments, size_t used, hx_text callee);

/* format.c */
jj_value jj_format_method(const jj_call *call);
jj_value jj_format_filter(const jj_call *call);

#endif
