/* Python's two ways to fill in a string, without widths or flags. */
#include "engine/text/jinja/builtin.h"

#include <ctype.h>

/* Copies text up to one of two marks, of which a pair stands for one. False at the end; else `rest` starts at it. */
static bool copy_to_mark(jj_render *render, hx_text *rest, const char marks[2], jj_buffer *out)
{
    while (rest->size) {
        bool mark = memchr(marks, rest->bytes[0], 2);
        if (mark && (rest->size < 2 || rest->bytes[1] != rest->bytes[0]))
            return true;
        jj_write(render, out, hx_text_slice(*rest, 0, 1));
        *rest = hx_text_slice(*rest, mark ? 2 : 1, rest->size);
    }
    return false;
}

static jj_value next_value(jj_render *render, jj_items values, size_t index)
{
    if (index >= values.count)
        JJ_FAIL(render, "a format has more fields than values");
    return values.at[index];
}

jj_value jj_percent_format(jj_render *render, hx_text format, jj_value values)
{
    jj_items items = values.kind == JJ_TUPLE ? values.items : (jj_items){&values, 1};
    jj_buffer out = {0};
    size_t used = 0;
    while (copy_to_mark(render, &format, "%%", &out)) {
        jj_value value = next_value(render, items, used++);
        const char *at = format.bytes;
        bool fixed = format.size >= 4 && at[1] == '.' && isdigit((unsigned char)at[2]) && at[3] == 'f';
        if (fixed) {
            jj_spend(render, 400); /* the longest has that many digits */
            jj_write_format(render, &out, "%.*f", at[2] - '0', jj_need_real(render, value));
        } else if (format.size >= 2 && (at[1] == 's' || at[1] == 'r' || at[1] == 'd')) {
            value = at[1] == 'd' ? jj_int(jj_need_integer(render, value)) : value;
            jj_write(render, &out, at[1] == 's' ? jj_str(render, value) : jj_repr(render, value));
        } else {
            JJ_LACKS(render, "a format other than %%s, %%r, %%d and %%.Nf");
        }
        format = hx_text_slice(format, fixed ? 4 : 2, format.size);
    }
    if (used < items.count && values.kind != JJ_DICT && values.kind != JJ_LIST)
        JJ_FAIL(render, "a format has fewer fields than values");
    return jj_string(jj_buffer_text(&out));
}

jj_value jj_format_filter(const jj_call *call)
{
    if (call->arguments.keywords.count)
        JJ_LACKS(call->render, "the filter 'format' with names");
    jj_value values = jj_collection(call->render, JJ_TUPLE, call->arguments.positional);
    return jj_percent_format(call->render, jj_str(call->render, call->subject), values);
}

jj_value jj_format_method(const jj_call *call)
{
    jj_render *render = call->render;
    hx_text format = call->subject.text;
    jj_buffer out = {0};
    for (size_t used = 0; copy_to_mark(render, &format, "{}", &out);) {
        size_t end = jj_search(render, format, hx_text_from("}"));
        if (!end || end == SIZE_MAX)
            JJ_FAIL(render, "a format has a single brace");
        hx_text field = hx_text_slice(format, 1, end);
        bool numbered = field.size == 1 && isdigit((unsigned char)field.bytes[0]);
        jj_value value = field.size && !numbered ? jj_find(render, call->arguments.keywords, jj_string(field))
                                                 : next_value(render, call->arguments.positional,
                                                              numbered ? (size_t)(field.bytes[0] - '0') : used++);
        if (!value.kind)
            JJ_LACKS(render, "the field {%.*s} of a format", JJ_SHOW(field));
        jj_write(render, &out, jj_str(render, value));
        format = hx_text_slice(format, end + 1, format.size);
    }
    return jj_string(jj_buffer_text(&out));
}
