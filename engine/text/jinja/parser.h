/* Builds a template's syntax tree from its tokens, by recursive descent. */
#ifndef HX_ENGINE_TEXT_JINJA_PARSER_H
#define HX_ENGINE_TEXT_JINJA_PARSER_H

#include "engine/text/jinja/lexer.h"

/* The comments say what a node's fields hold. `a`, `b` and `c` are single nodes; the others are lists. */
typedef enum jj_node_kind {
    JJ_NODE_CONSTANT,   /* value */
    JJ_NODE_VARIABLE,   /* name */
    JJ_NODE_COLLECTION, /* of the kind of `value`, from `list` */
    JJ_NODE_ATTRIBUTE,  /* a.name */
    JJ_NODE_ITEM,       /* a[b] */
    JJ_NODE_SLICE,      /* a[the three of `list`] */
    JJ_NODE_CALL,       /* a(list) */
    JJ_NODE_KEYWORD,    /* name=a, as an argument or a parameter */
    JJ_NODE_UNPACK,     /* *a if `value` is a list, or **a, as an argument */
    JJ_NODE_FILTER,     /* a|name(list) or a is name(list), through `builtin` */
    JJ_NODE_NOT,        /* not a */
    JJ_NODE_NEGATE,     /* -a */
    JJ_NODE_AND,        /* a and b */
    JJ_NODE_OR,         /* a or b */
    JJ_NODE_OPERATE,    /* a `operation` b */
    JJ_NODE_COMPARE,    /* a, then each of `list` with its `operation` and `b` */
    JJ_NODE_CHOICE,     /* a if b else c */
    JJ_NODE_CAPTURE,    /* the text that `body` writes */
    /* Statements */
    JJ_NODE_PRINT, /* a */
    JJ_NODE_IF,    /* the `body` of the first of `list` whose `a` holds or is NULL */
    JJ_NODE_FOR,   /* for a in b if c: body, else list */
    JJ_NODE_SET,   /* a = b */
    JJ_NODE_MACRO, /* name(list): body */
    JJ_NODE_BREAK,
    JJ_NODE_CONTINUE
} jj_node_kind;

typedef struct jj_node {
    jj_node_kind kind;
    unsigned line;
    jj_operator operation;
    hx_text name;
    jj_value value;
    const struct jj_builtin *builtin; /* NULL if it is not implemented, which matters only once it is reached */
    struct jj_node *a, *b, *c, *list, *body, *next;
} jj_node;

typedef struct jj_parser {
    jj_render *render;
    const jj_token *token;
    bool in_loop;
    jj_buffer variables; /* an hx_text for each mention */
} jj_parser;

/* parse_statement.c: the whole template. */
jj_node *jj_parse(jj_parser *p);

/* parse_expression.c */

jj_node *jj_new_node(jj_parser *p, jj_node_kind kind, jj_node *a);
/* Whether the next token is this name or symbol. The second also takes it, and the third insists. */
bool jj_next_is(const jj_parser *p, const char *text);
bool jj_accept(jj_parser *p, const char *text);
void jj_expect(jj_parser *p, const char *text);
hx_text jj_expect_name(jj_parser *p);

typedef jj_node *jj_rule(jj_parser *p);
jj_rule jj_parse_expression;
/* Stops at an `if`. */
jj_rule jj_parse_condition;
/* One item, or several with commas. */
jj_node *jj_parse_tuple(jj_parser *p, jj_rule *item);
/* From a filter's name on. */
jj_node *jj_parse_filter(jj_parser *p, jj_node *subject);
/* After an opening bracket: items with commas, and `closer`. An item may be a list of nodes. */
jj_node *jj_parse_list(jj_parser *p, jj_rule *item, const char *closer);

#endif
