/* What may follow `is`. */
#include "engine/text/jinja/builtin.h"

#define KIND(name) (1 << JJ_##name)
#define SIZED (KIND(UNDEFINED) | KIND(STRING) | KIND(LIST) | KIND(TUPLE) | KIND(DICT))

static jj_value is_kind(const jj_call *call)
{
    return jj_bool(call->variant >> call->subject.kind & 1);
}

static jj_value is_boolean(const jj_call *call)
{
    return jj_bool(call->subject.kind == JJ_BOOL && call->subject.integer == call->variant);
}

static jj_value is_related(const jj_call *call)
{
    return jj_operate(call->render, (jj_operator)call->variant, call->subject, call->given[0]);
}

static jj_value leaves_remainder(const jj_call *call)
{
    jj_value rest =
        jj_operate(call->render, JJ_MODULO, call->subject, call->given[0].kind ? call->given[0] : jj_int(2));
    return jj_bool(jj_equal(call->render, rest, jj_int(call->variant)));
}

static jj_value is_same(const jj_call *call)
{
    jj_value left = call->subject, right = call->given[0];
    if (left.kind != right.kind || left.kind == JJ_UNDEFINED)
        return jj_bool(false);
    if (jj_is_sequence(left) || left.kind == JJ_DICT)
        return jj_bool(left.items.at == right.items.at && left.items.count == right.items.count);
    return jj_bool(jj_equal(call->render, left, right));
}

static jj_value passes_method(const jj_call *call)
{
    const jj_builtin *method =
        jj_find_method(call->render, JJ_STRING, hx_text_from(call->variant ? "isupper" : "islower"));
    return jj_apply(call->render, method, jj_string(jj_str(call->render, call->subject)), call->arguments);
}

const jj_builtin jj_tests[] = {
    {"defined", is_kind, "", ~KIND(UNDEFINED)},
    {"undefined", is_kind, "", KIND(UNDEFINED)},
    {"none", is_kind, "", KIND(NONE)},
    {"boolean", is_kind, "", KIND(BOOL)},
    {"integer", is_kind, "", KIND(INT)},
    {"float", is_kind, "", KIND(FLOAT)},
    {"number", is_kind, "", KIND(BOOL) | KIND(INT) | KIND(FLOAT)},
    {"string", is_kind, "", KIND(STRING)},
    {"mapping", is_kind, "", KIND(DICT)},
    {"sequence", is_kind, "", SIZED},
    {"iterable", is_kind, "", SIZED | KIND(VIEW) | KIND(GENERATOR) | KIND(LOOP)},
    {"callable", is_kind, "", KIND(UNDEFINED) | KIND(LOOP) | KIND(MACRO) | KIND(BUILTIN)},
    {"true", is_boolean, "", true},
    {"false", is_boolean, "", false},
    {"odd", leaves_remainder, "", 1},
    {"even", leaves_remainder, "", 0},
    {"divisibleby", leaves_remainder, "!num", 0},
    {"sameas", is_same, "!other", 0},
    {"lower", passes_method, "", false},
    {"upper", passes_method, "", true},
    {"in", is_related, "!seq", JJ_IN},
    {"==", is_related, "!other", JJ_EQUAL},
    {"eq", is_related, "!other", JJ_EQUAL},
    {"equalto", is_related, "!other", JJ_EQUAL},
    {"!=", is_related, "!other", JJ_UNEQUAL},
    {"ne", is_related, "!other", JJ_UNEQUAL},
    {"<", is_related, "!other", JJ_LESS},
    {"lt", is_related, "!other", JJ_LESS},
    {"lessthan", is_related, "!other", JJ_LESS},
    {"<=", is_related, "!other", JJ_AT_MOST},
    {"le", is_related, "!other", JJ_AT_MOST},
    {">", is_related, "!other", JJ_GREATER},
    {"gt", is_related, "!other", JJ_GREATER},
    {"greaterthan", is_related, "!other", JJ_GREATER},
    {">=", is_related, "!other", JJ_AT_LEAST},
    {"ge", is_related, "!other", JJ_AT_LEAST},
    {0},
};
