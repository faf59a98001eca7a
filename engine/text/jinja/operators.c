/* Arithmetic, joining and comparison, by Python's rules. */
#include "engine/text/jinja/value.h"

#include <math.h>

static hx_text bytes_of(jj_value value)
{
    if (value.kind == JJ_STRING)
        return value.text;
    return (hx_text){(const char *)value.items.at, value.items.count * sizeof(jj_value)};
}

/* The string or sequence of the same kind as `like` that fills the buffer. */
static jj_value filling(jj_value like, jj_buffer *buffer)
{
    like.buffer = buffer;
    if (like.kind == JJ_STRING)
        like.text = jj_buffer_text(buffer);
    else
        like.items = jj_pile_items(buffer);
    return like;
}

/* Templates build long texts by adding to a variable. If nothing else has extended `left`, it grows where it is. */
static jj_value concatenate(jj_render *render, jj_value left, jj_value right)
{
    jj_buffer *buffer = left.buffer;
    if (!buffer || buffer->size != bytes_of(left).size) {
        buffer = jj_allocate(render, sizeof *buffer);
        jj_write(render, buffer, bytes_of(left));
    }
    jj_write(render, buffer, bytes_of(right));
    return filling(left, buffer);
}

static jj_value repeat(jj_render *render, jj_value value, int64_t times)
{
    jj_buffer *buffer = jj_allocate(render, sizeof *buffer);
    for (; times > 0 && bytes_of(value).size; times--)
        jj_write(render, buffer, bytes_of(value));
    return filling(value, buffer);
}

static jj_value as_plain_string(jj_render *render, jj_value value)
{
    value.markup = false;
    return value.kind == JJ_STRING ? value : jj_string(jj_str(render, value));
}

static bool power_overflows(int64_t base, int64_t exponent, int64_t *result_out)
{
    for (*result_out = 1; exponent; exponent /= 2) {
        if ((exponent % 2 && __builtin_mul_overflow(*result_out, base, result_out)) ||
            (exponent > 1 && __builtin_mul_overflow(base, base, &base)))
            return true;
    }
    return false;
}

static jj_value integer_arithmetic(jj_render *render, jj_operator operation, int64_t left, int64_t right)
{
    int64_t result = 0;
    bool overflows = false;
    if (operation == JJ_ADD) {
        overflows = __builtin_add_overflow(left, right, &result);
    } else if (operation == JJ_SUBTRACT) {
        overflows = __builtin_sub_overflow(left, right, &result);
    } else if (operation == JJ_MULTIPLY || (operation == JJ_FLOOR_DIVIDE && right == -1)) {
        overflows = __builtin_mul_overflow(left, right, &result);
    } else if (operation == JJ_POWER) {
        overflows = power_overflows(left, right, &result);
    } else if (right != -1 && right != 0) { /* Python rounds a quotient down, and C toward zero */
        bool inexact = left % right && (left < 0) != (right < 0);
        result = operation == JJ_MODULO ? left % right + (inexact ? right : 0) : left / right - inexact;
    }
    if (overflows)
        JJ_LACKS(render, "an integer beyond 64 bits");
    return jj_int(result);
}

static double real_arithmetic(jj_operator operation, double left, double right)
{
    switch (operation) {
    case JJ_ADD:
        return left + right;
    case JJ_SUBTRACT:
        return left - right;
    case JJ_MULTIPLY:
        return left * right;
    case JJ_DIVIDE:
        return left / right;
    case JJ_POWER:
        return pow(left, right);
    default:
        break;
    }
    double rest = fmod(left, right);
    rest = rest == 0 ? copysign(0, right) : (rest < 0) != (right < 0) ? rest + right : rest;
    return operation == JJ_MODULO ? rest : copysign(round((left - rest) / right), left / right);
}

static bool is_joinable(jj_value value)
{
    return value.kind == JJ_STRING || value.kind == JJ_LIST || value.kind == JJ_TUPLE;
}

static jj_value arithmetic(jj_render *render, jj_operator operation, jj_value left, jj_value right)
{
    if (operation == JJ_ADD && is_joinable(left)) {
        if (right.kind != left.kind)
            jj_wrong_type(render, jj_type_name(left), right);
        return left.markup || right.markup ? concatenate(render, jj_escape(render, left), jj_escape(render, right))
                                           : concatenate(render, left, right);
    }
    if (operation == JJ_MULTIPLY && is_joinable(left))
        return repeat(render, left, jj_need_integer(render, right));
    if (operation == JJ_MULTIPLY && is_joinable(right))
        return repeat(render, right, jj_need_integer(render, left));
    if (operation == JJ_MODULO && left.kind == JJ_STRING)
        return jj_percent_format(render, left.text, right);
    double first = jj_need_real(render, left), second = jj_need_real(render, right);
    bool inverts = operation == JJ_POWER && second < 0;
    if (inverts ? first == 0 : operation >= JJ_DIVIDE && operation <= JJ_MODULO && second == 0)
        JJ_FAIL(render, "division by zero");
    if (jj_is_integer(left) && jj_is_integer(right) && operation != JJ_DIVIDE && !inverts)
        return integer_arithmetic(render, operation, left.integer, right.integer);
    return jj_float(real_arithmetic(operation, first, second));
}

static bool contains(jj_render *render, jj_value whole, jj_value part)
{
    if (whole.kind == JJ_STRING)
        return jj_search(render, whole.text, jj_need_text(render, part)) != SIZE_MAX;
    if (whole.kind == JJ_DICT)
        return jj_find(render, whole.items, part).kind != JJ_ABSENT;
    jj_items items = jj_iterate(render, whole);
    for (size_t i = 0; i < items.count; i++) {
        if (jj_equal(render, items.at[i], part))
            return true;
    }
    return false;
}

jj_value jj_operate(jj_render *render, jj_operator operation, jj_value left, jj_value right)
{
    switch (operation) {
    case JJ_JOIN:
        return concatenate(render, as_plain_string(render, left), as_plain_string(render, right));
    case JJ_EQUAL:
    case JJ_UNEQUAL:
        return jj_bool(jj_equal(render, left, right) == (operation == JJ_EQUAL));
    case JJ_LESS:
    case JJ_AT_MOST:
        return jj_bool(jj_less(render, left, right) || (operation == JJ_AT_MOST && jj_equal(render, left, right)));
    case JJ_GREATER:
    case JJ_AT_LEAST:
        return jj_operate(render, operation == JJ_GREATER ? JJ_LESS : JJ_AT_MOST, right, left);
    case JJ_IN:
    case JJ_NOT_IN:
        return jj_bool(contains(render, right, left) == (operation == JJ_IN));
    default:
        return arithmetic(render, operation, left, right);
    }
}

jj_value jj_negate(jj_render *render, jj_value value)
{
    return value.kind == JJ_FLOAT ? jj_float(-value.real) : arithmetic(render, JJ_SUBTRACT, jj_int(0), value);
}
