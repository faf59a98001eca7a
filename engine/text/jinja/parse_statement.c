/* Each statement's rule starts after its keyword, and leaves the last %} to its caller. */
#include "engine/text/jinja/parser.h"

#include "base/arith.h"

static jj_node *parse_statements(jj_parser *p);

/* From the end of a tag to just inside the next one that starts no statement. */
static jj_node *parse_body(jj_parser *p, const char *closer)
{
    jj_accept(p, ":");
    jj_expect(p, "%}");
    unsigned line = p->render->line;
    jj_enter(p->render);
    jj_node *body = parse_statements(p);
    jj_leave(p->render);
    if (p->token->kind == JJ_TOKEN_END) {
        p->render->line = line;
        JJ_FAIL(p->render, "this block lacks its %s", closer);
    }
    return body;
}

/* A body that no break or continue may leave. */
static jj_node *parse_capture(jj_parser *p, jj_node *node, const char *closer)
{
    bool in_loop = p->in_loop;
    p->in_loop = false;
    node->body = parse_body(p, closer);
    p->in_loop = in_loop;
    jj_expect(p, closer);
    return node;
}

static jj_node *parse_if(jj_parser *p)
{
    jj_node *node = jj_new_node(p, JJ_NODE_IF, NULL), **end = &node->list;
    for (bool last = false; !last; end = &(*end)->next) {
        last = node->list && !jj_accept(p, "elif");
        if (last && !jj_accept(p, "else"))
            break;
        *end = jj_new_node(p, JJ_NODE_IF, last ? NULL : jj_parse_tuple(p, jj_parse_condition));
        (*end)->body = parse_body(p, "endif");
    }
    jj_expect(p, "endif");
    return node;
}

static jj_node *parse_target(jj_parser *p)
{
    jj_node *node = jj_new_node(p, JJ_NODE_VARIABLE, NULL);
    if (jj_accept(p, "(")) {
        jj_enter(p->render);
        node = jj_parse_tuple(p, parse_target);
        jj_leave(p->render);
        jj_expect(p, ")");
        return node;
    }
    node->name = jj_expect_name(p);
    if (jj_accept(p, ".")) {
        node = jj_new_node(p, JJ_NODE_ATTRIBUTE, node);
        node->name = jj_expect_name(p);
    }
    return node;
}

static jj_node *parse_for(jj_parser *p)
{
    jj_node *node = jj_new_node(p, JJ_NODE_FOR, jj_parse_tuple(p, parse_target));
    jj_expect(p, "in");
    node->b = jj_parse_tuple(p, jj_parse_condition);
    node->c = jj_accept(p, "if") ? jj_parse_expression(p) : NULL;
    if (jj_accept(p, "recursive"))
        JJ_LACKS(p->render, "a recursive loop");
    bool in_loop = p->in_loop;
    p->in_loop = true;
    node->body = parse_body(p, "endfor");
    p->in_loop = in_loop;
    node->list = jj_accept(p, "else") ? parse_body(p, "endfor") : NULL;
    jj_expect(p, "endfor");
    return node;
}

static jj_node *parse_filtered_capture(jj_parser *p, bool filter_first, const char *closer)
{
    jj_node *capture = jj_new_node(p, JJ_NODE_CAPTURE, NULL);
    jj_node *node = filter_first ? jj_parse_filter(p, capture) : capture;
    while (jj_accept(p, "|"))
        node = jj_parse_filter(p, node);
    parse_capture(p, capture, closer);
    return node;
}

static jj_node *parse_set(jj_parser *p)
{
    jj_node *node = jj_new_node(p, JJ_NODE_SET, jj_parse_tuple(p, parse_target));
    node->b = jj_accept(p, "=") ? jj_parse_tuple(p, jj_parse_expression) : parse_filtered_capture(p, false, "endset");
    return node;
}

static jj_node *parse_filter_block(jj_parser *p)
{
    return jj_new_node(p, JJ_NODE_PRINT, parse_filtered_capture(p, true, "endfilter"));
}

/* transformers marks the assistant's words with this, for training. */
static jj_node *parse_generation(jj_parser *p)
{
    return jj_new_node(p, JJ_NODE_PRINT, parse_capture(p, jj_new_node(p, JJ_NODE_CAPTURE, NULL), "endgeneration"));
}

static jj_node *parse_parameter(jj_parser *p)
{
    jj_node *node = jj_new_node(p, JJ_NODE_KEYWORD, NULL);
    node->name = jj_expect_name(p);
    node->a = jj_accept(p, "=") ? jj_parse_expression(p) : NULL;
    return node;
}

static jj_node *parse_macro(jj_parser *p)
{
    jj_node *node = jj_new_node(p, JJ_NODE_MACRO, NULL);
    node->name = jj_expect_name(p);
    jj_expect(p, "(");
    node->list = jj_parse_list(p, parse_parameter, ")");
    return parse_capture(p, node, "endmacro");
}

static jj_node *parse_jump(jj_parser *p)
{
    hx_text word = p->token[-1].text;
    if (!p->in_loop)
        JJ_FAIL(p->render, "%.*s must be directly inside a loop", JJ_SHOW(word));
    return jj_new_node(p, hx_text_is(word, "break") ? JJ_NODE_BREAK : JJ_NODE_CONTINUE, NULL);
}

/* NULL at a tag that goes on with an enclosing statement, or ends it. */
static jj_node *parse_tag(jj_parser *p)
{
    static const struct {
        const char *keyword;
        jj_rule *parse;
    } TAGS[] = {{"if", parse_if},
                {"for", parse_for},
                {"set", parse_set},
                {"macro", parse_macro},
                {"filter", parse_filter_block},
                {"generation", parse_generation},
                {"break", parse_jump},
                {"continue", parse_jump}};
    for (size_t i = 0; i < HX_COUNT(TAGS); i++) {
        if (jj_accept(p, TAGS[i].keyword)) {
            jj_node *node = TAGS[i].parse(p);
            jj_expect(p, "%}");
            return node;
        }
    }
    if (jj_next_is(p, "else") || jj_next_is(p, "elif") || hx_text_starts(p->token->text, hx_text_from("end")))
        return NULL;
    hx_text name = jj_expect_name(p);
    JJ_LACKS(p->render, "the tag '%.*s'", JJ_SHOW(name));
}

static jj_node *parse_statement(jj_parser *p)
{
    if (p->token->kind == JJ_TOKEN_TEXT) {
        p->render->line = p->token->line;
        jj_node *text = jj_new_node(p, JJ_NODE_CONSTANT, NULL);
        text->value = p->token++->literal;
        return jj_new_node(p, JJ_NODE_PRINT, text);
    }
    if (!jj_accept(p, "{{"))
        return jj_accept(p, "{%") ? parse_tag(p) : NULL;
    jj_node *node = jj_new_node(p, JJ_NODE_PRINT, jj_parse_tuple(p, jj_parse_expression));
    jj_expect(p, "}}");
    return node;
}

static jj_node *parse_statements(jj_parser *p)
{
    jj_node *first = parse_statement(p);
    for (jj_node *last = first; last; last = last->next)
        last->next = parse_statement(p);
    return first;
}

jj_node *jj_parse(jj_parser *p)
{
    jj_node *body = parse_statements(p);
    if (p->token->kind != JJ_TOKEN_END)
        JJ_FAIL(p->render, "'%.*s' belongs to no block", JJ_SHOW(p->token->text));
    return body;
}
