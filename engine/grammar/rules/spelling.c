#include "engine/grammar/rules/spelling.h"

#include "engine/grammar/rules/token_index.h"

#include <stdlib.h>

enum { MAX_INDENT = 64, LAST_ASCII = 0x7f, FIRST_ASTRAL = 0x10000 };

/* A way to write a range of characters: as the digits of a number, with some bytes between them. */
typedef struct character_form {
    uint32_t first, last, bias; /* the number is the character less `bias` */
    uint8_t digits;
    bool is_escape;
    struct {
        const char *before;
        uint8_t bits;
        uint8_t base; /* is added to the digit, to give a byte or a hexadecimal digit's value */
    } places[6];
} character_form;

static const character_form forms[] = {
    {0x80, 0x7ff, 0, 2, false, {{"", 5, 0xc0}, {"", 6, 0x80}}},
    {0x800, 0xffff, 0, 3, false, {{"", 4, 0xe0}, {"", 6, 0x80}, {"", 6, 0x80}}},
    {FIRST_ASTRAL, HX_LAST_CHARACTER, 0, 4, false, {{"", 3, 0xf0}, {"", 6, 0x80}, {"", 6, 0x80}, {"", 6, 0x80}}},
    {0, 0x1f, 0, 2, true, {{"\\u00", 4, 0}, {"", 4, 0}}},
    {LAST_ASCII, 0xffff, 0, 4, true, {{"\\u", 4, 0}, {"", 4, 0}, {"", 4, 0}, {"", 4, 0}}},
    {FIRST_ASTRAL,
     HX_LAST_CHARACTER,
     FIRST_ASTRAL,
     6,
     true,
     {{"\\ud", 2, 8}, {"", 4, 0}, {"", 4, 0}, {"\\ud", 2, 0xc}, {"", 4, 0}, {"", 4, 0}}},
};

static void add_byte_range(hx_grammar *grammar, uint32_t from, uint32_t first, uint32_t last, uint32_t next)
{
    if (first <= last)
        hx_grammar_add_edge(grammar, (hx_grammar_edge){from, next, .reads = true, (uint8_t)first, (uint8_t)last});
}

static void add_hex_range(hx_grammar *grammar, uint32_t from, uint32_t first, uint32_t last, uint32_t next)
{
    add_byte_range(grammar, from, '0' + first, '0' + HX_MIN(last, 9), next);
    add_byte_range(grammar, from, 'a' + HX_MAX(first, 10) - 10, 'a' + last - 10, next);
    add_byte_range(grammar, from, 'A' + HX_MAX(first, 10) - 10, 'A' + last - 10, next);
}

/* The rule for the digits from `place` on of the numbers from `first` to `last`. */
static uint32_t spell_digits(hx_grammar *grammar, uint32_t form_index, uint32_t place, uint32_t first, uint32_t last)
{
    const character_form *form = &forms[form_index];
    uint32_t key[] = {form_index, place, first, last}, rule, unit = 1;
    if (place == form->digits)
        return HX_RETURN;
    if (!hx_grammar_share(grammar, 'd', key, sizeof key, &rule))
        return rule;
    for (uint32_t later = place + 1; later < form->digits; later++)
        unit <<= form->places[later].bits;
    uint32_t digit = *form->places[place].before ? hx_grammar_add_node(grammar) : rule, base = form->places[place].base;
    if (digit != rule)
        hx_grammar_link(grammar, rule, hx_grammar_bytes(grammar, hx_text_from(form->places[place].before), digit));
    /* At most three parts: the end of one digit's numbers, those of whole digits, and the start of another's. */
    for (uint32_t end; first <= last; first = end + 1) {
        bool is_whole = first % unit == 0 && last - first >= unit - 1;
        end = is_whole ? (last + 1) / unit * unit - 1 : HX_MIN(last, first | (unit - 1));
        uint32_t rest = spell_digits(grammar, form_index, place + 1, first % unit, end % unit);
        (form->is_escape ? add_hex_range : add_byte_range)(grammar, digit, base + first / unit, base + end / unit,
                                                           rest);
    }
    return rule;
}

static const char escaped[] = "\"\\/\b\f\n\r\t", escape_letters[] = "\"\\/bfnrt";

static void add_characters(hx_grammar *grammar, uint32_t rule, hx_characters range, hx_spelling spelling)
{
    static const hx_characters unescaped[] = {{' ', '"' - 1}, {'"' + 1, '\\' - 1}, {'\\' + 1, LAST_ASCII}};
    bool is_json = spelling == HX_SPELL_JSON;
    if (!is_json)
        add_byte_range(grammar, rule, range.first, HX_MIN(range.last, LAST_ASCII), HX_RETURN);
    for (size_t i = 0; is_json && i < HX_COUNT(unescaped); i++)
        add_byte_range(grammar, rule, HX_MAX(range.first, unescaped[i].first), HX_MIN(range.last, unescaped[i].last),
                       HX_RETURN);
    for (size_t i = 0; is_json && escaped[i]; i++)
        if (range.first <= (uint32_t)escaped[i] && (uint32_t)escaped[i] <= range.last)
            hx_grammar_link(grammar, rule,
                            hx_grammar_bytes(grammar, (hx_text){(char[]){'\\', escape_letters[i]}, 2}, HX_RETURN));
    for (uint32_t i = 0; i < HX_COUNT(forms); i++) {
        uint32_t first = HX_MAX(range.first, forms[i].first), last = HX_MIN(range.last, forms[i].last);
        if (first <= last && (is_json || !forms[i].is_escape))
            hx_grammar_link(grammar, rule, spell_digits(grammar, i, 0, first - forms[i].bias, last - forms[i].bias));
    }
}

static bool is_one_byte(hx_characters range, hx_spelling spelling)
{
    bool has_escape = range.first < ' ' || range.last == LAST_ASCII;
    for (const char *each = escaped; *each; each++)
        has_escape |= range.first <= (uint32_t)*each && (uint32_t)*each <= range.last;
    return range.last <= LAST_ASCII && (spelling == HX_SPELL_RAW || !has_escape);
}

/* Adds `edge`, so that it reads any one character of the ranges. */
static void add_class(hx_grammar *grammar, hx_grammar_edge edge, const hx_characters *ranges, size_t count,
                      hx_spelling spelling)
{
    if (count == 1 && is_one_byte(*ranges, spelling)) {
        edge.reads = true;
        edge.first = (uint8_t)ranges->first, edge.last = (uint8_t)ranges->last;
    } else if (hx_grammar_share(grammar, spelling == HX_SPELL_JSON ? 'j' : 'r', ranges, count * sizeof *ranges,
                                &edge.callee)) {
        for (size_t i = 0; i < count; i++)
            add_characters(grammar, edge.callee, ranges[i], spelling);
    }
    hx_grammar_add_edge(grammar, edge);
}

static uint32_t plain_characters_in(uint32_t first, uint32_t last)
{
    uint32_t count = last > LAST_ASCII ? last + 1 - HX_MAX(first, LAST_ASCII + 1) : 0;
    for (uint32_t character = first; character <= HX_MIN(last, LAST_ASCII); character++)
        count += hx_is_plain_byte((uint8_t)character);
    return count;
}

static bool has_plain_character(const hx_dfa_edge *edge)
{
    return plain_characters_in(edge->first, edge->last) > 0;
}

/* Sets `distances` to HX_UNREACHABLE for the states from which no plain text leads to a dead end. */
static void find_open_states(hx_budget *budget, const hx_dfa *dfa, const uint32_t *to_accept, uint32_t *distances)
{
    uint32_t all = plain_characters_in(0, HX_LAST_CHARACTER) - (HX_LAST_SURROGATE + 1 - HX_FIRST_SURROGATE);
    for (uint32_t i = 0; i < HX_ITEMS(dfa->edges, hx_dfa_edge); i++) {
        const hx_dfa_edge *edge = &HX_ITEM(dfa->edges, hx_dfa_edge, i);
        distances[edge->from] +=
            to_accept[edge->target] == HX_UNREACHABLE ? 0 : plain_characters_in(edge->first, edge->last);
    }
    for (uint32_t state = 0; state < HX_ITEMS(dfa->states, hx_dfa_state); state++)
        distances[state] = distances[state] == all ? HX_UNREACHABLE : 0;
    hx_dfa_measure(budget, dfa, has_plain_character, distances);
}

/* Whether plain text brings the end nearer, and then stays there, so that only its length can pass a limit. */
static bool plain_text_only_counts(const hx_dfa *dfa, const uint32_t *to_accept)
{
    const hx_dfa_edge *edges = dfa->edges.bytes;
    for (uint32_t i = 0; i < HX_ITEMS(dfa->edges, hx_dfa_edge); i++)
        if (to_accept[edges[i].target] + 1 != HX_MAX(to_accept[edges[i].from], 1) && has_plain_character(&edges[i]))
            return false;
    return true;
}

static uint32_t longest_of(const uint32_t *distances, uint32_t count)
{
    uint32_t longest = 0;
    for (uint32_t i = 0; i < count; i++)
        longest = HX_MAX(longest, distances[i] == HX_UNREACHABLE ? 0 : distances[i]);
    return longest;
}

static int by_target(const void *one, const void *other)
{
    const hx_dfa_edge *a = one, *b = other;
    return a->target != b->target ? HX_COMPARE(a->target, b->target) : HX_COMPARE(a->first, b->first);
}

typedef struct dfa_speller {
    hx_grammar *grammar;
    hx_spelling spelling;
    uint32_t max_length, first_node;
    const uint32_t *to_accept;
    hx_buffer ranges;
} dfa_speller;

/* One edge of the grammar for each target. It is taken only while the string can still end within its limit. */
static void spell_edges(dfa_speller *speller, hx_dfa_edge *edges, uint32_t count)
{
    qsort(edges, count, sizeof *edges, by_target);
    for (uint32_t i = 0; i < count; i++) {
        if (!HX_PUSH(&speller->grammar->budget, &speller->ranges, hx_characters, {edges[i].first, edges[i].last}))
            return;
        if (i + 1 < count && edges[i + 1].target == edges[i].target)
            continue;
        uint32_t needed = speller->to_accept[edges[i].target];
        hx_grammar_edge edge = {speller->first_node + edges[i].from, speller->first_node + edges[i].target,
                                .limit = speller->max_length == HX_NO_LIMIT ? 0 : speller->max_length - needed};
        if (needed < speller->max_length)
            add_class(speller->grammar, edge, speller->ranges.bytes, HX_ITEMS(speller->ranges, hx_characters),
                      speller->spelling);
        speller->ranges.size = 0;
    }
}

uint32_t hx_spell_dfa(hx_grammar *grammar, hx_dfa dfa, hx_spelling spelling, uint32_t max_length, uint32_t next)
{
    hx_budget *budget = &grammar->budget;
    uint32_t count = HX_ITEMS(dfa.states, hx_dfa_state);
    const hx_dfa_state *states = dfa.states.bytes;
    hx_buffer memory = {0};
    dfa_speller speller = {grammar, spelling, max_length, .first_node = HX_ITEMS(grammar->nodes, hx_grammar_node)};
    if (hx_budget_append(budget, &memory, NULL, 2 * sizeof(uint32_t) * count)) {
        uint32_t *to_accept = memory.bytes, *to_dead_end = to_accept + count;
        for (uint32_t state = 0; state < count; state++) {
            hx_grammar_add_node(grammar);
            to_accept[state] = states[state].accepts ? 0 : HX_UNREACHABLE;
        }
        hx_dfa_measure(budget, &dfa, NULL, to_accept);
        if (max_length == HX_NO_LIMIT || plain_text_only_counts(&dfa, to_accept))
            find_open_states(budget, &dfa, to_accept, to_dead_end);
        speller.to_accept = to_accept;
        uint32_t least_limit = max_length - HX_MIN(longest_of(to_accept, count), max_length);
        for (uint32_t state = 0; to_accept[0] <= max_length && state < count && budget->status == HX_OK; state++) {
            hx_grammar_node *node = hx_grammar_node_at(grammar, speller.first_node + state);
            node->plain_limit = to_dead_end[state] == HX_UNREACHABLE ? max_length : 0;
            node->least_limit = max_length == HX_NO_LIMIT ? 0 : least_limit;
            if (states[state].accepts)
                hx_grammar_link(grammar, speller.first_node + state, next);
            if (states[state].edges.count)
                spell_edges(&speller, &HX_ITEM(dfa.edges, hx_dfa_edge, states[state].edges.first),
                            states[state].edges.count);
        }
    }
    free(speller.ranges.bytes);
    free(memory.bytes);
    hx_dfa_free(&dfa);
    return budget->status == HX_OK ? speller.first_node : HX_RETURN;
}

uint32_t hx_spell_quoted(hx_grammar *grammar, hx_text text, uint32_t next)
{
    next = hx_grammar_bytes(grammar, hx_text_from("\""), next);
    for (size_t offset = text.size; offset && grammar->budget.status == HX_OK;) {
        uint32_t character = hx_utf8_previous(text, &offset), node = hx_grammar_add_node(grammar);
        add_class(grammar, (hx_grammar_edge){node, .target = next}, &(hx_characters){character, character}, 1,
                  HX_SPELL_JSON);
        next = node;
    }
    return hx_grammar_bytes(grammar, hx_text_from("\""), next);
}

/* The longest special token whose text starts `text`, as the size of that text; or 0. */
static size_t find_special(hx_grammar *grammar, hx_text text, uint32_t *token_out)
{
    size_t count, longest = 0;
    const uint32_t *added = hx_tokenizer_added(grammar->tokenizer, &count);
    for (size_t i = 0; i < count && hx_budget_spend(&grammar->budget, 1); i++) {
        hx_text special;
        special.bytes = hx_tokenizer_special(grammar->tokenizer, added[i], &special.size);
        if (special.size > longest && hx_text_starts(text, special)) {
            longest = special.size;
            *token_out = added[i];
        }
    }
    return longest;
}

uint32_t hx_spell_literal(hx_grammar *grammar, hx_text text, uint32_t next)
{
    uint32_t rule, token = 0;
    if (text.size < 2)
        return hx_grammar_bytes(grammar, text, next);
    if (hx_grammar_share(grammar, 'l', text.bytes, text.size, &rule)) {
        hx_buffer bytes = {0};
        for (size_t at = 0, size; at < text.size; at += HX_MAX(size, 1)) {
            char code[HX_SPECIAL_CODE_BYTES];
            size = find_special(grammar, hx_text_slice(text, at, text.size), &token);
            hx_text own = size ? hx_token_bytes(grammar->tokenizer, token, code) : hx_text_slice(text, at, at + 1);
            hx_budget_append(&grammar->budget, &bytes, own.bytes, own.size);
        }
        hx_grammar_link(grammar, rule, hx_grammar_bytes(grammar, hx_text_of(&bytes), HX_RETURN));
        free(bytes.bytes);
    }
    return hx_grammar_call(grammar, rule, next);
}

uint32_t hx_spell_space(hx_grammar *grammar, uint32_t next)
{
    uint32_t rule;
    if (hx_grammar_share(grammar, ' ', NULL, 0, &rule)) {
        uint32_t indent = HX_RETURN;
        for (int i = 0; i < MAX_INDENT; i++) {
            uint32_t shorter = indent;
            hx_grammar_link(grammar, indent = hx_grammar_add_node(grammar), HX_RETURN);
            add_byte_range(grammar, indent, ' ', ' ', shorter);
            add_byte_range(grammar, indent, '\t', '\t', shorter);
        }
        add_byte_range(grammar, rule, ' ', ' ', HX_RETURN);
        add_byte_range(grammar, rule, '\n', '\n', indent);
        add_byte_range(grammar, rule, '\n', '\n', hx_grammar_bytes(grammar, hx_text_from("\n"), indent));
    }
    uint32_t node = hx_grammar_call(grammar, rule, next);
    hx_grammar_link(grammar, node, next);
    return node;
}
