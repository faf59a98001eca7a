/* What a constraint shares with its matchers. */
#ifndef HX_ENGINE_GRAMMAR_PRIVATE_H
#define HX_ENGINE_GRAMMAR_PRIVATE_H

#include "engine/grammar/rules/grammar.h"
#include "engine/grammar/rules/token_index.h"

struct hx_constraint {
    const hx_token_tables *tables;
    hx_grammar grammar;
};

#endif
