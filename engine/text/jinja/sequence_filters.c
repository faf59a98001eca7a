/* Filters over the items of a collection. */
#include "engine/text/jinja/builtin.h"

enum { KEEP = 1, BY_ATTRIBUTE = 2 };

/* Follows a path such as "function.name" or "0", if one was given. */
static jj_value follow(jj_render *render, jj_value item, jj_value path)
{
    if (path.kind != JJ_STRING)
        return jj_is_given(path) ? jj_item(render, item, path) : item;
    jj_spend(render, path.text.size);
    for (size_t begin = 0, end = 0; begin <= path.text.size; begin = ++end) {
        int64_t index = 0;
        for (; end < path.text.size && path.text.bytes[end] != '.'; end++) {
            int digit = path.text.bytes[end] - '0';
            index = index >= 0 && index < INT32_MAX && digit >= 0 && digit <= 9 ? 10 * index + digit : -1;
        }
        item = jj_item(render, item,
                       index >= 0 && end > begin ? jj_int(index) : jj_string(hx_text_slice(path.text, begin, end)));
    }
    return item;
}

/* What each item is compared by. */
static const jj_value *keys_of(jj_render *render, jj_items items, jj_value case_sensitive, jj_value path)
{
    jj_value *keys = jj_allocate(render, items.count * sizeof *keys);
    jj_spend(render, items.count);
    for (size_t i = 0; i < items.count; i++) {
        keys[i] = follow(render, items.at[i], path);
        if (keys[i].kind == JJ_STRING && !jj_truth(case_sensitive))
            keys[i] = jj_string(jj_lower(render, keys[i].text));
    }
    return keys;
}

static jj_value to_list(const jj_call *call)
{
    return jj_collection(call->render, JJ_LIST, jj_iterate(call->render, call->subject));
}

static jj_value first_or_last(const jj_call *call)
{
    jj_items items = jj_iterate(call->render, call->subject);
    if (!items.count)
        return jj_undefined(hx_text_from(call->variant ? "last" : "first"));
    if (call->subject.kind == JJ_GENERATOR && !call->variant)
        *call->subject.unread = (jj_items){items.at + 1, items.count - 1};
    return items.at[call->variant ? items.count - 1 : 0];
}

static jj_value reverse(const jj_call *call)
{
    jj_value whole = call->subject.kind == JJ_STRING ? call->subject : to_list(call);
    jj_value reversed = jj_slice(call->render, whole, JJ_NONE_VALUE, JJ_NONE_VALUE, jj_int(-1));
    bool lazy = call->subject.kind != JJ_STRING && call->subject.kind != JJ_GENERATOR;
    return lazy ? jj_collection(call->render, JJ_GENERATOR, reversed.items) : reversed;
}

static jj_value join(const jj_call *call)
{
    jj_items items = jj_iterate(call->render, call->subject);
    hx_text separator = call->given[0].kind ? jj_str(call->render, call->given[0]) : hx_text_from("");
    jj_buffer out = {0};
    for (size_t i = 0; i < items.count; i++) {
        if (i)
            jj_write(call->render, &out, separator);
        jj_write(call->render, &out, jj_str(call->render, follow(call->render, items.at[i], call->given[1])));
    }
    return jj_string(jj_buffer_text(&out));
}

static jj_value entries(const jj_call *call)
{
    jj_items items = call->subject.kind == JJ_UNDEFINED ? (jj_items){0} : jj_entries(call->render, call->subject);
    return jj_collection(call->render, JJ_GENERATOR, items);
}

static jj_value sort(const jj_call *call)
{
    jj_render *render = call->render;
    jj_items items = jj_iterate(render, call->subject);
    if (call->given[2].kind == JJ_STRING && jj_search(render, call->given[2].text, hx_text_from(",")) != SIZE_MAX)
        JJ_LACKS(render, "sorting by several attributes");
    const jj_value *keys = keys_of(render, items, call->given[1], call->given[2]);
    jj_buffer boxed = {0}; /* as in Jinja, so that equal keys need no order */
    for (size_t i = 0; i < items.count; i++)
        jj_push(render, &boxed, jj_collection(render, JJ_LIST, (jj_items){keys + i, 1}));
    return jj_collection(render, JJ_LIST, jj_sort(render, items, boxed.bytes, jj_truth(call->given[0])));
}

static jj_value sort_dict(const jj_call *call)
{
    jj_render *render = call->render;
    jj_items items = jj_entries(render, call->subject);
    bool by_value = call->given[1].kind && hx_text_is(jj_need_text(render, call->given[1]), "value");
    const jj_value *keys = keys_of(render, items, call->given[0], jj_int(by_value));
    return jj_collection(render, JJ_LIST, jj_sort(render, items, keys, jj_truth(call->given[2])));
}

static jj_value unique(const jj_call *call)
{
    jj_items items = jj_iterate(call->render, call->subject);
    const jj_value *keys = keys_of(call->render, items, call->given[0], call->given[1]);
    jj_buffer seen = {0}, kept = {0};
    for (size_t i = 0; i < items.count; i++) {
        size_t before = seen.size;
        jj_put(call->render, &seen, keys[i], JJ_NONE_VALUE);
        if (seen.size > before)
            jj_push(call->render, &kept, items.at[i]);
    }
    return jj_collection(call->render, JJ_GENERATOR, jj_pile_items(&kept));
}

static jj_value extreme(const jj_call *call)
{
    jj_items items = jj_iterate(call->render, call->subject);
    const jj_value *keys = keys_of(call->render, items, call->given[0], call->given[1]);
    size_t best = 0;
    for (size_t i = 1; i < items.count; i++)
        best = jj_truth(jj_operate(call->render, (jj_operator)call->variant, keys[i], keys[best])) ? i : best;
    return items.count ? items.at[best] : jj_undefined(hx_text_from(call->variant == JJ_LESS ? "min" : "max"));
}

static jj_value sum(const jj_call *call)
{
    jj_items items = jj_iterate(call->render, call->subject);
    jj_value total = call->given[1].kind ? call->given[1] : jj_int(0);
    jj_spend(call->render, items.count);
    for (size_t i = 0; i < items.count; i++)
        total = jj_operate(call->render, JJ_ADD, total, follow(call->render, items.at[i], call->given[0]));
    return total;
}

/* map and select take anything false, none included, as empty. */
static jj_items items_if_any(const jj_call *call)
{
    jj_items items = jj_truth(call->subject) ? jj_iterate(call->render, call->subject) : (jj_items){0};
    jj_spend(call->render, items.count);
    return items;
}

/* Applies the filter or test that is named at `position`, with the arguments after it. */
static jj_value apply_named(const jj_call *call, size_t position, const jj_builtin *(*find)(jj_render *, hx_text),
                            jj_value item)
{
    jj_items all = call->arguments.positional;
    hx_text name = jj_need_text(call->render, all.at[position]);
    jj_arguments rest = {{all.at + position + 1, all.count - position - 1}, call->arguments.keywords};
    return jj_apply(call->render, jj_implemented(call->render, find(call->render, name), name), item, rest);
}

static jj_value map(const jj_call *call)
{
    jj_render *render = call->render;
    jj_items items = items_if_any(call);
    jj_value path = jj_find(render, call->arguments.keywords, jj_string(hx_text_from("attribute")));
    jj_value fallback = jj_find(render, call->arguments.keywords, jj_string(hx_text_from("default")));
    bool by_filter = call->arguments.positional.count;
    if (!by_filter && !path.kind)
        JJ_FAIL(render, "'map' needs a filter or an attribute");
    jj_buffer mapped = {0};
    for (size_t i = 0; i < items.count; i++) {
        jj_value value =
            by_filter ? apply_named(call, 0, jj_find_filter, items.at[i]) : follow(render, items.at[i], path);
        jj_push(render, &mapped, !by_filter && value.kind == JJ_UNDEFINED && jj_is_given(fallback) ? fallback : value);
    }
    return jj_collection(render, JJ_GENERATOR, jj_pile_items(&mapped));
}

static jj_value select_items(const jj_call *call)
{
    jj_items items = items_if_any(call), given = call->arguments.positional;
    size_t test_position = call->variant & BY_ATTRIBUTE ? 1 : 0;
    if (given.count < test_position)
        JJ_FAIL(call->render, "selecting by attribute needs its name");
    jj_buffer kept = {0};
    for (size_t i = 0; i < items.count; i++) {
        jj_value value = test_position ? follow(call->render, items.at[i], given.at[0]) : items.at[i];
        if (given.count > test_position)
            value = apply_named(call, test_position, jj_find_test, value);
        if (jj_truth(value) == (call->variant & KEEP))
            jj_push(call->render, &kept, items.at[i]);
    }
    return jj_collection(call->render, JJ_GENERATOR, jj_pile_items(&kept));
}

const jj_builtin jj_sequence_filters[] = {
    {"list", to_list, "", 0},
    {"first", first_or_last, "", false},
    {"last", first_or_last, "", true},
    {"reverse", reverse, "", 0},
    {"join", join, "d attribute", 0},
    {"items", entries, "", 0},
    {"sort", sort, "reverse case_sensitive attribute", 0},
    {"dictsort", sort_dict, "case_sensitive by reverse", 0},
    {"unique", unique, "case_sensitive attribute", 0},
    {"min", extreme, "case_sensitive attribute", JJ_LESS},
    {"max", extreme, "case_sensitive attribute", JJ_GREATER},
    {"sum", sum, "attribute start", 0},
    {"map", map, NULL, 0},
    {"select", select_items, NULL, KEEP},
    {"reject", select_items, NULL, 0},
    {"selectattr", select_items, NULL, BY_ATTRIBUTE | KEEP},
    {"rejectattr", select_items, NULL, BY_ATTRIBUTE},
    {0},
};
