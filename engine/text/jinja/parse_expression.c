#include "engine/text/jinja/builtin.h"
#include "engine/text/jinja/parser.h"

#include "base/arith.h"

/* From the loosest to the tightest. Unlike Python's, Jinja's ** groups to the left. */
typedef enum level { COMPARISON, SUM, JOIN, PRODUCT, POWER, UNARY } level;

static const struct {
    const char *text;
    level level;
} OPERATORS[] = {[JJ_ADD] = {"+", SUM},
                 [JJ_SUBTRACT] = {"-", SUM},
                 [JJ_MULTIPLY] = {"*", PRODUCT},
                 [JJ_DIVIDE] = {"/", PRODUCT},
                 [JJ_FLOOR_DIVIDE] = {"//", PRODUCT},
                 [JJ_MODULO] = {"%", PRODUCT},
                 [JJ_POWER] = {"**", POWER},
                 [JJ_JOIN] = {"~", JOIN},
                 [JJ_EQUAL] = {"==", COMPARISON},
                 [JJ_UNEQUAL] = {"!=", COMPARISON},
                 [JJ_LESS] = {"<", COMPARISON},
                 [JJ_AT_MOST] = {"<=", COMPARISON},
                 [JJ_GREATER] = {">", COMPARISON},
                 [JJ_AT_LEAST] = {">=", COMPARISON},
                 [JJ_IN] = {"in", COMPARISON},
                 [JJ_NOT_IN] = {"not", COMPARISON}};

jj_node *jj_new_node(jj_parser *p, jj_node_kind kind, jj_node *a)
{
    jj_node *node = jj_allocate(p->render, sizeof *node);
    *node = (jj_node){.kind = kind, .line = p->render->line, .a = a};
    return node;
}

static const jj_token *advance(jj_parser *p)
{
    p->render->line = p->token->line;
    return p->token++;
}

static _Noreturn void unexpected(jj_parser *p, const char *wanted)
{
    p->render->line = p->token->line;
    JJ_FAIL(p->render, "expected %s, not %.*s", wanted, JJ_SHOW(p->token->text));
}

bool jj_next_is(const jj_parser *p, const char *text)
{
    return (p->token->kind == JJ_TOKEN_NAME || p->token->kind == JJ_TOKEN_SYMBOL) && hx_text_is(p->token->text, text);
}

bool jj_accept(jj_parser *p, const char *text)
{
    return jj_next_is(p, text) && advance(p);
}

void jj_expect(jj_parser *p, const char *text)
{
    if (!jj_accept(p, text))
        unexpected(p, text);
}

hx_text jj_expect_name(jj_parser *p)
{
    if (p->token->kind != JJ_TOKEN_NAME)
        unexpected(p, "a name");
    return advance(p)->text;
}

static jj_node *constant(jj_parser *p, jj_value value)
{
    jj_node *node = jj_new_node(p, JJ_NODE_CONSTANT, NULL);
    node->value = value;
    return node;
}

static jj_node *collection(jj_parser *p, jj_kind kind, jj_node *list)
{
    jj_node *node = jj_new_node(p, JJ_NODE_COLLECTION, NULL);
    node->value.kind = kind;
    node->list = list;
    return node;
}

jj_node *jj_parse_list(jj_parser *p, jj_rule *item, const char *closer)
{
    jj_node *first = NULL, **end = &first;
    while (!jj_next_is(p, closer)) {
        for (*end = item(p); *end;)
            end = &(*end)->next;
        if (!jj_accept(p, ","))
            break;
    }
    jj_expect(p, closer);
    return first;
}

jj_node *jj_parse_tuple(jj_parser *p, jj_rule *item)
{
    jj_node *first = item(p), *last = first;
    if (!jj_next_is(p, ","))
        return first;
    while (jj_accept(p, ",") && !jj_next_is(p, ")") && !jj_next_is(p, "}}") && !jj_next_is(p, "%}"))
        last = last->next = item(p);
    return collection(p, JJ_TUPLE, first);
}

static jj_node *parse_entry(jj_parser *p)
{
    jj_node *key = jj_parse_expression(p);
    jj_expect(p, ":");
    key->next = jj_parse_expression(p);
    return key;
}

static jj_node *parse_argument(jj_parser *p)
{
    jj_kind unpacked = jj_accept(p, "*") ? JJ_LIST : jj_accept(p, "**") ? JJ_DICT : JJ_ABSENT;
    if (unpacked) {
        jj_node *node = jj_new_node(p, JJ_NODE_UNPACK, jj_parse_expression(p));
        node->value.kind = unpacked;
        return node;
    }
    if (p->token->kind != JJ_TOKEN_NAME || !hx_text_is(p->token[1].text, "="))
        return jj_parse_expression(p);
    jj_node *node = jj_new_node(p, JJ_NODE_KEYWORD, NULL);
    node->name = jj_expect_name(p);
    jj_expect(p, "=");
    node->a = jj_parse_expression(p);
    return node;
}

static jj_node *parse_literal(jj_parser *p)
{
    jj_value value = advance(p)->literal;
    while (value.kind == JJ_STRING && p->token->kind == JJ_TOKEN_LITERAL && p->token->literal.kind == JJ_STRING)
        value = jj_operate(p->render, JJ_ADD, value, advance(p)->literal);
    value.buffer = NULL; /* renderings share the template, so none may extend it */
    return constant(p, value);
}

static jj_node *parse_primary(jj_parser *p)
{
    if (p->token->kind == JJ_TOKEN_LITERAL)
        return parse_literal(p);
    if (jj_accept(p, "true") || jj_accept(p, "True"))
        return constant(p, jj_bool(true));
    if (jj_accept(p, "false") || jj_accept(p, "False"))
        return constant(p, jj_bool(false));
    if (jj_accept(p, "none") || jj_accept(p, "None"))
        return constant(p, JJ_NONE_VALUE);
    if (jj_accept(p, "["))
        return collection(p, JJ_LIST, jj_parse_list(p, jj_parse_expression, "]"));
    if (jj_accept(p, "{"))
        return collection(p, JJ_DICT, jj_parse_list(p, parse_entry, "}"));
    if (jj_accept(p, "(")) {
        jj_node *inner = jj_next_is(p, ")") ? collection(p, JJ_TUPLE, NULL) : jj_parse_tuple(p, jj_parse_expression);
        jj_expect(p, ")");
        return inner;
    }
    if (p->token->kind != JJ_TOKEN_NAME)
        unexpected(p, "an expression");
    hx_text name = jj_expect_name(p);
    jj_append(p->render, &p->variables, &name, sizeof name);
    jj_node *node = jj_new_node(p, JJ_NODE_VARIABLE, NULL);
    node->name = name;
    return node;
}

static jj_node *parse_bound(jj_parser *p)
{
    return jj_next_is(p, ":") || jj_next_is(p, "]") ? constant(p, JJ_NONE_VALUE) : jj_parse_expression(p);
}

static jj_node *parse_subscript(jj_parser *p, jj_node *subject)
{
    jj_node *node = jj_new_node(p, JJ_NODE_ITEM, subject);
    jj_node *first = jj_next_is(p, ":") ? parse_bound(p) : jj_parse_expression(p);
    if (jj_accept(p, ":")) {
        node->kind = JJ_NODE_SLICE;
        node->list = first;
        first->next = parse_bound(p);
        first->next->next = jj_accept(p, ":") ? parse_bound(p) : constant(p, JJ_NONE_VALUE);
    } else {
        node->b = first;
    }
    jj_expect(p, "]");
    return node;
}

static jj_node *parse_postfix(jj_parser *p)
{
    for (jj_node *node = parse_primary(p);;) {
        if (jj_accept(p, "[")) {
            node = parse_subscript(p, node);
        } else if (jj_accept(p, "(")) {
            node = jj_new_node(p, JJ_NODE_CALL, node);
            node->list = jj_parse_list(p, parse_argument, ")");
        } else if (!jj_accept(p, ".")) {
            return node;
        } else if (p->token->literal.kind == JJ_INT) {
            node = jj_new_node(p, JJ_NODE_ITEM, node);
            node->b = parse_literal(p);
        } else {
            node = jj_new_node(p, JJ_NODE_ATTRIBUTE, node);
            node->name = jj_expect_name(p);
        }
    }
}

static jj_node *parse_application(jj_parser *p, jj_node *subject, const jj_builtin *(*find)(jj_render *, hx_text))
{
    jj_node *node = jj_new_node(p, JJ_NODE_FILTER, subject);
    node->name = jj_expect_name(p);
    node->builtin = find(p->render, node->name);
    if (jj_accept(p, "("))
        node->list = jj_parse_list(p, parse_argument, ")");
    return node;
}

jj_node *jj_parse_filter(jj_parser *p, jj_node *subject)
{
    return parse_application(p, subject, jj_find_filter);
}

static jj_node *parse_test(jj_parser *p, jj_node *subject)
{
    bool negated = jj_accept(p, "not");
    jj_node *node = parse_application(p, subject, jj_find_test);
    bool argument_follows = p->token->kind == JJ_TOKEN_NAME
                                ? !jj_next_is(p, "else") && !jj_next_is(p, "or") && !jj_next_is(p, "and")
                                : p->token->kind == JJ_TOKEN_LITERAL || jj_next_is(p, "[") || jj_next_is(p, "{");
    if (argument_follows && p->token[-1].kind == JJ_TOKEN_NAME)
        node->list = parse_postfix(p);
    return negated ? jj_new_node(p, JJ_NODE_NOT, node) : node;
}

static jj_node *parse_signed(jj_parser *p)
{
    jj_enter(p->render);
    jj_node *node = NULL;
    if (jj_accept(p, "-"))
        node = jj_new_node(p, JJ_NODE_NEGATE, parse_signed(p));
    else if (jj_accept(p, "+"))
        node = jj_new_node(p, JJ_NODE_NEGATE, jj_new_node(p, JJ_NODE_NEGATE, parse_signed(p)));
    else
        node = parse_postfix(p);
    jj_leave(p->render);
    return node;
}

static jj_node *parse_filtered(jj_parser *p)
{
    for (jj_node *node = parse_signed(p);;) {
        if (jj_accept(p, "|"))
            node = jj_parse_filter(p, node);
        else if (jj_accept(p, "is"))
            node = parse_test(p, node);
        else
            return node;
    }
}

static jj_node *parse_level(jj_parser *p, level wanted);

/* An operator of this level and what is on its right, or NULL. */
static jj_node *parse_operation(jj_parser *p, level wanted)
{
    for (jj_operator operation = 0; operation < HX_COUNT(OPERATORS); operation++) {
        if (OPERATORS[operation].level != wanted || !jj_accept(p, OPERATORS[operation].text))
            continue;
        if (operation == JJ_NOT_IN)
            jj_expect(p, "in");
        jj_node *node = jj_new_node(p, JJ_NODE_OPERATE, NULL);
        node->operation = operation;
        node->b = parse_level(p, wanted + 1);
        return node;
    }
    return NULL;
}

static jj_node *parse_level(jj_parser *p, level wanted)
{
    if (wanted == UNARY)
        return parse_filtered(p);
    jj_node *left = parse_level(p, wanted + 1);
    for (jj_node *node; (node = parse_operation(p, wanted)); left = node)
        node->a = left;
    return left;
}

static jj_node *parse_comparison(jj_parser *p)
{
    jj_node *left = parse_level(p, SUM), *first = parse_operation(p, COMPARISON);
    if (!first)
        return left;
    for (jj_node *last = first; last; last = last->next)
        last->next = parse_operation(p, COMPARISON);
    jj_node *node = jj_new_node(p, JJ_NODE_COMPARE, left);
    node->list = first;
    return node;
}

static jj_node *parse_not(jj_parser *p)
{
    jj_enter(p->render);
    jj_node *node = jj_accept(p, "not") ? jj_new_node(p, JJ_NODE_NOT, parse_not(p)) : parse_comparison(p);
    jj_leave(p->render);
    return node;
}

static jj_node *parse_logic(jj_parser *p, const char *word, jj_node_kind kind, jj_rule *operand)
{
    jj_node *node = operand(p);
    while (jj_accept(p, word)) {
        node = jj_new_node(p, kind, node);
        node->b = operand(p);
    }
    return node;
}

static jj_node *parse_and(jj_parser *p)
{
    return parse_logic(p, "and", JJ_NODE_AND, parse_not);
}

jj_node *jj_parse_condition(jj_parser *p)
{
    return parse_logic(p, "or", JJ_NODE_OR, parse_and);
}

jj_node *jj_parse_expression(jj_parser *p)
{
    jj_enter(p->render);
    jj_node *node = jj_parse_condition(p);
    while (jj_accept(p, "if")) {
        node = jj_new_node(p, JJ_NODE_CHOICE, node);
        node->b = jj_parse_condition(p);
        node->c = jj_accept(p, "else") ? jj_parse_expression(p) : constant(p, jj_undefined(hx_text_from("else")));
    }
    jj_leave(p->render);
    return node;
}
