/* Walks a syntax tree: expressions in evaluate.c, statements and loops in execute.c. */
#ifndef HX_ENGINE_TEXT_JINJA_EVALUATE_H
#define HX_ENGINE_TEXT_JINJA_EVALUATE_H

#include "engine/text/jinja/builtin.h"
#include "engine/text/jinja/parser.h"

/* The template has one, and so has each turn of a loop, call of a macro and captured block. An `if` has none. */
typedef struct jj_scope {
    struct jj_scope *outer;
    jj_buffer variables; /* names and values */
} jj_scope;

jj_scope *jj_new_scope(jj_render *render, jj_scope *outer);
jj_value jj_evaluate(jj_render *render, jj_scope *scope, const jj_node *node);
/* Runs statements, and returns what they write. */
hx_text jj_capture(jj_render *render, jj_scope *scope, const jj_node *body);
/* Absent if a loop has no such attribute. */
jj_value jj_loop_attribute(jj_render *render, struct jj_loop *loop, hx_text name);

#endif
