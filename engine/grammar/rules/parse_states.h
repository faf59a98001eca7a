/* Follows bytes through a grammar. A state stands for every way in which the bytes so far can be read. States and their
 * transitions are worked out when they are first needed, and then kept, so a byte is usually one look-up. One thread at
 * a time.
 *
 * Ways that call the same rule at the same byte share that call, as in Earley's parser. So alternatives that begin
 * alike cost their sum, and not their product, however deeply they nest. No state is a dead end. */
#ifndef HX_ENGINE_GRAMMAR_RULES_PARSE_STATES_H
#define HX_ENGINE_GRAMMAR_RULES_PARSE_STATES_H

#include "engine/grammar/rules/grammar.h"

/* The state after a byte that the grammar refuses, and after a failure. */
enum { HX_REFUSED = 0 };

typedef struct hx_parse_row {
    uint32_t next[256];
    uint32_t plain_characters; /* any plain text of this many may follow */
    bool refuses_longer;       /* plain text */
    bool accepts;              /* the text may end here */
    uint32_t note;             /* the owner's; 0 at first */
} hx_parse_row;

/* Zeroed but for `grammar`, which it borrows, and `budget`. */
typedef struct hx_parse_states {
    const hx_grammar *grammar;
    hx_budget budget;
    hx_interner sets; /* of positions: states, and what calls return to. A state's value is its row, plus 1. */
    hx_buffer rows;
    /* Only while a row is worked out: */
    hx_interner reached, calls;
    hx_buffer callers, moves, stack;
} hx_parse_states;

uint32_t hx_parse_start(hx_parse_states *states);
void hx_parse_states_free(hx_parse_states *states);
size_t hx_parse_states_bytes(const hx_parse_states *states);
/* Forgets all but one state, and gives its new number. */
uint32_t hx_parse_states_keep(hx_parse_states *states, uint32_t state);

/* A state that takes the same next `characters`, but has not counted those before. Many states share it. */
uint32_t hx_parse_uncounted(hx_parse_states *states, uint32_t state, uint32_t characters);

hx_parse_row *hx_parse_add_row(hx_parse_states *states, uint32_t state);

/* NULL if the budget has failed. It may move the other rows. */
static inline hx_parse_row *hx_parse_row_of(hx_parse_states *states, uint32_t state)
{
    uint32_t row = hx_interner_entry(&states->sets, state)->value;
    return row ? &HX_ITEM(states->rows, hx_parse_row, row - 1) : hx_parse_add_row(states, state);
}

#endif
