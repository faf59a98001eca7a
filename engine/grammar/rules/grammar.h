/* A context-free grammar over bytes, as one graph. An edge reads a byte, reads nothing, or calls a rule, which is any
 * node from which edges lead to HX_RETURN. A rule that is called reads at least one byte, and does so before it calls
 * itself. One thread builds a grammar; once it is finished, any may read it. */
#ifndef HX_ENGINE_GRAMMAR_RULES_GRAMMAR_H
#define HX_ENGINE_GRAMMAR_RULES_GRAMMAR_H

#include "engine/grammar/automata/interner.h"
#include "engine/text/tokenizer/tokenizer.h"

/* Also what a function gives for a node once the budget has failed. */
enum { HX_RETURN = 0 };
enum { HX_MAX_JSON_DEPTH = 64 };

typedef struct hx_grammar_edge {
    uint32_t from, target;
    uint32_t callee; /* 0 for none */
    uint32_t limit;  /* unless 0, the edge adds 1 to its rule's count, which must have been below this */
    bool nests;      /* the callee is a value inside an array or an object */
    bool reads;      /* a byte from `first` to `last` */
    uint8_t first, last;
} hx_grammar_edge;

typedef struct hx_grammar_node {
    hx_range edges;
    /* Any plain text (token_index.h) may follow until the rule's count is this, and no more. UINT32_MAX is without end,
     * and 0 promises nothing. */
    uint32_t plain_limit;
    uint32_t least_limit; /* of all edges of its string */
    uint8_t depth;        /* the least nesting on a way to HX_RETURN; above HX_MAX_JSON_DEPTH if there is no way */
} hx_grammar_node;

typedef struct hx_grammar {
    const hx_tokenizer *tokenizer; /* borrowed */
    hx_budget budget;
    hx_buffer nodes, edges;
    hx_interner shared_rules; /* by what they were made from */
    uint32_t start;
} hx_grammar;

void hx_grammar_init(hx_grammar *grammar, const hx_tokenizer *tokenizer);
void hx_grammar_free(hx_grammar *grammar);

uint32_t hx_grammar_add_node(hx_grammar *grammar);
void hx_grammar_add_edge(hx_grammar *grammar, hx_grammar_edge edge);
/* An edge that reads nothing. */
void hx_grammar_link(hx_grammar *grammar, uint32_t from, uint32_t target);
/* Each gives a node from which something leads to `next`. */
uint32_t hx_grammar_bytes(hx_grammar *grammar, hx_text bytes, uint32_t next);
uint32_t hx_grammar_call(hx_grammar *grammar, uint32_t callee, uint32_t next);
uint32_t hx_grammar_either(hx_grammar *grammar, uint32_t one, uint32_t other);

/* One node for each `kind` and key, so that a rule is built once. True if it is new, and the caller must build it. */
bool hx_grammar_share(hx_grammar *grammar, char kind, const void *key, size_t size, uint32_t *node_out);

typedef struct hx_grammar_mark {
    size_t node_bytes, edge_bytes;
} hx_grammar_mark;

static inline hx_grammar_mark hx_grammar_mark_of(const hx_grammar *grammar)
{
    return (hx_grammar_mark){grammar->nodes.size, grammar->edges.size};
}

/* Drops what was added after the mark, and its failure. The steps stay spent. */
void hx_grammar_undo(hx_grammar *grammar, hx_grammar_mark mark);

/* Sets each node's edges and depth. */
void hx_grammar_finish(hx_grammar *grammar);

static inline hx_grammar_node *hx_grammar_node_at(const hx_grammar *grammar, uint32_t node)
{
    return &HX_ITEM(grammar->nodes, hx_grammar_node, node);
}

#endif
