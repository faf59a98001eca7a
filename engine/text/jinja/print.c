/* Values as text: Python's str(), repr() and json.dumps(). */
#include "engine/text/jinja/value.h"

#include "base/arith.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <utf8proc.h>

enum { MAX_DIGITS = 17, STEPS_PER_TRY = 16 };

typedef struct printer {
    jj_render *render;
    const jj_json_style *json; /* NULL for repr */
    size_t level;
    jj_buffer out;
} printer;

static void put(printer *p, const char *text)
{
    jj_write(p->render, &p->out, hx_text_from(text));
}

/* The fewest digits that read back as `real`, in the form d.ddde+x. */
static void shortest(jj_render *render, double real, char text[32])
{
    for (int decimals = 0; decimals < MAX_DIGITS; decimals++) {
        jj_spend(render, STEPS_PER_TRY);
        snprintf(text, 32, "%#.*e", decimals, real);
        double back = strtod(text, NULL);
        /* Above a power of two the gap is twice as wide, so the next number up may do where the nearest does not. */
        if (back < real && decimals && text[decimals + 1] < '9') {
            text[decimals + 1]++;
            back = strtod(text, NULL);
        }
        if (back == real)
            return;
    }
}

static void print_real(printer *p, double real)
{
    if (signbit(real) && !isnan(real))
        put(p, "-");
    if (!isfinite(real)) {
        put(p, isnan(real) ? (p->json ? "NaN" : "nan") : (p->json ? "Infinity" : "inf"));
        return;
    }
    char text[32], digits[] = "00000000000000000000";
    shortest(p->render, fabs(real), text);
    int count = (int)strcspn(text, "e") - 1, exponent = (int)strtol(text + count + 2, NULL, 10);
    digits[0] = text[0];
    memcpy(digits + 1, text + 2, (size_t)count - 1);
    if (exponent < -4 || exponent >= 16)
        jj_write_format(p->render, &p->out, "%.*s%s", count > 1 ? count + 1 : 1, text, text + count + 1);
    else if (exponent < 0)
        jj_write_format(p->render, &p->out, "0.%.*s%.*s", -exponent - 1, "000", count, digits);
    else
        jj_write_format(p->render, &p->out, "%.*s.%.*s", exponent + 1, digits, HX_MAX(count - exponent - 1, 1),
                        digits + exponent + 1);
}

static bool needs_escape(const printer *p, int32_t character, char quote)
{
    if (character < 0x7f)
        return character < ' ' || character == quote || character == '\\';
    if (p->json)
        return p->json->ascii;
    utf8proc_category_t category = utf8proc_category(character); /* from ZS on lie separators and controls */
    return category == UTF8PROC_CATEGORY_CN || category >= UTF8PROC_CATEGORY_ZS;
}

static void print_escape(printer *p, uint32_t character)
{
    static const char NAMED[] = "\n\r\t\\\"'\b\f", NAMES[] = "nrt\\\"'bf";
    const char *named = character < 0x7f ? memchr(NAMED, (int)character, p->json ? 8 : 6) : NULL;
    if (named)
        put(p, (char[]){'\\', NAMES[named - NAMED], 0});
    else if (character > 0xffff && p->json)
        jj_write_format(p->render, &p->out, "\\u%04x\\u%04x", 0xd7c0 + (character >> 10), 0xdc00 + (character & 0x3ff));
    else if (character > 0xffff)
        jj_write_format(p->render, &p->out, "\\U%08x", character);
    else
        jj_write_format(p->render, &p->out, character > 0xff || p->json ? "\\u%04x" : "\\x%02x", character);
}

static void print_quoted(printer *p, hx_text text)
{
    bool double_quotes = p->json || (memchr(text.bytes, '\'', text.size) && !memchr(text.bytes, '"', text.size));
    const char *quote = double_quotes ? "\"" : "'";
    size_t written = 0;
    jj_spend(p->render, text.size / 4);
    put(p, quote);
    for (size_t end = 0; end < text.size;) {
        size_t begin = end;
        int32_t character = hx_utf8_next(text, &end);
        if (needs_escape(p, character, *quote)) {
            jj_write(p->render, &p->out, hx_text_slice(text, written, begin));
            print_escape(p, (uint32_t)character);
            written = end;
        }
    }
    jj_write(p->render, &p->out, hx_text_slice(text, written, text.size));
    put(p, quote);
}

static void print(printer *p, jj_value value);

static void break_line(printer *p)
{
    if (!p->json || !p->json->indents)
        return;
    put(p, "\n");
    for (size_t i = 0; i < p->level; i++)
        jj_write(p->render, &p->out, p->json->indent);
}

static void print_entry(printer *p, jj_items entry)
{
    jj_value key = entry.at[0];
    if (p->json && key.kind > JJ_STRING)
        jj_wrong_type(p->render, "a string or a number as a key of JSON", key);
    print(p, p->json && key.kind != JJ_STRING ? jj_string(jj_json(p->render, key, p->json)) : key);
    jj_write(p->render, &p->out, p->json ? p->json->colon : hx_text_from(": "));
    print(p, entry.at[1]);
}

static void print_collection(printer *p, jj_value value)
{
    bool dict = value.kind == JJ_DICT, tuple = value.kind == JJ_TUPLE && !p->json;
    jj_items items = dict ? jj_entries(p->render, value) : value.items;
    if (dict && p->json && p->json->sorted)
        items = jj_sort(p->render, items, items.at, false);
    jj_enter(p->render);
    put(p, dict ? "{" : tuple ? "(" : "[");
    p->level++;
    for (size_t i = 0; i < items.count; i++) {
        if (i)
            jj_write(p->render, &p->out, p->json ? p->json->comma : hx_text_from(", "));
        break_line(p);
        if (dict)
            print_entry(p, items.at[i].items);
        else
            print(p, items.at[i]);
    }
    p->level--;
    if (items.count)
        break_line(p);
    put(p, dict ? "}" : !tuple ? "]" : items.count == 1 ? ",)" : ")");
    jj_leave(p->render);
}

static void print(printer *p, jj_value value)
{
    if (value.kind == JJ_NONE)
        put(p, p->json ? "null" : "None");
    else if (value.kind == JJ_BOOL)
        put(p, value.integer ? (p->json ? "true" : "True") : (p->json ? "false" : "False"));
    else if (value.kind == JJ_INT)
        jj_write_format(p->render, &p->out, "%" PRId64, value.integer);
    else if (value.kind == JJ_FLOAT)
        print_real(p, value.real);
    else if (value.kind == JJ_STRING)
        print_quoted(p, value.text);
    else if (value.kind == JJ_LIST || value.kind == JJ_TUPLE || value.kind == JJ_DICT)
        print_collection(p, value);
    else if (p->json || value.kind == JJ_ABSENT)
        jj_wrong_type(p->render, "a JSON value", value);
    else if (value.kind == JJ_UNDEFINED)
        put(p, "Undefined");
    else
        JJ_LACKS(p->render, "printing %s", jj_type_name(value));
}

hx_text jj_json(jj_render *render, jj_value value, const jj_json_style *style)
{
    printer p = {.render = render, .json = style};
    print(&p, value);
    return jj_buffer_text(&p.out);
}

hx_text jj_repr(jj_render *render, jj_value value)
{
    return jj_json(render, value, NULL);
}

hx_text jj_str(jj_render *render, jj_value value)
{
    return value.kind == JJ_STRING      ? value.text
           : value.kind == JJ_UNDEFINED ? hx_text_from("")
                                        : jj_repr(render, value);
}

jj_value jj_escape(jj_render *render, jj_value value)
{
    static const char SPECIAL[] = "&<>\"'", *const ENTITIES[] = {"&amp;", "&lt;", "&gt;", "&#34;", "&#39;"};
    if (value.markup)
        return value;
    hx_text text = jj_str(render, value);
    jj_buffer out = {0};
    for (size_t i = 0; i < text.size; i++) {
        const char *special = memchr(SPECIAL, text.bytes[i], HX_COUNT(ENTITIES));
        jj_write(render, &out, special ? hx_text_from(ENTITIES[special - SPECIAL]) : hx_text_slice(text, i, i + 1));
    }
    return (jj_value){.kind = JJ_STRING, .markup = true, .text = jj_buffer_text(&out)};
}
