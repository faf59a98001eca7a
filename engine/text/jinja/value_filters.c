/* Filters that convert or describe a single value. */
#include "engine/text/jinja/builtin.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static jj_value or_default(const jj_call *call)
{
    if (call->subject.kind != JJ_UNDEFINED && (jj_truth(call->subject) || !jj_truth(call->given[1])))
        return call->subject;
    return call->given[0].kind ? call->given[0] : jj_string(hx_text_from(""));
}

static jj_value length(const jj_call *call)
{
    return jj_int((int64_t)jj_length(call->render, call->subject));
}

static jj_value to_string(const jj_call *call)
{
    jj_value result = jj_string(jj_str(call->render, call->subject));
    result.markup = call->subject.markup || call->variant;
    return result;
}

static jj_value escape(const jj_call *call)
{
    return jj_escape(call->render, call->subject);
}

static jj_value to_json(const jj_call *call)
{
    jj_render *render = call->render;
    jj_value indent = call->given[1];
    jj_json_style style = {
        .ascii = jj_truth(call->given[0]), .indents = jj_is_given(indent), .sorted = jj_truth(call->given[3])};
    if (style.indents)
        style.indent = indent.kind == JJ_STRING
                           ? indent.text
                           : jj_operate(render, JJ_MULTIPLY, jj_string(hx_text_from(" ")), indent).text;
    style.comma = hx_text_from(style.indents ? "," : ", ");
    style.colon = hx_text_from(": ");
    if (jj_is_given(call->given[2])) {
        jj_items separators = jj_iterate(render, call->given[2]);
        if (separators.count != 2)
            jj_wrong_type(render, "a pair of separators", call->given[2]);
        style.comma = jj_need_text(render, separators.at[0]);
        style.colon = jj_need_text(render, separators.at[1]);
    }
    return jj_string(jj_json(render, call->subject, &style));
}

/* The number that a value is or spells, or an absent value. */
static jj_value number_in(jj_render *render, jj_value value)
{
    if (value.kind == JJ_UNDEFINED)
        jj_wrong_type(render, "", value);
    if (value.kind != JJ_STRING)
        return jj_is_number(value) ? value : (jj_value){0};
    hx_text spelling = jj_strip_space(render, value.text, JJ_BOTH);
    jj_spend(render, spelling.size);
    char *text = memcpy(jj_allocate(render, spelling.size + 1), spelling.bytes, spelling.size), *end = NULL;
    if (!spelling.size || strpbrk(text, "xX(")) /* C reads more forms than Python */
        return (jj_value){0};
    errno = 0;
    jj_value number = jj_int(strtoll(text, &end, 10));
    if (errno || end != text + spelling.size)
        number = jj_float(strtod(text, &end));
    return end == text + spelling.size ? number : (jj_value){0};
}

static jj_value to_int(const jj_call *call)
{
    jj_value number = number_in(call->render, call->subject);
    if (jj_is_integer(number))
        return jj_int(number.integer);
    if (!number.kind || !isfinite(number.real))
        return call->given[0].kind ? call->given[0] : jj_int(0);
    if (fabs(number.real) >= 0x1p63)
        JJ_LACKS(call->render, "an integer beyond 64 bits");
    return jj_int((int64_t)number.real);
}

static jj_value to_float(const jj_call *call)
{
    jj_value number = number_in(call->render, call->subject);
    if (number.kind)
        return jj_float(jj_need_real(call->render, number));
    return call->given[0].kind ? call->given[0] : jj_float(0);
}

static jj_value absolute(const jj_call *call)
{
    jj_value negated = jj_negate(call->render, call->subject);
    return signbit(jj_need_real(call->render, negated)) ? jj_negate(call->render, negated) : negated;
}

static jj_value rounded(const jj_call *call)
{
    int64_t decimals = call->given[0].kind ? jj_need_integer(call->render, call->given[0]) : 0;
    hx_text method = call->given[1].kind ? jj_need_text(call->render, call->given[1]) : hx_text_from("common");
    double real = jj_need_real(call->render, call->subject), scale = pow(10, (double)decimals);
    if (hx_text_is(method, "ceil") || hx_text_is(method, "floor"))
        return jj_float((hx_text_is(method, "ceil") ? ceil(real * scale) : floor(real * scale)) / scale + 0.0);
    if (decimals < 0 || decimals > 30 || !hx_text_is(method, "common"))
        JJ_LACKS(call->render, "this precision or method of rounding");
    char text[400]; /* printf rounds the exact value, as Python does */
    jj_spend(call->render, sizeof text);
    snprintf(text, sizeof text, "%.*f", (int)decimals, real);
    return jj_is_integer(call->subject) ? jj_int(call->subject.integer) : jj_float(strtod(text, NULL));
}

const jj_builtin jj_value_filters[] = {
    {"default", or_default, "default_value boolean", 0},
    {"d", or_default, "default_value boolean", 0},
    {"length", length, "", 0},
    {"count", length, "", 0},
    {"string", to_string, "", false},
    {"safe", to_string, "", true},
    {"escape", escape, "", 0},
    {"e", escape, "", 0},
    {"tojson", to_json, "ensure_ascii indent separators sort_keys", 0},
    {"int", to_int, "default", 0},
    {"float", to_float, "default", 0},
    {"abs", absolute, "", 0},
    {"round", rounded, "precision method", 0},
    {"format", jj_format_filter, NULL, 0},
    {0},
};
