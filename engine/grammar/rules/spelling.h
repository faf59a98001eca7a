/* Adds text to a grammar: the bytes of characters, either as they are or as a JSON string holds them. Each function
 * gives a node from which the text leads to `next`. One thread at a time. */
#ifndef HX_ENGINE_GRAMMAR_RULES_SPELLING_H
#define HX_ENGINE_GRAMMAR_RULES_SPELLING_H

#include "engine/grammar/automata/dfa.h"
#include "engine/grammar/rules/grammar.h"

typedef enum hx_spelling { HX_SPELL_RAW, HX_SPELL_JSON } hx_spelling;

#define HX_NO_LIMIT UINT32_MAX

/* A string of the automaton, which it takes over. With a limit on its characters, it uses its rule's count, and what
 * follows must not begin with plain text. */
uint32_t hx_spell_dfa(hx_grammar *grammar, hx_dfa dfa, hx_spelling spelling, uint32_t max_length, uint32_t next);
/* A JSON string, with its quotes. */
uint32_t hx_spell_quoted(hx_grammar *grammar, hx_text text, uint32_t next);
/* A model's own markup, in which the text of a special token stands for that token. */
uint32_t hx_spell_literal(hx_grammar *grammar, hx_text text, uint32_t next);
/* Nothing, a space, or one or two line feeds and an indent. */
uint32_t hx_spell_space(hx_grammar *grammar, uint32_t next);

#endif
