/* Global functions, and the methods of dicts and loops. transformers forbids those that change a list or a dict. */
#include "engine/text/jinja/builtin.h"

#include <time.h>

enum { MAX_RANGE = 100000, MAX_DATE_BYTES = 1024 }; /* the first is that of Jinja's sandbox */

static jj_value range(const jj_call *call)
{
    jj_render *render = call->render;
    bool has_start = call->given[1].kind;
    int64_t next = has_start ? jj_need_integer(render, call->given[0]) : 0,
            stop = jj_need_integer(render, call->given[has_start]);
    int64_t step = call->given[2].kind ? jj_need_integer(render, call->given[2]) : 1;
    if (!step)
        JJ_FAIL(render, "the step of a range cannot be zero");
    size_t count = 0;
    if (step > 0 ? next < stop : next > stop) { /* unsigned, since the distance may not fit */
        uint64_t distance = (uint64_t)stop - (uint64_t)next;
        count = (step > 0 ? (distance - 1) / (uint64_t)step : (-distance - 1) / -(uint64_t)step) + 1;
    }
    if (count > MAX_RANGE)
        JJ_FAIL(render, "a range is longer than the limit of %d", MAX_RANGE);
    jj_spend(render, count);
    jj_value *items = jj_allocate(render, count * sizeof *items);
    for (size_t i = 0; i < count; i++)
        items[i] = jj_int(i ? items[i - 1].integer + step : next);
    return jj_collection(render, JJ_VIEW, (jj_items){items, count});
}

static jj_value make_mapping(const jj_call *call)
{
    jj_render *render = call->render;
    jj_buffer *pairs = jj_allocate(render, sizeof *pairs);
    jj_items positional = call->arguments.positional, keywords = call->arguments.keywords, entries = {0};
    if (positional.count > 1)
        JJ_FAIL(render, "a dict or a namespace takes at most one argument without a name");
    if (positional.count)
        entries = positional.at[0].kind == JJ_DICT ? jj_entries(render, positional.at[0])
                                                   : jj_iterate(render, positional.at[0]);
    for (size_t i = 0; i < entries.count; i++) {
        jj_items entry = jj_iterate(render, entries.at[i]);
        if (entry.count != 2)
            jj_wrong_type(render, "a pair", entries.at[i]);
        jj_put(render, pairs, entry.at[0], entry.at[1]);
    }
    for (size_t i = 0; i < keywords.count; i += 2)
        jj_put(render, pairs, keywords.at[i], keywords.at[i + 1]);
    return call->variant == JJ_DICT ? jj_collection(render, JJ_DICT, jj_pile_items(pairs))
                                    : (jj_value){.kind = JJ_NAMESPACE, .buffer = pairs};
}

static jj_value raise_exception(const jj_call *call)
{
    hx_text message = jj_str(call->render, call->given[0]);
    JJ_FAIL(call->render, "%.*s", JJ_SHOW(message));
}

static jj_value strftime_now(const jj_call *call)
{
    hx_text given = jj_need_text(call->render, call->given[0]);
    struct timespec now;
    struct tm local;
    clock_gettime(CLOCK_REALTIME, &now);
    localtime_r(&now.tv_sec, &local);
    jj_buffer format = {0};
    for (size_t i = 0; i < given.size; i++) { /* Python adds %f, and its now() has no zone */
        bool directive = given.bytes[i] == '%' && i + 1 < given.size;
        i += directive;
        if (directive && given.bytes[i] == 'f')
            jj_write_format(call->render, &format, "%06ld", now.tv_nsec / 1000);
        else if (!directive || (given.bytes[i] != 'z' && given.bytes[i] != 'Z'))
            jj_write(call->render, &format, hx_text_slice(given, i - directive, i + 1));
    }
    jj_append(call->render, &format, "", 1);
    char *text = jj_allocate(call->render, MAX_DATE_BYTES);
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wformat-nonliteral"
    hx_text date = {text, strftime(text, MAX_DATE_BYTES, jj_buffer_text(&format).bytes, &local)};
#pragma GCC diagnostic pop
    if (hx_utf8_valid_bytes(date) < date.size || (!date.size && format.size > 1))
        JJ_LACKS(call->render, "this format of a date");
    if (format.origins)
        jj_set_origin(call->render, date, HX_FROM_CALLER);
    return jj_string(date);
}

const jj_builtin jj_functions[] = {
    {"range", range, "!start stop step", 0},         {"dict", make_mapping, NULL, JJ_DICT},
    {"namespace", make_mapping, NULL, JJ_NAMESPACE}, {"raise_exception", raise_exception, "!message", 0},
    {"strftime_now", strftime_now, "!format", 0},    {0},
};

static jj_value get(const jj_call *call)
{
    jj_value found = jj_find(call->render, call->subject.items, call->given[0]);
    return found.kind ? found : call->given[1].kind ? call->given[1] : JJ_NONE_VALUE;
}

static jj_value entries(const jj_call *call)
{
    return jj_collection(call->render, JJ_VIEW, jj_entries(call->render, call->subject));
}

static jj_value keys_or_values(const jj_call *call)
{
    jj_buffer items = {0};
    for (size_t i = (size_t)call->variant; i < call->subject.items.count; i += 2)
        jj_push(call->render, &items, call->subject.items.at[i]);
    return jj_collection(call->render, JJ_VIEW, jj_pile_items(&items));
}

static jj_value copy(const jj_call *call)
{
    return call->subject;
}

const jj_builtin jj_dict_methods[] = {
    {"get", get, "!key default", 0},   {"items", entries, "", 0}, {"keys", keys_or_values, "", 0},
    {"values", keys_or_values, "", 1}, {"copy", copy, "", 0},     {0},
};

static jj_value cycle(const jj_call *call)
{
    jj_items choices = call->arguments.positional;
    if (!choices.count)
        JJ_FAIL(call->render, "'cycle' needs values");
    return choices
        .at[(size_t)jj_attribute(call->render, call->subject, hx_text_from("index0")).integer % choices.count];
}

const jj_builtin jj_loop_methods[] = {{"cycle", cycle, NULL, 0}, {0}};
