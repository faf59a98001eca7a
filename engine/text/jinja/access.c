/* Attributes, items and slices. Strings count in characters. */
#include "engine/text/jinja/evaluate.h"

#include "base/arith.h"

static jj_value method_of(jj_render *render, jj_value value, hx_text name)
{
    const jj_builtin *method = jj_find_method(render, value.kind, name);
    if (!method)
        return (jj_value){0};
    jj_value *receiver = jj_allocate(render, sizeof *receiver);
    *receiver = value;
    return (jj_value){.kind = JJ_BUILTIN, .builtin = method, .receiver = receiver};
}

static jj_value member_of(jj_render *render, jj_value value, jj_value key)
{
    if (value.kind == JJ_UNDEFINED)
        jj_wrong_type(render, "", value);
    if (value.kind == JJ_LOOP && key.kind == JJ_STRING)
        return jj_loop_attribute(render, value.loop, key.text);
    if (value.kind == JJ_DICT || value.kind == JJ_NAMESPACE)
        return jj_find(render, value.kind == JJ_DICT ? value.items : jj_pile_items(value.buffer), key);
    return (jj_value){0};
}

jj_value jj_attribute(jj_render *render, jj_value value, hx_text name)
{
    jj_value found = method_of(render, value, name);
    found = found.kind ? found : member_of(render, value, jj_string(name));
    return found.kind ? found : jj_undefined(name);
}

static size_t skip_characters(hx_text text, size_t offset, int64_t count)
{
    for (; count > 0; count--) {
        do
            offset++;
        while (offset < text.size && hx_utf8_is_continuation(text.bytes[offset]));
    }
    return offset;
}

static jj_value substring(hx_text text, int64_t first, int64_t count)
{
    size_t begin = skip_characters(text, 0, first);
    return jj_string(hx_text_slice(text, begin, skip_characters(text, begin, count)));
}

jj_value jj_item(jj_render *render, jj_value value, jj_value key)
{
    if (jj_is_integer(key) && (value.kind == JJ_STRING || jj_is_sequence(value))) {
        int64_t count = (int64_t)jj_length(render, value), index = key.integer < 0 ? key.integer + count : key.integer;
        if (index >= 0 && index < count)
            return value.kind == JJ_STRING ? substring(value.text, index, 1) : value.items.at[index];
    }
    jj_value found = member_of(render, value, key);
    if (found.kind)
        return found;
    return key.kind == JJ_STRING ? jj_attribute(render, value, key.text) : jj_undefined(hx_text_from("that item"));
}

static int64_t bound(jj_render *render, jj_value given, int64_t count, int64_t step, int64_t fallback)
{
    if (!jj_is_given(given))
        return fallback;
    int64_t index = jj_need_integer(render, given), least = step < 0 ? -1 : 0;
    return index < 0 ? HX_MAX(index + count, least) : HX_MIN(index, count + least);
}

jj_value jj_slice(jj_render *render, jj_value value, jj_value start, jj_value stop, jj_value step)
{
    if (value.kind != JJ_STRING && !jj_is_sequence(value))
        jj_wrong_type(render, "a string or a list", value);
    int64_t count = (int64_t)jj_length(render, value), stride = jj_is_given(step) ? jj_need_integer(render, step) : 1;
    if (!stride)
        JJ_FAIL(render, "the step of a slice cannot be zero");
    stride = HX_MAX(HX_MIN(stride, count + 1), -count - 1);
    int64_t first = bound(render, start, count, stride, stride < 0 ? count - 1 : 0);
    int64_t end = bound(render, stop, count, stride, stride < 0 ? -1 : count);
    if (stride == 1 && first < end)
        return value.kind == JJ_STRING
                   ? substring(value.text, first, end - first)
                   : jj_collection(render, value.kind, (jj_items){value.items.at + first, (size_t)(end - first)});
    jj_items items = jj_iterate(render, value);
    jj_buffer taken = {0};
    for (int64_t i = first; stride < 0 ? i > end : i < end; i += stride) {
        if (value.kind == JJ_STRING)
            jj_write(render, &taken, items.at[i].text);
        else
            jj_push(render, &taken, items.at[i]);
    }
    return value.kind == JJ_STRING ? jj_string(jj_buffer_text(&taken))
                                   : jj_collection(render, value.kind, jj_pile_items(&taken));
}
