/* The methods of strings, and the filters that share their code. A filter first turns its subject into a string. */
#include "engine/text/jinja/builtin.h"

#include <utf8proc.h>

typedef enum casing { LOWER, UPPER, CAPITALIZED, TITLE_METHOD, TITLE_FILTER } casing;
typedef enum character_class { SPACES, DIGITS, LETTERS, LETTERS_OR_NUMBERS, SMALL, CAPITALS } character_class;

enum { SHARP_S = 0xdf, DOTTED_I = 0x130, SIGMA = 0x3a3, FINAL_SIGMA = 0x3c2 };

static hx_text subject_of(const jj_call *call)
{
    return jj_str(call->render, call->subject);
}

/* A result that stays markup if the subject was. */
static jj_value like_subject(const jj_call *call, hx_text text)
{
    return (jj_value){.kind = JJ_STRING, .markup = call->subject.markup, .text = text};
}

bool jj_is_space(int32_t character)
{
    return hx_unicode_is_space(character) || (character >= 0x1c && character <= 0x1f);
}

size_t jj_search(jj_render *render, hx_text text, hx_text part)
{
    const char *found = memmem(text.bytes, text.size, part.bytes, part.size);
    jj_spend_bytes(render, (found ? (size_t)(found - text.bytes) : text.size) + part.size);
    return found ? (size_t)(found - text.bytes) : SIZE_MAX;
}

static size_t search_backward(jj_render *render, hx_text text, hx_text part)
{
    for (size_t end = text.size; end + 1 > part.size; end--) {
        jj_spend_bytes(render, part.size);
        if (!memcmp(text.bytes + end - part.size, part.bytes, part.size))
            return end - part.size;
    }
    return SIZE_MAX;
}

/* Takes from one side the characters that are in `set`, or with `members` false those that are not. NULL is space. */
static hx_text strip_side(jj_render *render, hx_text text, jj_sides side, const hx_text *set, bool members)
{
    while (text.size) {
        size_t cut = side == JJ_LEFT ? 0 : text.size;
        int32_t character = side == JJ_LEFT ? hx_utf8_next(text, &cut) : hx_utf8_previous(text, &cut);
        hx_text before = hx_text_slice(text, 0, cut), after = hx_text_slice(text, cut, text.size);
        jj_spend(render, 1);
        if ((set ? jj_search(render, *set, side == JJ_LEFT ? before : after) != SIZE_MAX : jj_is_space(character)) !=
            members)
            break;
        text = side == JJ_LEFT ? after : before;
    }
    return text;
}

static hx_text strip_set(jj_render *render, hx_text text, jj_sides sides, const hx_text *set)
{
    text = sides & JJ_LEFT ? strip_side(render, text, JJ_LEFT, set, true) : text;
    return sides & JJ_RIGHT ? strip_side(render, text, JJ_RIGHT, set, true) : text;
}

hx_text jj_strip_space(jj_render *render, hx_text text, jj_sides sides)
{
    return strip_set(render, text, sides, NULL);
}

static jj_value strip(const jj_call *call)
{
    bool has_set = jj_is_given(call->given[0]);
    hx_text set = has_set ? jj_need_text(call->render, call->given[0]) : (hx_text){0};
    return like_subject(call,
                        strip_set(call->render, subject_of(call), (jj_sides)call->variant, has_set ? &set : NULL));
}

static bool is_cased(int32_t character)
{
    utf8proc_category_t category = utf8proc_category(character);
    return category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LT;
}

static bool wants_capital(casing style, int32_t previous, bool first)
{
    if (style == TITLE_FILTER)
        return first || jj_is_space(previous) || (previous && previous < 0x7f && strchr("-({[<", previous));
    return style == UPPER || (style == CAPITALIZED && first) || (style == TITLE_METHOD && !is_cased(previous));
}

static hx_text change_case(jj_render *render, hx_text text, casing style)
{
    jj_buffer out = {0};
    int32_t previous = 0;
    for (size_t end = 0; end < text.size;) {
        bool capital = wants_capital(style, previous, !end), whole = style == UPPER || style == TITLE_FILTER;
        hx_origin origin = jj_origin_of(render, text.bytes + end);
        size_t written = out.size;
        int32_t character = hx_utf8_next(text, &end);
        if (capital && character == SHARP_S)
            jj_write(render, &out, hx_text_from(whole ? "SS" : "Ss"));
        else if (capital)
            jj_write_character(render, &out, whole ? utf8proc_toupper(character) : utf8proc_totitle(character));
        else if (character == DOTTED_I)
            jj_write(render, &out, hx_text_from("i\u0307"));
        else if (character == SIGMA && is_cased(previous) &&
                 (end == text.size || !is_cased(hx_utf8_next(text, &(size_t){end}))))
            jj_write_character(render, &out, FINAL_SIGMA);
        else
            jj_write_character(render, &out, utf8proc_tolower(character));
        jj_mark_origin(render, &out, written, origin);
        previous = character;
    }
    return jj_buffer_text(&out);
}

hx_text jj_lower(jj_render *render, hx_text text)
{
    return change_case(render, text, LOWER);
}

static jj_value with_case(const jj_call *call)
{
    return like_subject(call, change_case(call->render, subject_of(call), (casing)call->variant));
}

static bool is_in_class(int32_t character, character_class wanted)
{
    utf8proc_category_t category = utf8proc_category(character);
    bool letter = category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LO;
    const bool answers[] = {[SPACES] = jj_is_space(character),
                            [DIGITS] = category == UTF8PROC_CATEGORY_ND,
                            [LETTERS] = letter,
                            [LETTERS_OR_NUMBERS] =
                                letter || (category >= UTF8PROC_CATEGORY_ND && category <= UTF8PROC_CATEGORY_NO),
                            [SMALL] = category == UTF8PROC_CATEGORY_LL,
                            [CAPITALS] = category == UTF8PROC_CATEGORY_LU};
    return answers[wanted];
}

static jj_value is_all(const jj_call *call)
{
    hx_text text = call->subject.text;
    bool any = false;
    jj_spend(call->render, text.size);
    for (size_t end = 0; end < text.size;) {
        int32_t character = hx_utf8_next(text, &end);
        if (call->variant >= SMALL && !is_cased(character))
            continue;
        if (!is_in_class(character, (character_class)call->variant))
            return jj_bool(false);
        any = true;
    }
    return jj_bool(any);
}

static bool has_affix(const jj_call *call, hx_text affix)
{
    hx_text text = call->subject.text;
    jj_spend_bytes(call->render, affix.size);
    return affix.size <= text.size &&
           !memcmp(text.bytes + (call->variant == JJ_LEFT ? 0 : text.size - affix.size), affix.bytes, affix.size);
}

static jj_value has_any_affix(const jj_call *call)
{
    jj_items affixes = call->given[0].kind == JJ_TUPLE ? call->given[0].items : (jj_items){call->given, 1};
    for (size_t i = 0; i < affixes.count; i++) {
        if (has_affix(call, jj_need_text(call->render, affixes.at[i])))
            return jj_bool(true);
    }
    return jj_bool(false);
}

static jj_value remove_affix(const jj_call *call)
{
    hx_text text = call->subject.text, affix = jj_need_text(call->render, call->given[0]);
    size_t size = has_affix(call, affix) ? affix.size : 0;
    return like_subject(call, (hx_text){text.bytes + (call->variant == JJ_LEFT ? size : 0), text.size - size});
}

static jj_value find(const jj_call *call)
{
    hx_text text = call->subject.text, part = jj_need_text(call->render, call->given[0]);
    size_t place =
        call->variant == JJ_LEFT ? jj_search(call->render, text, part) : search_backward(call->render, text, part);
    return jj_int(place == SIZE_MAX ? -1 : (int64_t)jj_length(call->render, jj_string(hx_text_slice(text, 0, place))));
}

/* Moves the piece on one side of `rest` to `pieces`. False if it holds no separator; NULL is any run of space. */
static bool cut_piece(jj_render *render, hx_text *rest, const hx_text *separator, jj_sides side, jj_buffer *pieces)
{
    size_t begin = 0, end = 0;
    if (separator) {
        begin = side == JJ_LEFT ? jj_search(render, *rest, *separator) : search_backward(render, *rest, *separator);
        end = begin + separator->size;
    } else {
        size_t left_over = strip_side(render, *rest, side, NULL, false).size;
        begin = end = !left_over ? SIZE_MAX : side == JJ_LEFT ? rest->size - left_over : left_over;
    }
    if (begin == SIZE_MAX)
        return false;
    hx_text before = hx_text_slice(*rest, 0, begin), after = hx_text_slice(*rest, end, rest->size);
    jj_push(render, pieces, jj_string(side == JJ_LEFT ? before : after));
    *rest = side == JJ_LEFT ? after : before;
    return true;
}

/* From `side`, at most `most` times unless that is negative. */
static jj_value split_text(jj_render *render, hx_text rest, const hx_text *separator, jj_sides side, int64_t most)
{
    if (separator && !separator->size)
        JJ_FAIL(render, "a separator cannot be empty");
    jj_buffer pieces = {0};
    for (int64_t cuts = 0;; cuts++) {
        rest = separator ? rest : jj_strip_space(render, rest, side);
        if (cuts == most || !cut_piece(render, &rest, separator, side, &pieces))
            break;
    }
    if (separator || rest.size)
        jj_push(render, &pieces, jj_string(rest));
    jj_value list = jj_collection(render, JJ_LIST, jj_pile_items(&pieces));
    return side == JJ_LEFT ? list : jj_slice(render, list, JJ_NONE_VALUE, JJ_NONE_VALUE, jj_int(-1));
}

static int64_t limit_in(jj_render *render, jj_value given)
{
    return jj_is_given(given) ? jj_need_integer(render, given) : -1;
}

static jj_value split(const jj_call *call)
{
    bool by_space = !jj_is_given(call->given[0]);
    hx_text separator = by_space ? (hx_text){0} : jj_need_text(call->render, call->given[0]);
    return split_text(call->render, call->subject.text, by_space ? NULL : &separator, (jj_sides)call->variant,
                      limit_in(call->render, call->given[1]));
}

static jj_value count(const jj_call *call)
{
    hx_text part = jj_need_text(call->render, call->given[0]);
    if (!part.size)
        return jj_int((int64_t)jj_length(call->render, call->subject) + 1);
    return jj_int((int64_t)split_text(call->render, call->subject.text, &part, JJ_LEFT, -1).items.count - 1);
}

static jj_value replace(const jj_call *call)
{
    jj_render *render = call->render;
    hx_text rest = subject_of(call), old = jj_str(render, call->given[0]), with = jj_str(render, call->given[1]);
    jj_buffer out = {0};
    for (int64_t done = 0, most = limit_in(render, call->given[2]); done != most; done++) {
        size_t place = old.size ? jj_search(render, rest, old) : done && !rest.size ? SIZE_MAX : 0;
        if (place == SIZE_MAX)
            break;
        if (!old.size && done) /* the empty string lies between all characters */
            hx_utf8_next(rest, &place);
        jj_write(render, &out, hx_text_slice(rest, 0, place));
        jj_write(render, &out, with);
        rest = hx_text_slice(rest, place + old.size, rest.size);
    }
    jj_write(render, &out, rest);
    return jj_string(jj_buffer_text(&out));
}

static jj_value join(const jj_call *call)
{
    jj_items items = jj_iterate(call->render, call->given[0]);
    jj_buffer out = {0};
    for (size_t i = 0; i < items.count; i++) {
        if (i)
            jj_write(call->render, &out, call->subject.text);
        jj_write(call->render, &out, jj_need_text(call->render, items.at[i]));
    }
    return jj_string(jj_buffer_text(&out));
}

static jj_items lines_of(jj_render *render, hx_text text)
{
    jj_buffer lines = {0};
    size_t begin = 0;
    jj_spend(render, text.size);
    for (size_t end = 0; end < text.size;) {
        size_t place = end;
        int32_t c = hx_utf8_next(text, &end);
        if ((c >= '\n' && c <= '\r') || (c >= 0x1c && c <= 0x1e) || c == 0x85 || c == 0x2028 || c == 0x2029) {
            jj_push(render, &lines, jj_string(hx_text_slice(text, begin, place)));
            begin = end += c == '\r' && end < text.size && text.bytes[end] == '\n';
        }
    }
    if (begin < text.size)
        jj_push(render, &lines, jj_string(hx_text_slice(text, begin, text.size)));
    return jj_pile_items(&lines);
}

static jj_value split_lines(const jj_call *call)
{
    return jj_collection(call->render, JJ_LIST, lines_of(call->render, call->subject.text));
}

static jj_value indent(const jj_call *call)
{
    jj_render *render = call->render;
    jj_value margin = call->given[0].kind ? call->given[0] : jj_int(4), newline = jj_string(hx_text_from("\n"));
    if (margin.kind != JJ_STRING)
        margin = jj_operate(render, JJ_MULTIPLY, jj_string(hx_text_from(" ")), margin);
    jj_items lines =
        lines_of(render, jj_operate(render, JJ_ADD, jj_string(jj_need_text(render, call->subject)), newline).text);
    jj_buffer out = {0};
    for (size_t i = 0; i < lines.count; i++) {
        jj_append(render, &out, "\n", i > 0);
        if (i ? lines.at[i].text.size || jj_truth(call->given[2]) : jj_truth(call->given[1]))
            jj_write(render, &out, margin.text);
        jj_write(render, &out, lines.at[i].text);
    }
    return like_subject(call, jj_buffer_text(&out));
}

const jj_builtin jj_string_methods[] = {
    {"strip", strip, "chars", JJ_BOTH},
    {"lstrip", strip, "chars", JJ_LEFT},
    {"rstrip", strip, "chars", JJ_RIGHT},
    {"startswith", has_any_affix, "!prefix", JJ_LEFT},
    {"endswith", has_any_affix, "!suffix", JJ_RIGHT},
    {"removeprefix", remove_affix, "!prefix", JJ_LEFT},
    {"removesuffix", remove_affix, "!suffix", JJ_RIGHT},
    {"split", split, "sep maxsplit", JJ_LEFT},
    {"rsplit", split, "sep maxsplit", JJ_RIGHT},
    {"splitlines", split_lines, "", 0},
    {"find", find, "!sub", JJ_LEFT},
    {"rfind", find, "!sub", JJ_RIGHT},
    {"count", count, "!sub", 0},
    {"replace", replace, "!old !new count", 0},
    {"join", join, "!iterable", 0},
    {"format", jj_format_method, NULL, 0},
    {"lower", with_case, "", LOWER},
    {"upper", with_case, "", UPPER},
    {"capitalize", with_case, "", CAPITALIZED},
    {"title", with_case, "", TITLE_METHOD},
    {"isspace", is_all, "", SPACES},
    {"isdigit", is_all, "", DIGITS},
    {"isalpha", is_all, "", LETTERS},
    {"isalnum", is_all, "", LETTERS_OR_NUMBERS},
    {"islower", is_all, "", SMALL},
    {"isupper", is_all, "", CAPITALS},
    {0},
};

const jj_builtin jj_string_filters[] = {
    {"trim", strip, "chars", JJ_BOTH},
    {"replace", replace, "!old !new count", 0},
    {"indent", indent, "width first blank", 0},
    {"lower", with_case, "", LOWER},
    {"upper", with_case, "", UPPER},
    {"capitalize", with_case, "", CAPITALIZED},
    {"title", with_case, "", TITLE_FILTER},
    {0},
};
