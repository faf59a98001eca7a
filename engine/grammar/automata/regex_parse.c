#include "engine/grammar/automata/regex_parse.h"

#include <ctype.h>
#include <stdlib.h>

enum { MAX_NESTING = 48, MAX_REPEAT = 1000000, NOT_ONE_CHARACTER = -1 };

typedef struct regex_parser {
    hx_budget *budget;
    hx_regex_tree *tree;
    hx_text pattern;
    size_t offset;
    uint32_t nesting;
    bool is_negated; /* by lookaheads */
} regex_parser;

static const hx_characters digits[] = {{'0', '9'}, {0x80, HX_LAST_CHARACTER}};
static const hx_characters word[] = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}, {0x80, HX_LAST_CHARACTER}};
static const hx_characters spaces[] = {{'\t', '\r'},     {' ', ' '},       {0xa0, 0xa0},     {0x1680, 0x1680},
                                       {0x2000, 0x200a}, {0x2028, 0x2029}, {0x202f, 0x202f}, {0x205f, 0x205f},
                                       {0x3000, 0x3000}, {0x1c, 0x1f},     {0x85, 0x85},     {0xfeff, 0xfeff}};
static const hx_characters line_ends[] = {{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}};

/* In its narrowest meaning, a class lacks its last ranges. */
typedef struct named_class {
    char letter;
    const hx_characters *ranges;
    size_t narrow_count, wide_count;
} named_class;

static const named_class classes[] = {{'d', digits, 1, 2}, {'w', word, 4, 5}, {'s', spaces, 9, 12}};
static const named_class line_end_class = {0, line_ends, 1, 3};

static void refuse(regex_parser *parser, const char *what)
{
    HX_GIVE_UP(parser->budget, HX_UNSUPPORTED, "\"pattern\" has %s near byte %zu, which cannot be enforced; rewrite it",
               what, parser->offset);
}

static bool has_more(const regex_parser *parser)
{
    return parser->offset < parser->pattern.size && parser->budget->status == HX_OK;
}

static bool is_at(const regex_parser *parser, const char *text)
{
    return hx_text_starts(hx_text_slice(parser->pattern, parser->offset, parser->pattern.size), hx_text_from(text));
}

static bool take(regex_parser *parser, const char *text)
{
    bool found = is_at(parser, text);
    parser->offset += found ? strlen(text) : 0;
    return found;
}

static int32_t take_character(regex_parser *parser)
{
    if (has_more(parser))
        return hx_utf8_next(parser->pattern, &parser->offset);
    refuse(parser, "an early end");
    return 0;
}

static uint32_t add_term(regex_parser *parser, hx_regex_term term)
{
    return HX_PUSH(parser->budget, &parser->tree->terms, hx_regex_term, term)
               ? HX_ITEMS(parser->tree->terms, hx_regex_term)
               : 0;
}

/* Makes `term` follow `earlier` among their parent's children. */
static uint32_t follow(regex_parser *parser, uint32_t earlier, uint32_t term)
{
    if (term)
        HX_ITEM(parser->tree->terms, hx_regex_term, term - 1).earlier_sibling = earlier;
    return term;
}

static uint32_t range_count(const regex_parser *parser)
{
    return HX_ITEMS(parser->tree->ranges, hx_characters);
}

static void add_range(regex_parser *parser, uint32_t first, uint32_t last)
{
    HX_PUSH(parser->budget, &parser->tree->ranges, hx_characters, {first, last});
}

static int by_first(const void *one, const void *other)
{
    return HX_COMPARE(((const hx_characters *)one)->first, ((const hx_characters *)other)->first);
}

/* Replaces the ranges from `first` on with their complement. */
static void negate(regex_parser *parser, uint32_t first)
{
    if (parser->budget->status != HX_OK)
        return;
    hx_characters *ranges = parser->tree->ranges.bytes;
    uint32_t end = range_count(parser), kept = first, next = 0;
    qsort(ranges + first, end - first, sizeof *ranges, by_first);
    for (uint32_t i = first; i < end; i++) {
        hx_characters range = ranges[i];
        if (range.first > next)
            ranges[kept++] = (hx_characters){next, range.first - 1};
        next = HX_MAX(next, range.last + 1);
    }
    parser->tree->ranges.size = kept * sizeof *ranges;
    if (next <= HX_LAST_CHARACTER)
        add_range(parser, next, HX_LAST_CHARACTER);
}

static void add_class(regex_parser *parser, const named_class *named, bool negates, bool is_wide)
{
    uint32_t first = range_count(parser);
    size_t count = is_wide != negates ? named->wide_count : named->narrow_count;
    hx_budget_append(parser->budget, &parser->tree->ranges, named->ranges, count * sizeof *named->ranges);
    if (negates)
        negate(parser, first);
}

static int32_t take_hex(regex_parser *parser, int count)
{
    int32_t value = 0;
    while (count--) {
        int32_t digit = take_character(parser);
        if (digit > 0x7f || !isxdigit(digit))
            refuse(parser, "a broken escape");
        value = value * 16 + ((digit <= '9' ? digit : digit + 9) & 0xf);
    }
    if (value >= HX_FIRST_SURROGATE && value <= HX_LAST_SURROGATE)
        refuse(parser, "a surrogate");
    return value;
}

/* Gives the next character, or adds the ranges of a class such as \d. */
static int32_t take_member(regex_parser *parser, bool is_wide)
{
    static const char letters[] = "tnvfr"; /* from '\t' on */
    if (!take(parser, "\\"))
        return take_character(parser);
    int32_t letter = take_character(parser);
    if (letter > 0x7f || !isalnum(letter))
        return letter;
    if (letter == 'x' || letter == 'u')
        return take_hex(parser, letter == 'x' ? 2 : 4);
    const char *control = strchr(letters, letter);
    if (control)
        return '\t' + (int32_t)(control - letters);
    for (const named_class *named = classes; named < classes + HX_COUNT(classes); named++) {
        if (named->letter == tolower(letter)) {
            add_class(parser, named, isupper(letter), is_wide);
            return NOT_ONE_CHARACTER;
        }
    }
    refuse(parser, (char[]){'\\', (char)letter, 0});
    return 0;
}

static void take_brackets(regex_parser *parser)
{
    uint32_t first_range = range_count(parser);
    bool negates = take(parser, "^"), is_wide = parser->is_negated != negates;
    if (is_at(parser, "]"))
        refuse(parser, "an empty class");
    while (parser->budget->status == HX_OK && !take(parser, "]")) {
        if (is_at(parser, "[:"))
            refuse(parser, "a POSIX class");
        int32_t first = take_member(parser, is_wide), last = first;
        if (first != NOT_ONE_CHARACTER && !is_at(parser, "-]") && take(parser, "-"))
            last = take_member(parser, is_wide);
        if (last < first)
            refuse(parser, "a broken range");
        if (first != NOT_ONE_CHARACTER)
            add_range(parser, first, last);
    }
    if (negates)
        negate(parser, first_range);
}

static uint32_t class_from(regex_parser *parser, uint32_t first_range)
{
    return add_term(parser,
                    (hx_regex_term){HX_REGEX_CLASS, .ranges = {first_range, range_count(parser) - first_range}});
}

/* Python's `$` also matches before a last line feed. */
static uint32_t end_anchor(regex_parser *parser)
{
    uint32_t end = add_term(parser, (hx_regex_term){.kind = HX_REGEX_END}), first_range = range_count(parser);
    if (!parser->is_negated)
        return end;
    add_range(parser, '\n', '\n');
    uint32_t feed = add_term(parser, (hx_regex_term){HX_REGEX_REPEAT, class_from(parser, first_range), .most = 1});
    uint32_t both = add_term(parser, (hx_regex_term){HX_REGEX_SEQUENCE, .last_child = follow(parser, feed, end)});
    return add_term(parser, (hx_regex_term){HX_REGEX_AHEAD, .last_child = both});
}

static uint32_t take_choice(regex_parser *parser);

static uint32_t take_group(regex_parser *parser)
{
    hx_regex_kind kind = take(parser, "?=")   ? HX_REGEX_AHEAD
                         : take(parser, "?!") ? HX_REGEX_NOT_AHEAD
                                              : HX_REGEX_SEQUENCE;
    if (kind == HX_REGEX_SEQUENCE && !take(parser, "?:")) {
        if (is_at(parser, "?<=") || is_at(parser, "?<!"))
            refuse(parser, "a lookbehind");
        else if (take(parser, "?<") || take(parser, "?P<"))
            while (parser->budget->status == HX_OK && take_character(parser) != '>')
                continue;
        else if (is_at(parser, "?"))
            refuse(parser, "flags or a special group");
    }
    if (++parser->nesting > MAX_NESTING)
        refuse(parser, "too many nested groups");
    parser->is_negated ^= kind == HX_REGEX_NOT_AHEAD;
    uint32_t inside = take_choice(parser);
    parser->is_negated ^= kind == HX_REGEX_NOT_AHEAD;
    parser->nesting--;
    if (!take(parser, ")"))
        refuse(parser, "an open group");
    return add_term(parser, (hx_regex_term){kind, .last_child = inside});
}

static uint32_t take_atom(regex_parser *parser)
{
    uint32_t first_range = range_count(parser);
    if (take(parser, "("))
        return take_group(parser);
    if (take(parser, "^"))
        return add_term(parser, (hx_regex_term){.kind = HX_REGEX_BEGIN});
    if (take(parser, "$"))
        return end_anchor(parser);
    if (is_at(parser, "*") || is_at(parser, "+") || is_at(parser, "?") || is_at(parser, "{,")) {
        refuse(parser, "a misplaced quantifier");
    } else if (take(parser, "[")) {
        take_brackets(parser);
    } else if (take(parser, ".")) {
        add_class(parser, &line_end_class, true, parser->is_negated);
    } else {
        int32_t character = take_member(parser, parser->is_negated);
        if (character != NOT_ONE_CHARACTER)
            add_range(parser, character, character);
    }
    return class_from(parser, first_range);
}

static bool take_count(regex_parser *parser, uint32_t *count_out)
{
    size_t start = parser->offset;
    uint32_t count = 0;
    for (; has_more(parser) && isdigit((uint8_t)parser->pattern.bytes[parser->offset]); parser->offset++)
        if ((count = count * 10 + parser->pattern.bytes[parser->offset] - '0') > MAX_REPEAT)
            refuse(parser, "too large a count");
    if (parser->offset > start)
        *count_out = count;
    return parser->offset > start;
}

/* A brace that begins no quantifier is an ordinary character. */
static bool take_quantifier(regex_parser *parser, hx_regex_term *repeat)
{
    size_t start = parser->offset;
    *repeat =
        (hx_regex_term){HX_REGEX_REPEAT, .least = is_at(parser, "+"), .most = is_at(parser, "?") ? 1 : UINT32_MAX};
    if (take(parser, "*") || take(parser, "+") || take(parser, "?"))
        return true;
    if (take(parser, "{") && take_count(parser, &repeat->least)) {
        if (take(parser, ","))
            take_count(parser, &repeat->most);
        else
            repeat->most = repeat->least;
        if (take(parser, "}"))
            return true;
    }
    parser->offset = start;
    return false;
}

static uint32_t take_sequence(regex_parser *parser)
{
    uint32_t last = 0;
    while (has_more(parser) && !is_at(parser, "|") && !is_at(parser, ")")) {
        uint32_t term = take_atom(parser);
        hx_regex_term repeat;
        if (take_quantifier(parser, &repeat)) {
            take(parser, "?"); /* laziness changes no verdict */
            if (repeat.least > repeat.most)
                refuse(parser, "a broken range");
            repeat.last_child = term;
            term = add_term(parser, repeat);
            if (take_quantifier(parser, &repeat))
                refuse(parser, "a misplaced quantifier");
        }
        last = follow(parser, last, term);
    }
    return add_term(parser, (hx_regex_term){HX_REGEX_SEQUENCE, .last_child = last});
}

static uint32_t take_choice(regex_parser *parser)
{
    uint32_t last = 0;
    do
        last = follow(parser, last, take_sequence(parser));
    while (parser->budget->status == HX_OK && take(parser, "|"));
    return add_term(parser, (hx_regex_term){HX_REGEX_CHOICE, .last_child = last});
}

uint32_t hx_regex_parse(hx_budget *budget, hx_text pattern, hx_regex_tree *tree)
{
    regex_parser parser = {budget, tree, .pattern = pattern};
    uint32_t root = take_choice(&parser);
    if (has_more(&parser))
        refuse(&parser, "an unmatched parenthesis");
    return root;
}
