#include "engine/text/jinja/evaluate.h"

jj_scope *jj_new_scope(jj_render *render, jj_scope *outer)
{
    jj_scope *scope = jj_allocate(render, sizeof *scope);
    scope->outer = outer;
    return scope;
}

static jj_value look_up(jj_render *render, const jj_scope *scope, hx_text name)
{
    for (; scope; scope = scope->outer) {
        jj_spend(render, 1);
        jj_value value = jj_find(render, jj_pile_items(&scope->variables), jj_string(name));
        if (value.kind)
            return value;
    }
    const jj_builtin *function = jj_find_function(render, name);
    return function ? (jj_value){.kind = JJ_BUILTIN, .builtin = function} : jj_undefined(name);
}

static void unpack(jj_render *render, jj_value value, jj_buffer *positional, jj_buffer *keywords)
{
    jj_items items = positional ? jj_iterate(render, value) : jj_entries(render, value);
    for (size_t i = 0; i < items.count; i++) {
        if (positional)
            jj_push(render, positional, items.at[i]);
        else
            jj_put(render, keywords, items.at[i].items.at[0], items.at[i].items.at[1]);
    }
}

static jj_arguments evaluate_list(jj_render *render, jj_scope *scope, const jj_node *list)
{
    jj_buffer positional = {0}, keywords = {0};
    for (; list; list = list->next) {
        if (list->kind == JJ_NODE_KEYWORD)
            jj_put(render, &keywords, jj_string(list->name), jj_evaluate(render, scope, list->a));
        else if (list->kind == JJ_NODE_UNPACK)
            unpack(render, jj_evaluate(render, scope, list->a), list->value.kind == JJ_LIST ? &positional : NULL,
                   &keywords);
        else
            jj_push(render, &positional, jj_evaluate(render, scope, list));
    }
    return (jj_arguments){jj_pile_items(&positional), jj_pile_items(&keywords)};
}

static jj_value evaluate_collection(jj_render *render, jj_scope *scope, const jj_node *node)
{
    jj_items items = evaluate_list(render, scope, node->list).positional;
    if (node->value.kind != JJ_DICT)
        return jj_collection(render, node->value.kind, items);
    jj_buffer pairs = {0};
    for (size_t i = 0; i < items.count; i += 2)
        jj_put(render, &pairs, items.at[i], items.at[i + 1]);
    return jj_collection(render, JJ_DICT, jj_pile_items(&pairs));
}

static jj_value call_macro(jj_render *render, jj_value callee, jj_arguments arguments)
{
    jj_scope *scope = jj_new_scope(render, callee.scope);
    size_t position = 0, used = 0;
    for (const jj_node *parameter = callee.macro->list; parameter; parameter = parameter->next) {
        jj_value value = jj_argument(render, arguments, position++, parameter->name);
        used += value.kind != JJ_ABSENT;
        if (!value.kind)
            value = parameter->a ? jj_evaluate(render, scope, parameter->a) : jj_undefined(parameter->name);
        jj_put(render, &scope->variables, jj_string(parameter->name), value);
    }
    jj_check_all_used(render, arguments, used, callee.macro->name);
    return jj_string(jj_capture(render, scope, callee.macro->body));
}

static jj_value evaluate_call(jj_render *render, jj_scope *scope, const jj_node *node, jj_value callee)
{
    if (callee.kind == JJ_UNDEFINED)
        JJ_LACKS(render, "the %s '%.*s'", node->a->kind == JJ_NODE_VARIABLE ? "function" : "method",
                 JJ_SHOW(callee.text));
    if (callee.kind != JJ_MACRO && callee.kind != JJ_BUILTIN)
        jj_wrong_type(render, "a function", callee);
    jj_arguments arguments = evaluate_list(render, scope, node->list);
    if (callee.kind == JJ_MACRO)
        return call_macro(render, callee, arguments);
    return jj_apply(render, callee.builtin, callee.receiver ? *callee.receiver : JJ_NONE_VALUE, arguments);
}

static jj_value evaluate_comparison(jj_render *render, jj_scope *scope, const jj_node *link, jj_value left)
{
    for (; link; link = link->next) {
        jj_value right = jj_evaluate(render, scope, link->b);
        if (!jj_truth(jj_operate(render, link->operation, left, right)))
            return jj_bool(false);
        left = right;
    }
    return jj_bool(true);
}

/* The nodes that start by evaluating `a`. */
static jj_value evaluate_on(jj_render *render, jj_scope *scope, const jj_node *node, jj_value a)
{
    switch (node->kind) {
    case JJ_NODE_ATTRIBUTE:
        return jj_attribute(render, a, node->name);
    case JJ_NODE_ITEM:
        return jj_item(render, a, jj_evaluate(render, scope, node->b));
    case JJ_NODE_SLICE: {
        jj_value start = jj_evaluate(render, scope, node->list), stop = jj_evaluate(render, scope, node->list->next);
        return jj_slice(render, a, start, stop, jj_evaluate(render, scope, node->list->next->next));
    }
    case JJ_NODE_CALL:
        return evaluate_call(render, scope, node, a);
    case JJ_NODE_FILTER:
        return jj_apply(render, jj_implemented(render, node->builtin, node->name), a,
                        evaluate_list(render, scope, node->list));
    case JJ_NODE_NOT:
        return jj_bool(!jj_truth(a));
    case JJ_NODE_NEGATE:
        return jj_negate(render, a);
    case JJ_NODE_AND:
    case JJ_NODE_OR:
        return jj_truth(a) == (node->kind == JJ_NODE_OR) ? a : jj_evaluate(render, scope, node->b);
    case JJ_NODE_COMPARE:
        return evaluate_comparison(render, scope, node->list, a);
    default:
        return jj_operate(render, node->operation, a, jj_evaluate(render, scope, node->b));
    }
}

static jj_value evaluate(jj_render *render, jj_scope *scope, const jj_node *node)
{
    switch (node->kind) {
    case JJ_NODE_CONSTANT:
        return node->value;
    case JJ_NODE_VARIABLE:
        return look_up(render, scope, node->name);
    case JJ_NODE_COLLECTION:
        return evaluate_collection(render, scope, node);
    case JJ_NODE_CHOICE:
        return jj_evaluate(render, scope, jj_truth(jj_evaluate(render, scope, node->b)) ? node->a : node->c);
    case JJ_NODE_CAPTURE:
        return jj_string(jj_capture(render, jj_new_scope(render, scope), node->body));
    default:
        return evaluate_on(render, scope, node, jj_evaluate(render, scope, node->a));
    }
}

jj_value jj_evaluate(jj_render *render, jj_scope *scope, const jj_node *node)
{
    unsigned outer_line = render->line;
    render->line = node->line;
    jj_enter(render);
    jj_value value = evaluate(render, scope, node);
    jj_leave(render);
    render->line = outer_line;
    return value;
}
