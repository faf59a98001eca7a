/* A tree becomes a nondeterministic automaton, built from its end backwards, and that becomes a deterministic one. */
#include "engine/grammar/automata/regex.h"

#include "engine/grammar/automata/regex_parse.h"

#include <stdlib.h>

typedef enum nfa_kind { NFA_ACCEPT, NFA_FAIL, NFA_CLASS, NFA_SPLIT, NFA_BEGIN, NFA_PAST_BEGIN, NFA_END } nfa_kind;

typedef struct nfa_node {
    nfa_kind kind;
    uint32_t next, other;
    hx_range ranges;
    uint32_t seen[2]; /* by which closure, before and after the end of the string */
} nfa_node;

/* The first nodes. From ANY_REST, every string is accepted. */
enum { ACCEPT, FAIL, ANY_CHARACTER, ANY_REST };

typedef struct regex_builder {
    hx_budget *budget;
    hx_regex_tree tree;
    hx_buffer nodes;
    hx_buffer pending, found; /* of a closure: node * 2, plus 1 after the end of the string; and nodes */
    uint32_t closures, open_loops;
} regex_builder;

static nfa_node *node_at(const regex_builder *builder, uint32_t node)
{
    return &HX_ITEM(builder->nodes, nfa_node, node);
}

static uint32_t add_node(regex_builder *builder, nfa_kind kind, uint32_t next, uint32_t other)
{
    uint32_t node = HX_ITEMS(builder->nodes, nfa_node);
    return HX_PUSH(builder->budget, &builder->nodes, nfa_node, {kind, next, .other = other}) ? node : 0;
}

static uint32_t add_class(regex_builder *builder, hx_range ranges, uint32_t next)
{
    uint32_t node = add_node(builder, NFA_CLASS, next, 0);
    if (node)
        node_at(builder, node)->ranges = ranges;
    return node;
}

static uint32_t add_range(regex_builder *builder, uint32_t first, uint32_t last, uint32_t next)
{
    HX_PUSH(builder->budget, &builder->tree.ranges, hx_characters, {first, last});
    return add_class(builder, (hx_range){HX_ITEMS(builder->tree.ranges, hx_characters) - 1, 1}, next);
}

static void set_next(regex_builder *builder, uint32_t node, uint32_t next)
{
    if (builder->budget->status == HX_OK)
        node_at(builder, node)->next = next;
}

static int by_value(const void *one, const void *other)
{
    return HX_COMPARE(*(const uint32_t *)one, *(const uint32_t *)other);
}

static void visit(regex_builder *builder, uint32_t node, bool has_ended)
{
    HX_PUSH(builder->budget, &builder->pending, uint32_t, node * 2 + has_ended);
}

/* The state of the nodes that the pending ones lead to without a character. */
static uint32_t close_pending(regex_builder *builder, bool at_begin, hx_interner *states)
{
    builder->closures++;
    builder->found.size = 0;
    while (builder->pending.size && builder->budget->status == HX_OK) {
        builder->pending.size -= sizeof(uint32_t);
        uint32_t item = HX_ITEM(builder->pending, uint32_t, HX_ITEMS(builder->pending, uint32_t));
        nfa_node *node = node_at(builder, item / 2);
        bool has_ended = item % 2 && node->kind != NFA_ACCEPT;
        if (node->seen[has_ended] == builder->closures)
            continue;
        node->seen[has_ended] = builder->closures;
        if (node->kind == NFA_ACCEPT || (node->kind == NFA_CLASS && !has_ended))
            HX_PUSH(builder->budget, &builder->found, uint32_t, item / 2);
        if (node->kind == NFA_SPLIT)
            visit(builder, node->other, has_ended);
        if (node->kind == NFA_SPLIT || node->kind == NFA_END || node->kind == (at_begin ? NFA_BEGIN : NFA_PAST_BEGIN))
            visit(builder, node->next, has_ended || node->kind == NFA_END);
    }
    if (node_at(builder, ANY_CHARACTER)->seen[false] == builder->closures) /* the others add nothing */
        return hx_intern(builder->budget, states, (uint32_t[]){ACCEPT, ANY_CHARACTER}, 2 * sizeof(uint32_t));
    if (builder->found.size && hx_budget_spend(builder->budget, builder->found.size))
        qsort(builder->found.bytes, HX_ITEMS(builder->found, uint32_t), sizeof(uint32_t), by_value);
    return hx_intern(builder->budget, states, builder->found.bytes, builder->found.size);
}

/* Visits where a state's nodes go with `first`. Gives the last character from there on that does the same. */
static uint32_t step(regex_builder *builder, const hx_interner *states, uint32_t state, uint32_t first)
{
    const uint32_t *nodes = hx_interner_key(states, state);
    uint32_t last = HX_LAST_CHARACTER;
    for (uint32_t i = 0; i < hx_interner_entry(states, state)->size / sizeof *nodes; i++) {
        const nfa_node *node = node_at(builder, nodes[i]);
        for (uint32_t at = 0; at < node->ranges.count && hx_budget_spend(builder->budget, 1); at++) {
            hx_characters range = HX_ITEM(builder->tree.ranges, hx_characters, node->ranges.first + at);
            if (range.last >= first)
                last = HX_MIN(last, range.first > first ? range.first - 1 : range.last);
            if (range.last >= first && range.first <= first)
                visit(builder, node->next, false);
        }
    }
    return last;
}

static hx_dfa determinise(regex_builder *builder, uint32_t start, bool at_begin)
{
    hx_budget *budget = builder->budget;
    hx_dfa dfa = {0};
    hx_interner states = {0};
    if (budget->status != HX_OK)
        return dfa;
    visit(builder, start, false);
    close_pending(builder, at_begin, &states);
    for (uint32_t state = 0; state < hx_interner_count(&states) && budget->status == HX_OK; state++) {
        const uint32_t *nodes = hx_interner_key(&states, state);
        hx_dfa_add_state(budget, &dfa, hx_interner_entry(&states, state)->size && nodes[0] == ACCEPT);
        for (uint32_t first = 0, last; first <= HX_LAST_CHARACTER && budget->status == HX_OK; first = last + 1) {
            last = step(builder, &states, state, first);
            if (builder->pending.size)
                hx_dfa_add_edge(budget, &dfa, first, last, close_pending(builder, false, &states));
        }
    }
    hx_interner_free(&states);
    return dfa;
}

/* Takes over the automaton, and gives the node of its start. */
static uint32_t embed(regex_builder *builder, hx_dfa dfa)
{
    uint32_t base = HX_ITEMS(builder->nodes, nfa_node);
    for (uint32_t state = 0; state < HX_ITEMS(dfa.states, hx_dfa_state); state++)
        add_node(builder, NFA_SPLIT, FAIL, HX_ITEM(dfa.states, hx_dfa_state, state).accepts ? ACCEPT : FAIL);
    for (uint32_t i = 0; i < HX_ITEMS(dfa.edges, hx_dfa_edge) && builder->budget->status == HX_OK; i++) {
        hx_dfa_edge edge = HX_ITEM(dfa.edges, hx_dfa_edge, i);
        uint32_t others = node_at(builder, base + edge.from)->next;
        uint32_t own = add_range(builder, edge.first, edge.last, base + edge.target);
        set_next(builder, base + edge.from, add_node(builder, NFA_SPLIT, own, others));
    }
    hx_dfa_free(&dfa);
    return base;
}

static uint32_t build(regex_builder *builder, uint32_t number, uint32_t next);

/* The rest of the string must fit both the lookahead and all that follows it, which must therefore be built. */
static uint32_t build_lookahead(regex_builder *builder, const hx_regex_term *term, uint32_t next)
{
    if (builder->open_loops)
        HX_GIVE_UP(builder->budget, HX_UNSUPPORTED,
                   "\"pattern\" repeats a lookahead without end, which cannot be enforced; rewrite it");
    uint32_t ahead = build(builder, term->last_child, ANY_REST), both = FAIL;
    for (int at_begin = 0; at_begin < 2; at_begin++) {
        hx_dfa rest = determinise(builder, next, at_begin), seen = determinise(builder, ahead, at_begin);
        uint32_t start = embed(builder, term->kind == HX_REGEX_AHEAD ? hx_dfa_intersect(builder->budget, rest, seen)
                                                                     : hx_dfa_subtract(builder->budget, rest, seen));
        both = add_node(builder, NFA_SPLIT, add_node(builder, at_begin ? NFA_BEGIN : NFA_PAST_BEGIN, start, 0), both);
    }
    return both;
}

static uint32_t build_repeat(regex_builder *builder, const hx_regex_term *term, uint32_t next)
{
    uint32_t start = next;
    if (term->most == UINT32_MAX) {
        start = add_node(builder, NFA_SPLIT, FAIL, next);
        builder->open_loops++;
        set_next(builder, start, build(builder, term->last_child, start));
        builder->open_loops--;
    }
    for (uint32_t i = term->least; term->most != UINT32_MAX && i < term->most && builder->budget->status == HX_OK; i++)
        start = add_node(builder, NFA_SPLIT, build(builder, term->last_child, start), next);
    for (uint32_t i = 0; i < term->least && builder->budget->status == HX_OK; i++)
        start = build(builder, term->last_child, start);
    return start;
}

/* Gives the node from which the term leads to `next`. */
static uint32_t build(regex_builder *builder, uint32_t number, uint32_t next)
{
    if (!hx_budget_spend(builder->budget, 2))
        return FAIL;
    const hx_regex_term *terms = builder->tree.terms.bytes, *term = &terms[number - 1];
    uint32_t start = term->kind == HX_REGEX_CHOICE ? FAIL : next;
    switch (term->kind) {
    case HX_REGEX_CLASS:
        return add_class(builder, term->ranges, next);
    case HX_REGEX_REPEAT:
        return build_repeat(builder, term, next);
    case HX_REGEX_BEGIN:
    case HX_REGEX_END:
        return add_node(builder, term->kind == HX_REGEX_BEGIN ? NFA_BEGIN : NFA_END, next, 0);
    case HX_REGEX_AHEAD:
    case HX_REGEX_NOT_AHEAD:
        return build_lookahead(builder, term, next);
    default:
        for (uint32_t child = term->last_child; child; child = terms[child - 1].earlier_sibling)
            start = term->kind == HX_REGEX_CHOICE ? add_node(builder, NFA_SPLIT, build(builder, child, next), start)
                                                  : build(builder, child, start);
        return start;
    }
}

hx_dfa hx_regex_dfa(hx_budget *budget, hx_text pattern)
{
    regex_builder builder = {.budget = budget};
    uint32_t root = hx_regex_parse(budget, pattern, &builder.tree);
    add_node(&builder, NFA_ACCEPT, 0, 0);
    add_node(&builder, NFA_FAIL, 0, 0);
    add_range(&builder, 0, HX_LAST_CHARACTER, ANY_REST);
    add_node(&builder, NFA_SPLIT, ANY_CHARACTER, ACCEPT);
    uint32_t search = add_node(&builder, NFA_SPLIT, FAIL, build(&builder, root, ANY_REST));
    set_next(&builder, search, add_range(&builder, 0, HX_LAST_CHARACTER, search));
    hx_dfa dfa = determinise(&builder, search, true);
    free(builder.tree.terms.bytes);
    free(builder.tree.ranges.bytes);
    free(builder.nodes.bytes);
    free(builder.pending.bytes);
    free(builder.found.bytes);
    return dfa;
}
