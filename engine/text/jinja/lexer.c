#include "engine/text/jinja/lexer.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>

typedef struct lexer {
    jj_render *render;
    const char *start, *at, *end; /* a NUL lies at `end` */
    jj_buffer tokens;
} lexer;

static void move_to(lexer *l, const char *place)
{
    for (; l->at < place; l->at++)
        l->render->line += *l->at == '\n';
}

static void emit(lexer *l, jj_token_kind kind, hx_text text, jj_value literal)
{
    jj_append(l->render, &l->tokens, &(jj_token){kind, l->render->line, text, literal}, sizeof(jj_token));
}

static hx_text between(const char *begin, const char *end)
{
    return (hx_text){begin, (size_t)(end - begin)};
}

static void take(lexer *l, jj_token_kind kind, const char *end, jj_value literal)
{
    emit(l, kind, between(l->at, end), literal);
    move_to(l, end);
}

static const char *after_space(const lexer *l, const char *place)
{
    return jj_strip_space(l->render, between(place, l->end), JJ_LEFT).bytes;
}

/* Where the text goes on if a tag ends at `place` with `closer`; otherwise NULL. */
static const char *after_closer(const lexer *l, const char *place, const char *closer, bool trims)
{
    bool strips = *place == '-', keeps = *place == '+' && trims;
    place += strips || keeps;
    if (strncmp(place, closer, 2) != 0)
        return NULL;
    return strips ? after_space(l, place + 2) : place + 2 + (trims && !keeps && place[2] == '\n');
}

static const char *inside_of(const char *tag)
{
    return tag + 2 + (tag[2] == '-' || tag[2] == '+');
}

/* The same for a whole tag that holds only `word`. */
static const char *after_tag(const lexer *l, const char *tag, const char *word, bool trims)
{
    if (strncmp(tag, "{%", 2) != 0)
        return NULL;
    const char *inside = after_space(l, inside_of(tag));
    return strncmp(inside, word, strlen(word)) ? NULL
                                               : after_closer(l, after_space(l, inside + strlen(word)), "%}", trims);
}

static void take_text(lexer *l, const char *tag)
{
    hx_text text = between(l->at, tag);
    if (tag < l->end && tag[2] == '-') {
        text = jj_strip_space(l->render, text, JJ_RIGHT);
    } else if (tag < l->end && tag[2] != '+' && tag[1] != '{') {
        const char *line = tag;
        while (line > l->at && line[-1] != '\n')
            line--;
        if ((line == l->start || line[-1] == '\n') && after_space(l, line) == tag)
            text = between(l->at, line);
    }
    if (text.size)
        emit(l, JJ_TOKEN_TEXT, text, jj_string(text));
    move_to(l, tag);
}

static int digit_value(char c)
{
    return isdigit((unsigned char)c) ? c - '0' : isxdigit((unsigned char)c) ? tolower((unsigned char)c) - 'a' + 10 : 16;
}

/* `place` is just past a backslash. Returns the end of the escape. */
static const char *unescape(lexer *l, const char *place, jj_buffer *text)
{
    static const char NAMES[] = "ntrabfv\\'\"", NAMED[] = "\n\t\r\a\b\f\v\\'\"";
    const char *name = *place ? strchr(NAMES, *place) : NULL;
    int digits = *place == 'x' ? 2 : *place == 'u' ? 4 : *place == 'U' ? 8 : 0, base = digits ? 16 : 8, count = 0;
    if (name || *place == '\n') {
        jj_append(l->render, text, name ? &NAMED[name - NAMES] : "", name != NULL);
        return place + 1;
    }
    if (*place == 'N' || (unsigned char)*place > 0x7f)
        JJ_LACKS(l->render, "a backslash before N or before a character outside ASCII");
    uint32_t character = 0;
    for (place += digits > 0; count < (digits ? digits : 3) && digit_value(*place) < base; count++)
        character = character * (uint32_t)base + (uint32_t)digit_value(*place++);
    if (count < digits)
        JJ_FAIL(l->render, "an escape lacks some of its %d digits", digits);
    jj_write_character(l->render, text, count ? (int32_t)character : '\\');
    return place;
}

static void take_string(lexer *l)
{
    jj_buffer text = {0};
    const char *place = l->at + 1;
    while (*place != *l->at) {
        if (place == l->end)
            JJ_FAIL(l->render, "a string is not closed");
        if (*place == '\\')
            place = unescape(l, place + 1, &text);
        else
            jj_append(l->render, &text, place++, 1);
    }
    take(l, JJ_TOKEN_LITERAL, place + 1, jj_string(jj_buffer_text(&text)));
}

static const char *copy_digits(lexer *l, const char *place, int base, jj_buffer *digits)
{
    for (; digit_value(place[*place == '_']) < base; place++) {
        place += *place == '_';
        jj_append(l->render, digits, place, 1);
    }
    return place;
}

static void take_number(lexer *l)
{
    int mark = l->at[0] == '0' ? tolower((unsigned char)l->at[1]) : 0;
    int base = mark == 'x' ? 16 : mark == 'o' ? 8 : mark == 'b' ? 2 : 10;
    jj_buffer digits = {0};
    const char *whole_end = copy_digits(l, l->at + (base == 10 ? 0 : 2), base, &digits), *end = whole_end;
    if (base == 10 && l->at[-1] != '.') { /* x.0.1 is two lookups */
        if (*end == '.' && digit_value(end[1]) < 10) {
            jj_append(l->render, &digits, ".", 1);
            end = copy_digits(l, end + 1, 10, &digits);
        }
        size_t lead = *end != 'e' && *end != 'E' ? 0 : end[1] == '-' || end[1] == '+' ? 2 : 1;
        if (lead && digit_value(end[lead]) < 10) {
            jj_append(l->render, &digits, end, lead);
            end = copy_digits(l, end + lead, 10, &digits);
        }
    }
    jj_append(l->render, &digits, "", 1);
    const char *text = jj_buffer_text(&digits).bytes;
    errno = 0;
    jj_value number = end == whole_end ? jj_int(strtoll(text, NULL, base)) : jj_float(strtod(text, NULL));
    if (errno && number.kind == JJ_INT)
        JJ_LACKS(l->render, "an integer beyond 64 bits");
    take(l, JJ_TOKEN_LITERAL, end, number);
}

static void take_name_or_symbol(lexer *l)
{
    const char *end = l->at;
    while (isalnum((unsigned char)*end) || *end == '_' || (unsigned char)*end > 0x7f)
        end++;
    if (end > l->at) {
        take(l, JJ_TOKEN_NAME, end, JJ_NONE_VALUE);
        return;
    }
    if (!*end || !strchr("+-*/%~[](){}=!<>.:|,", *end))
        JJ_FAIL(l->render, "unexpected character '%c'", *end ? *end : ' ');
    bool doubled = strchr("*/", *end) ? end[1] == *end : strchr("=!<>", *end) && end[1] == '=';
    take(l, JJ_TOKEN_SYMBOL, end + 1 + doubled, JJ_NONE_VALUE);
}

static void take_code(lexer *l)
{
    bool block = l->at[1] == '%';
    const char *closer = block ? "%}" : "}}", *after = NULL;
    unsigned first_line = l->render->line;
    emit(l, JJ_TOKEN_SYMBOL, (hx_text){l->at, 2}, JJ_NONE_VALUE);
    move_to(l, inside_of(l->at));
    for (int braces = 0;;) {
        move_to(l, after_space(l, l->at));
        after = braces > 0 ? NULL : after_closer(l, l->at, closer, block);
        if (after)
            break;
        if (l->at == l->end) {
            l->render->line = first_line;
            JJ_FAIL(l->render, "a tag lacks its %s", closer);
        }
        braces += (*l->at == '{') - (*l->at == '}');
        if (*l->at == '"' || *l->at == '\'')
            take_string(l);
        else if (isdigit((unsigned char)*l->at))
            take_number(l);
        else
            take_name_or_symbol(l);
    }
    emit(l, JJ_TOKEN_SYMBOL, hx_text_from(closer), JJ_NONE_VALUE);
    move_to(l, after);
}

/* Passes a comment, or takes a raw block's text, from `place` on. */
static void take_inert(lexer *l, const char *place, bool raw)
{
    move_to(l, place);
    for (; place < l->end; place++) {
        const char *after = raw ? after_tag(l, place, "endraw", true) : after_closer(l, place, "#}", true);
        if (after) {
            if (raw)
                take_text(l, place);
            move_to(l, after);
            return;
        }
    }
    JJ_FAIL(l->render, "%s is not closed", raw ? "a raw block" : "a comment");
}

/* Jinja reads every kind of line end as \n, and drops one at the very end. */
static hx_text normalize_lines(jj_render *render, hx_text source)
{
    char *copy = jj_allocate(render, source.size + 1);
    size_t size = 0;
    for (size_t i = 0; i < source.size; i++) {
        if (source.bytes[i] == '\r')
            copy[size++] = '\n';
        else if (source.bytes[i] != '\n' || !i || source.bytes[i - 1] != '\r')
            copy[size++] = source.bytes[i];
    }
    if (size && copy[size - 1] == '\n')
        copy[--size] = '\0';
    return (hx_text){copy, size};
}

const jj_token *jj_lex(jj_render *render, hx_text source)
{
    source = normalize_lines(render, source);
    lexer l = {.render = render, .start = source.bytes, .at = source.bytes, .end = source.bytes + source.size};
    render->line = 1;
    while (l.at < l.end) {
        const char *tag = l.at;
        while (tag < l.end && !(tag[0] == '{' && (tag[1] == '{' || tag[1] == '%' || tag[1] == '#')))
            tag++;
        take_text(&l, tag);
        const char *raw = after_tag(&l, tag, "raw", false);
        if (raw || (tag < l.end && tag[1] == '#'))
            take_inert(&l, raw ? raw : inside_of(tag), raw);
        else if (tag < l.end)
            take_code(&l);
    }
    emit(&l, JJ_TOKEN_END, hx_text_from("the end"), JJ_NONE_VALUE);
    return l.tokens.bytes;
}
