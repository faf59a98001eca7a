#include "engine/grammar/rules/grammar.h"

#include <stdlib.h>

enum { COMPILE_STEPS = 32 << 20 };

void hx_grammar_init(hx_grammar *grammar, const hx_tokenizer *tokenizer)
{
    *grammar = (hx_grammar){tokenizer, .budget = {COMPILE_STEPS, HX_OK}};
    HX_PUSH(&grammar->budget, &grammar->nodes, hx_grammar_node, {.depth = 0});
}

void hx_grammar_free(hx_grammar *grammar)
{
    free(grammar->nodes.bytes);
    free(grammar->edges.bytes);
    hx_interner_free(&grammar->shared_rules);
}

uint32_t hx_grammar_add_node(hx_grammar *grammar)
{
    uint32_t node = HX_ITEMS(grammar->nodes, hx_grammar_node);
    return HX_PUSH(&grammar->budget, &grammar->nodes, hx_grammar_node, {.depth = HX_MAX_JSON_DEPTH + 1}) ? node
                                                                                                         : HX_RETURN;
}

void hx_grammar_add_edge(hx_grammar *grammar, hx_grammar_edge edge)
{
    HX_PUSH(&grammar->budget, &grammar->edges, hx_grammar_edge, edge);
}

void hx_grammar_link(hx_grammar *grammar, uint32_t from, uint32_t target)
{
    hx_grammar_add_edge(grammar, (hx_grammar_edge){from, .target = target});
}

uint32_t hx_grammar_bytes(hx_grammar *grammar, hx_text bytes, uint32_t next)
{
    for (size_t i = bytes.size; i-- && grammar->budget.status == HX_OK;) {
        uint32_t node = hx_grammar_add_node(grammar);
        uint8_t byte = bytes.bytes[i];
        hx_grammar_add_edge(grammar, (hx_grammar_edge){node, next, .reads = true, byte, byte});
        next = node;
    }
    return next;
}

uint32_t hx_grammar_call(hx_grammar *grammar, uint32_t callee, uint32_t next)
{
    uint32_t node = hx_grammar_add_node(grammar);
    hx_grammar_add_edge(grammar, (hx_grammar_edge){node, next, .callee = callee});
    return node;
}

uint32_t hx_grammar_either(hx_grammar *grammar, uint32_t one, uint32_t other)
{
    uint32_t node = hx_grammar_add_node(grammar);
    hx_grammar_link(grammar, node, one);
    hx_grammar_link(grammar, node, other);
    return node;
}

bool hx_grammar_share(hx_grammar *grammar, char kind, const void *key, size_t size, uint32_t *node_out)
{
    hx_buffer whole = {0};
    hx_budget_append(&grammar->budget, &whole, &kind, 1);
    hx_budget_append(&grammar->budget, &whole, key, size);
    uint32_t number = hx_intern(&grammar->budget, &grammar->shared_rules, whole.bytes, whole.size);
    free(whole.bytes);
    *node_out = HX_RETURN;
    if (grammar->budget.status != HX_OK)
        return false;
    uint32_t *node = &hx_interner_entry(&grammar->shared_rules, number)->value;
    bool is_new = !*node;
    *node_out = *node = is_new ? hx_grammar_add_node(grammar) : *node;
    return is_new && *node;
}

void hx_grammar_undo(hx_grammar *grammar, hx_grammar_mark mark)
{
    grammar->nodes.size = mark.node_bytes;
    grammar->edges.size = mark.edge_bytes;
    hx_interner_clear(&grammar->shared_rules);
    grammar->budget.status = HX_OK;
}

static void sort_edges(hx_grammar *grammar)
{
    hx_buffer sorted = {0};
    if (!hx_budget_append(&grammar->budget, &sorted, NULL, grammar->edges.size))
        return;
    const hx_grammar_edge *edges = grammar->edges.bytes;
    hx_grammar_node *nodes = grammar->nodes.bytes;
    for (uint32_t i = 0; i < HX_ITEMS(sorted, hx_grammar_edge); i++)
        nodes[edges[i].from].edges.count++;
    for (uint32_t node = 0, first = 0; node < HX_ITEMS(grammar->nodes, hx_grammar_node); node++) {
        uint32_t count = nodes[node].edges.count;
        nodes[node].edges = (hx_range){first, 0};
        first += count;
    }
    for (uint32_t i = 0; i < HX_ITEMS(sorted, hx_grammar_edge); i++) {
        hx_range *own = &nodes[edges[i].from].edges;
        HX_ITEM(sorted, hx_grammar_edge, own->first + own->count++) = edges[i];
    }
    free(grammar->edges.bytes);
    grammar->edges = sorted;
}

/* Works backwards from HX_RETURN, and looks at an edge again whenever its target or its callee has become shallower. */
static void find_depths(hx_grammar *grammar)
{
    size_t node_count = HX_ITEMS(grammar->nodes, hx_grammar_node),
           uses = 2 * (size_t)HX_ITEMS(grammar->edges, hx_grammar_edge);
    hx_buffer lists = {0}, changed = {0};
    if (!hx_budget_append(&grammar->budget, &lists, NULL, (node_count + uses) * sizeof(uint32_t)))
        return;
    const hx_grammar_edge *edges = grammar->edges.bytes;
    hx_grammar_node *nodes = grammar->nodes.bytes;
    /* Each node has a linked list of its uses, plus 1. A use is an edge * 2, plus 1 as its callee. */
    uint32_t *first_use = lists.bytes, *next_use = first_use + node_count;
    for (uint32_t use = 0; use < uses; use++) {
        uint32_t node = use % 2 ? edges[use / 2].callee : edges[use / 2].target;
        next_use[use] = first_use[node];
        first_use[node] = use + 1;
    }
    HX_PUSH(&grammar->budget, &changed, uint32_t, HX_RETURN);
    for (uint32_t at = 0; at < HX_ITEMS(changed, uint32_t); at++) {
        uint32_t use = first_use[HX_ITEM(changed, uint32_t, at)];
        for (; use && hx_budget_spend(&grammar->budget, 1); use = next_use[use - 1]) {
            const hx_grammar_edge *edge = &edges[(use - 1) / 2];
            int depth = HX_MAX(nodes[edge->target].depth, nodes[edge->callee].depth + edge->nests);
            if (depth < nodes[edge->from].depth && HX_PUSH(&grammar->budget, &changed, uint32_t, edge->from))
                nodes[edge->from].depth = (uint8_t)depth;
        }
    }
    free(lists.bytes);
    free(changed.bytes);
}

void hx_grammar_finish(hx_grammar *grammar)
{
    grammar->budget.steps = SIZE_MAX; /* what follows grows only as the grammar, which is paid for */
    hx_interner_free(&grammar->shared_rules);
    sort_edges(grammar);
    find_depths(grammar);
}
