#include "engine/text/jinja/evaluate.h"

jj_scope *jj_new_scope(jj_run *run, jj_scope *outer)
{
    jj_scope *scope = jj_allocate(run, sizeof *scope);
    scope->outer = outer;
    return scope;
}

static jj_value look_up(jj_run *run, const jj_scope *scope, hx_text name)
{
    for (; scope; scope = scope->outer) {
        jj_spend(run, 1);
        jj_value value = jj_find(run, jj_pile_items(&scope->variables), jj_string(name));
        if (value.kind)
            return value;
    }
    const jj_builtin *function = jj_find_function(run, name);
    return function ? (jj_value){.kind = JJ_BUILTIN, .builtin = function} : jj_undefined(name);
}

static void unpack(jj_run *run, jj_value value, jj_pile *positional, jj_pile *keywords)
{
    jj_items items = positional ? jj_iterate(run, value) : jj_entries(run, value);
    for (size_t i = 0; i < items.count; i++) {
        if (positional)
            jj_push(run, positional, items.at[i]);
        else
            jj_put(run, keywords, items.at[i].items.at[0], items.at[i].items.at[1]);
    }
}

static jj_arguments evaluate_list(jj_run *run, jj_scope *scope, const jj_node *list)
{
    jj_pile positional = {0}, keywords = {0};
    for (; list; list = list->next) {
        if (list->kind == JJ_NODE_KEYWORD)
            jj_put(run, &keywords, jj_string(list->name), jj_evaluate(run, scope, list->a));
        else if (list->kind == JJ_NODE_UNPACK)
            unpack(run, jj_evaluate(run, scope, list->a), list->value.kind == JJ_LIST ? &positional : NULL, &keywords);
        else
            jj_push(run, &positional, jj_evaluate(run, scope, list));
    }
    return (jj_arguments){jj_pile_items(&positional), jj_pile_items(&keywords)};
}

static jj_value evaluate_collection(jj_run *run, jj_scope *scope, const jj_node *node)
{
    jj_items items = evaluate_list(run, scope, node->list).positional;
    if (node->value.kind != JJ_DICT)
        return jj_collection(run, node->value.kind, items);
    jj_pile pairs = {0};
    for (size_t i = 0; i < items.count; i += 2)
        jj_put(run, &pairs, items.at[i], items.at[i + 1]);
    return jj_collection(run, JJ_DICT, jj_pile_items(&pairs));
}

static jj_value call_macro(jj_run *run, jj_value callee, jj_arguments arguments)
{
    jj_scope *scope = jj_new_scope(run, callee.scope);
    size_t position = 0, used = 0;
    for (const jj_node *parameter = callee.macro->list; parameter; parameter = parameter->next) {
        jj_value value = jj_argument(run, arguments, position++, parameter->name);
        used += value.kind != JJ_ABSENT;
        if (!value.kind)
            value = parameter->a ? jj_evaluate(run, scope, parameter->a) : jj_undefined(parameter->name);
        jj_put(run, &scope->variables, jj_string(parameter->name), value);
    }
    jj_check_all_used(run, arguments, used, callee.macro->name);
    return jj_string(jj_capture(run, scope, callee.macro->body));
}

static jj_value evaluate_call(jj_run *run, jj_scope *scope, const jj_node *node, jj_value callee)
{
    if (callee.kind == JJ_UNDEFINED)
        JJ_LACKS(run, "the %s '%.*s'", node->a->kind == JJ_NODE_VARIABLE ? "function" : "method", JJ_SHOW(callee.text));
    if (callee.kind != JJ_MACRO && callee.kind != JJ_BUILTIN)
        jj_wrong_type(run, "a function", callee);
    jj_arguments arguments = evaluate_list(run, scope, node->list);
    if (callee.kind == JJ_MACRO)
        return call_macro(run, callee, arguments);
    return jj_apply(run, callee.builtin, callee.receiver ? *callee.receiver : JJ_NONE_VALUE, arguments);
}

static jj_value evaluate_comparison(jj_run *run, jj_scope *scope, const jj_node *link, jj_value left)
{
    for (; link; link = link->next) {
        jj_value right = jj_evaluate(run, scope, link->b);
        if (!jj_truth(jj_operate(run, link->operation, left, right)))
            return jj_bool(false);
        left = right;
    }
    return jj_bool(true);
}

/* The nodes that start by evaluating `a`. */
static jj_value evaluate_on(jj_run *run, jj_scope *scope, const jj_node *node, jj_value a)
{
    switch (node->kind) {
    case JJ_NODE_ATTRIBUTE:
        return jj_attribute(run, a, node->name);
    case JJ_NODE_ITEM:
        return jj_item(run, a, jj_evaluate(run, scope, node->b));
    case JJ_NODE_SLICE: {
        jj_value start = jj_evaluate(run, scope, node->list), stop = jj_evaluate(run, scope, node->list->next);
        return jj_slice(run, a, start, stop, jj_evaluate(run, scope, node->list->next->next));
    }
    case JJ_NODE_CALL:
        return evaluate_call(run, scope, node, a);
    case JJ_NODE_FILTER:
        return jj_apply(run, jj_implemented(run, node->builtin, node->name), a, evaluate_list(run, scope, node->list));
    case JJ_NODE_NOT:
        return jj_bool(!jj_truth(a));
    case JJ_NODE_NEGATE:
        return jj_negate(run, a);
    case JJ_NODE_AND:
    case JJ_NODE_OR:
        return jj_truth(a) == (node->kind == JJ_NODE_OR) ? a : jj_evaluate(run, scope, node->b);
    case JJ_NODE_COMPARE:
        return evaluate_comparison(run, scope, node->list, a);
    default:
        return jj_operate(run, node->operation, a, jj_evaluate(run, scope, node->b));
    }
}

static jj_value evaluate(jj_run *run, jj_scope *scope, const jj_node *node)
{
    switch (node->kind) {
    case JJ_NODE_CONSTANT:
        return node->value;
    case JJ_NODE_VARIABLE:
        return look_up(run, scope, node->name);
    case JJ_NODE_COLLECTION:
        return evaluate_collection(run, scope, node);
    case JJ_NODE_CHOICE:
        return jj_evaluate(run, scope, jj_truth(jj_evaluate(run, scope, node->b)) ? node->a : node->c);
    case JJ_NODE_CAPTURE:
        return jj_string(jj_capture(run, jj_new_scope(run, scope), node->body));
    default:
        return evaluate_on(run, scope, node, jj_evaluate(run, scope, node->a));
    }
}

jj_value jj_evaluate(jj_run *run, jj_scope *scope, const jj_node *node)
{
    unsigned outer_line = run->line;
    run->line = node->line;
    jj_enter(run);
    jj_value value = evaluate(run, scope, node);
    jj_leave(run);
    run->line = outer_line;
    return value;
}
