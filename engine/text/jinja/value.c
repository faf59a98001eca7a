#include "engine/text/jinja/value.h"

#include "base/arith.h"

jj_value jj_collection(jj_render *render, jj_kind kind, jj_items items)
{
    if (kind != JJ_GENERATOR)
        return (jj_value){.kind = kind, .items = items};
    jj_items *unread = jj_allocate(render, sizeof *unread);
    *unread = items;
    return (jj_value){.kind = kind, .unread = unread};
}

static jj_value outside_string(jj_render *render, hx_text text)
{
    jj_set_origin(render, text, HX_FROM_CALLER);
    return jj_string(text);
}

static jj_value from_json_container(jj_render *render, const json_t *json)
{
    size_t count = json_array_size(json) + 2 * json_object_size(json), i = 0;
    jj_value *items = jj_allocate(render, count * sizeof *items);
    jj_enter(render);
    for (; i < json_array_size(json); i++)
        items[i] = jj_from_json(render, json_array_get(json, i));
    json_t *object = (json_t *)json; /* Jansson's iterators only read */
    for (void *entry = json_object_iter(object); entry; entry = json_object_iter_next(object, entry)) {
        items[i++] = outside_string(render, (hx_text){json_object_iter_key(entry), json_object_iter_key_len(entry)});
        items[i++] = jj_from_json(render, json_object_iter_value(entry));
    }
    jj_leave(render);
    return jj_collection(render, json_is_array(json) ? JJ_LIST : JJ_DICT, (jj_items){items, count});
}

jj_value jj_from_json(jj_render *render, const json_t *json)
{
    switch (json_typeof(json)) {
    case JSON_STRING:
        return outside_string(render, hx_json_string(json));
    case JSON_INTEGER:
        return jj_int(json_integer_value(json));
    case JSON_REAL:
        return jj_float(json_real_value(json));
    case JSON_TRUE:
    case JSON_FALSE:
        return jj_bool(json_is_true(json));
    case JSON_NULL:
        return JJ_NONE_VALUE;
    default:
        return from_json_container(render, json);
    }
}

void jj_push(jj_render *render, jj_buffer *buffer, jj_value value)
{
    jj_append(render, buffer, &value, sizeof value);
}

static size_t place_of(jj_render *render, jj_items pairs, jj_value key)
{
    size_t place = 0;
    for (; place < pairs.count; place += 2) {
        const jj_value *other = &pairs.at[place];
        bool differs = key.kind == JJ_STRING && other->kind == JJ_STRING && other->text.size != key.text.size;
        if (!differs && jj_equal(render, *other, key))
            break;
    }
    jj_spend(render, place / 8);
    return place;
}

jj_value jj_find(jj_render *render, jj_items pairs, jj_value key)
{
    size_t place = place_of(render, pairs, key);
    return place < pairs.count ? pairs.at[place + 1] : (jj_value){0};
}

void jj_put(jj_render *render, jj_buffer *pairs, jj_value key, jj_value value)
{
    jj_items items = jj_pile_items(pairs);
    size_t place = place_of(render, items, key);
    if (place < items.count)
        ((jj_value *)pairs->bytes)[place + 1] = value;
    else
        jj_append(render, pairs, (jj_value[]){key, value}, 2 * sizeof value);
}

const char *jj_type_name(jj_value value)
{
    static const char *const NAMES[] = {[JJ_ABSENT] = "a missing argument",
                                        [JJ_UNDEFINED] = "an undefined value",
                                        [JJ_NONE] = "none",
                                        [JJ_BOOL] = "a boolean",
                                        [JJ_INT] = "an integer",
                                        [JJ_FLOAT] = "a float",
                                        [JJ_STRING] = "a string",
                                        [JJ_LIST] = "a list",
                                        [JJ_TUPLE] = "a tuple",
                                        [JJ_VIEW] = "a range or view",
                                        [JJ_DICT] = "a dict",
                                        [JJ_GENERATOR] = "a generator",
                                        [JJ_NAMESPACE] = "a namespace",
                                        [JJ_LOOP] = "a loop",
                                        [JJ_MACRO] = "a macro",
                                        [JJ_BUILTIN] = "a function"};
    return NAMES[value.kind];
}

void jj_wrong_type(jj_render *render, const char *wanted, jj_value value)
{
    if (value.kind == JJ_UNDEFINED)
        JJ_FAIL(render, "'%.*s' is undefined", JJ_SHOW(value.text));
    JJ_FAIL(render, "%s is needed, not %s", wanted, jj_type_name(value));
}

hx_text jj_need_text(jj_render *render, jj_value value)
{
    if (value.kind != JJ_STRING)
        jj_wrong_type(render, "a string", value);
    return value.text;
}

int64_t jj_need_integer(jj_render *render, jj_value value)
{
    if (!jj_is_integer(value))
        jj_wrong_type(render, "an integer", value);
    return value.integer;
}

double jj_need_real(jj_render *render, jj_value value)
{
    if (!jj_is_number(value))
        jj_wrong_type(render, "a number", value);
    return value.kind == JJ_FLOAT ? value.real : (double)value.integer;
}

bool jj_truth(jj_value value)
{
    if (jj_is_number(value))
        return value.kind == JJ_FLOAT ? value.real != 0 : value.integer != 0;
    if (value.kind == JJ_STRING)
        return value.text.size;
    if (jj_is_sequence(value) || value.kind == JJ_DICT)
        return value.items.count;
    return value.kind > JJ_NONE;
}

/* Wide enough to hold either kind exactly. */
static long double exact(jj_value number)
{
    return number.kind == JJ_FLOAT ? (long double)number.real : (long double)number.integer;
}

static size_t common_items(jj_render *render, jj_items left, jj_items right)
{
    size_t count = 0;
    jj_enter(render);
    while (count < left.count && count < right.count && jj_equal(render, left.at[count], right.at[count]))
        count++;
    jj_leave(render);
    return count;
}

static bool same_entries(jj_render *render, jj_items left, jj_items right)
{
    bool same = left.count == right.count;
    jj_enter(render);
    for (size_t i = 0; same && i < left.count; i += 2)
        same = jj_equal(render, left.at[i + 1], jj_find(render, right, left.at[i]));
    jj_leave(render);
    return same;
}

bool jj_equal(jj_render *render, jj_value left, jj_value right)
{
    jj_spend_bytes(render,
                   left.kind == JJ_STRING && right.kind == JJ_STRING ? HX_MIN(left.text.size, right.text.size) : 0);
    if (jj_is_number(left) && jj_is_number(right))
        return exact(left) == exact(right);
    if (left.kind != right.kind)
        return false;
    if (jj_is_sequence(left))
        return left.items.count == right.items.count &&
               common_items(render, left.items, right.items) == left.items.count;
    switch (left.kind) {
    case JJ_STRING:
        return hx_text_equal(left.text, right.text);
    case JJ_DICT:
        return same_entries(render, left.items, right.items);
    case JJ_NAMESPACE:
        return left.buffer == right.buffer;
    default: /* the rest that have an identity keep it in the first pointer */
        return left.kind <= JJ_NONE || left.unread == right.unread;
    }
}

bool jj_less(jj_render *render, jj_value left, jj_value right)
{
    if (jj_is_number(left) && jj_is_number(right))
        return exact(left) < exact(right);
    if (left.kind == JJ_STRING && right.kind == JJ_STRING) {
        size_t size = HX_MIN(left.text.size, right.text.size);
        jj_spend_bytes(render, size);
        int order = memcmp(left.text.bytes, right.text.bytes, size);
        return order ? order < 0 : left.text.size < right.text.size;
    }
    if (left.kind != right.kind || !jj_is_sequence(left))
        JJ_FAIL(render, "%s and %s have no order", jj_type_name(left), jj_type_name(right));
    size_t common = common_items(render, left.items, right.items);
    if (common == left.items.count || common == right.items.count)
        return left.items.count < right.items.count;
    jj_enter(render);
    bool less = jj_less(render, left.items.at[common], right.items.at[common]);
    jj_leave(render);
    return less;
}

size_t jj_length(jj_render *render, jj_value value)
{
    if (jj_is_sequence(value) || value.kind == JJ_DICT)
        return value.items.count / (value.kind == JJ_DICT ? 2 : 1);
    if (value.kind == JJ_UNDEFINED)
        return 0;
    if (value.kind != JJ_STRING)
        jj_wrong_type(render, "something with a length", value);
    jj_spend_bytes(render, value.text.size);
    size_t count = 0;
    for (size_t i = 0; i < value.text.size; i++)
        count += !hx_utf8_is_continuation(value.text.bytes[i]);
    return count;
}

jj_items jj_iterate(jj_render *render, jj_value value)
{
    if (jj_is_sequence(value))
        return value.items;
    if (value.kind == JJ_GENERATOR) {
        jj_items items = *value.unread;
        value.unread->count = 0;
        return items;
    }
    if (value.kind != JJ_STRING && value.kind != JJ_DICT && value.kind != JJ_UNDEFINED)
        jj_wrong_type(render, "something to loop over", value);
    size_t count = jj_length(render, value);
    jj_spend(render, count);
    jj_value *items = jj_allocate(render, count * sizeof *items);
    for (size_t i = 0, end = 0; i < count; i++) {
        size_t begin = end;
        if (value.kind == JJ_STRING)
            hx_utf8_next(value.text, &end);
        items[i] = value.kind == JJ_STRING ? jj_string(hx_text_slice(value.text, begin, end)) : value.items.at[2 * i];
    }
    return (jj_items){items, count};
}

jj_items jj_entries(jj_render *render, jj_value dict)
{
    if (dict.kind != JJ_DICT)
        jj_wrong_type(render, "a dict", dict);
    jj_buffer entries = {0};
    for (size_t i = 0; i < dict.items.count; i += 2)
        jj_push(render, &entries, jj_collection(render, JJ_TUPLE, (jj_items){dict.items.at + i, 2}));
    return jj_pile_items(&entries);
}

/* A merge sort, since a failure must not jump out of qsort. */
jj_items jj_sort(jj_render *render, jj_items items, const jj_value *keys, bool reverse)
{
    size_t count = items.count;
    size_t *order = jj_allocate(render, count * sizeof *order), *merged = jj_allocate(render, count * sizeof *merged);
    for (size_t i = 0; i < count; i++)
        order[i] = i;
    for (size_t width = 1; width < count; width *= 2) {
        jj_spend(render, count);
        for (size_t begin = 0; begin < count; begin += 2 * width) {
            size_t middle = HX_MIN(begin + width, count), end = HX_MIN(middle + width, count);
            for (size_t i = begin, a = begin, b = middle; i < end; i++) {
                bool second = a == middle ||
                              (b < end && jj_less(render, keys[order[reverse ? a : b]], keys[order[reverse ? b : a]]));
                merged[i] = order[second ? b++ : a++];
            }
        }
        memcpy(order, merged, count * sizeof *order);
    }
    jj_buffer sorted = {0};
    for (size_t i = 0; i < count; i++)
        jj_push(render, &sorted, items.at[order[i]]);
    return jj_pile_items(&sorted);
}
