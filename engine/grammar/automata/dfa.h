/* Sets of strings, as deterministic automata over Unicode characters. Whoever gets one frees it, or passes it to a
 * function that takes it over. After its budget has failed, an automaton is fit only for that. One thread at a time. */
#ifndef HX_ENGINE_GRAMMAR_AUTOMATA_DFA_H
#define HX_ENGINE_GRAMMAR_AUTOMATA_DFA_H

#include "base/text/unicode.h"
#include "engine/grammar/automata/interner.h"

enum { HX_LAST_CHARACTER = 0x10ffff, HX_FIRST_SURROGATE = 0xd800, HX_LAST_SURROGATE = 0xdfff };
#define HX_UNREACHABLE UINT32_MAX

typedef struct hx_characters {
    uint32_t first, last;
} hx_characters;

typedef struct hx_dfa_edge {
    uint32_t first, last, from, target;
} hx_dfa_edge;

typedef struct hx_dfa_state {
    hx_range edges; /* in the order of their characters */
    bool accepts;
} hx_dfa_state;

/* It starts in state 0. */
typedef struct hx_dfa {
    hx_buffer states, edges;
} hx_dfa;

void hx_dfa_free(hx_dfa *dfa);
/* Each state is followed by its edges, in order. These leave out surrogates, which no text can hold. */
void hx_dfa_add_state(hx_budget *budget, hx_dfa *dfa, bool accepts);
void hx_dfa_add_edge(hx_budget *budget, hx_dfa *dfa, uint32_t first, uint32_t last, uint32_t target);

/* Every string of at least this many characters. */
hx_dfa hx_dfa_of_length(hx_budget *budget, size_t least);
/* These words, which are UTF-8. It sorts them. */
hx_dfa hx_dfa_of_words(hx_budget *budget, hx_text *words, size_t count);
/* Every string that does not contain `word`, which is not empty. */
hx_dfa hx_dfa_without(hx_budget *budget, hx_text word);
/* Both take over their operands. */
hx_dfa hx_dfa_intersect(hx_budget *budget, hx_dfa left, hx_dfa right);
hx_dfa hx_dfa_subtract(hx_budget *budget, hx_dfa left, hx_dfa right);

/* `distances` has 0 for some states and HX_UNREACHABLE for the others. Sets each to the fewest edges that lead from
 * there to one of the first kind. It follows only the edges that `follows` passes, unless that is NULL. */
void hx_dfa_measure(hx_budget *budget, const hx_dfa *dfa, bool (*follows)(const hx_dfa_edge *), uint32_t *distances);

#endif
