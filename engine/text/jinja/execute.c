#include "engine/text/jinja/evaluate.h"

#include "base/size.h"

typedef enum flow { GO_ON, BREAK, CONTINUE } flow;

/* As in Jinja, a loop's `if` is tried on an item only once that is needed, so it sees what the body has done. */
typedef struct jj_loop {
    const jj_node *node;
    jj_scope *trial_scope;
    jj_items untried;
    jj_buffer passed;
    jj_items items; /* so far */
    size_t index;
} jj_loop;

static flow execute(jj_render *render, jj_scope *scope, const jj_node *list, jj_buffer *out);

static void assign(jj_render *render, jj_scope *scope, const jj_node *target, jj_value value)
{
    if (target->kind == JJ_NODE_VARIABLE) {
        jj_put(render, &scope->variables, jj_string(target->name), value);
    } else if (target->kind == JJ_NODE_ATTRIBUTE) {
        jj_value owner = jj_evaluate(render, scope, target->a);
        if (owner.kind != JJ_NAMESPACE)
            jj_wrong_type(render, "a namespace", owner);
        jj_put(render, owner.buffer, jj_string(target->name), value);
    } else {
        jj_items items = jj_iterate(render, value);
        size_t count = 0;
        jj_enter(render);
        for (const jj_node *part = target->list; part; part = part->next, count++) {
            if (count < items.count)
                assign(render, scope, part, items.at[count]);
        }
        jj_leave(render);
        if (count != items.count)
            JJ_FAIL(render, "%zu values cannot be unpacked into %zu names", items.count, count);
    }
}

static bool has_item(jj_render *render, jj_loop *loop, size_t index)
{
    while (index >= loop->items.count && loop->untried.count) {
        jj_value item = *loop->untried.at++;
        loop->untried.count--;
        assign(render, loop->trial_scope, loop->node->a, item);
        if (jj_truth(jj_evaluate(render, loop->trial_scope, loop->node->c)))
            jj_push(render, &loop->passed, item);
        loop->items = jj_pile_items(&loop->passed);
    }
    return index < loop->items.count;
}

jj_value jj_loop_attribute(jj_render *render, jj_loop *loop, hx_text name)
{
    size_t index = loop->index;
    if (hx_text_is(name, "index0") || hx_text_is(name, "index"))
        return jj_int((int64_t)index + hx_text_is(name, "index"));
    if (hx_text_is(name, "depth0") || hx_text_is(name, "depth"))
        return jj_int(hx_text_is(name, "depth"));
    if (hx_text_is(name, "first"))
        return jj_bool(!index);
    if (hx_text_is(name, "last"))
        return jj_bool(!has_item(render, loop, index + 1));
    if (hx_text_is(name, "previtem"))
        return index ? loop->items.at[index - 1] : (jj_value){0};
    if (hx_text_is(name, "nextitem"))
        return has_item(render, loop, index + 1) ? loop->items.at[index + 1] : (jj_value){0};
    has_item(render, loop, SIZE_MAX);
    if (hx_text_is(name, "revindex0") || hx_text_is(name, "revindex"))
        return jj_int((int64_t)(loop->items.count - index) - hx_text_is(name, "revindex0"));
    return hx_text_is(name, "length") ? jj_int((int64_t)loop->items.count) : (jj_value){0};
}

static flow execute_for(jj_render *render, jj_scope *outer, const jj_node *node, jj_buffer *out)
{
    jj_loop *loop = jj_allocate(render, sizeof *loop);
    *loop = (jj_loop){.node = node, .trial_scope = jj_new_scope(render, outer)};
    *(node->c ? &loop->untried : &loop->items) = jj_iterate(render, jj_evaluate(render, outer, node->b));
    jj_scope *scope = jj_new_scope(render, outer);
    bool finished_a_turn = false; /* Jinja runs `else` unless a turn has reached the body's end */
    for (size_t i = 0; has_item(render, loop, i); i++) {
        render->line = node->line;
        loop->index = i;
        scope->variables.size = 0;
        assign(render, scope, node->a, loop->items.at[i]);
        jj_put(render, &scope->variables, jj_string(hx_text_from("loop")), (jj_value){.kind = JJ_LOOP, .loop = loop});
        flow next = execute(render, scope, node->body, out);
        finished_a_turn |= next == GO_ON;
        if (next == BREAK)
            break;
    }
    scope->variables.size = 0;
    return finished_a_turn ? GO_ON : execute(render, scope, node->list, out);
}

static flow execute_one(jj_render *render, jj_scope *scope, const jj_node *node, jj_buffer *out)
{
    switch (node->kind) {
    case JJ_NODE_PRINT: {
        hx_text text = jj_str(render, jj_evaluate(render, scope, node->a));
        if (text.size > render->limits.output_bytes - out->size)
            JJ_FAIL(render, "it writes more than the limit of %s", hx_size_format(render->limits.output_bytes).text);
        jj_write(render, out, text);
        return GO_ON;
    }
    case JJ_NODE_IF:
        for (const jj_node *branch = node->list; branch; branch = branch->next) {
            if (!branch->a || jj_truth(jj_evaluate(render, scope, branch->a)))
                return execute(render, scope, branch->body, out);
        }
        return GO_ON;
    case JJ_NODE_FOR:
        return execute_for(render, scope, node, out);
    case JJ_NODE_SET:
        assign(render, scope, node->a, jj_evaluate(render, scope, node->b));
        return GO_ON;
    case JJ_NODE_MACRO:
        jj_put(render, &scope->variables, jj_string(node->name),
               (jj_value){.kind = JJ_MACRO, .macro = node, .scope = scope});
        return GO_ON;
    default:
        return node->kind == JJ_NODE_BREAK ? BREAK : CONTINUE;
    }
}

static flow execute(jj_render *render, jj_scope *scope, const jj_node *list, jj_buffer *out)
{
    flow next = GO_ON;
    jj_enter(render);
    for (; list && next == GO_ON; list = list->next) {
        render->line = list->line;
        next = execute_one(render, scope, list, out);
    }
    jj_leave(render);
    return next;
}

hx_text jj_capture(jj_render *render, jj_scope *scope, const jj_node *body)
{
    jj_buffer out = {0};
    execute(render, scope, body, &out);
    return jj_buffer_text(&out);
}
