#include "engine/grammar/rules/parse_states.h"

#include <stdlib.h>

/* One way to read the bytes so far. */
typedef struct position {
    uint32_t node, count, depth;
    uint32_t returns_to; /* a set of positions; OUTERMOST; or NEW_CALL plus a call that begins at this byte */
} position;

#define OUTERMOST HX_REFUSED
#define NEW_CALL (1U << 31)

/* A call's value is its last caller, plus 1; or, once it is known, NEW_CALL plus the set that it returns to. */
typedef struct caller {
    position after;
    uint32_t earlier; /* plus 1 */
} caller;

typedef struct byte_move {
    position after;
    uint8_t first, last;
} byte_move;

static uint32_t set_size(const hx_interner *sets, uint32_t set)
{
    return hx_interner_entry(sets, set)->size / sizeof(position);
}

static position member_of(const hx_interner *sets, uint32_t set, uint32_t index)
{
    return ((const position *)hx_interner_key(sets, set))[index];
}

static int by_fields(const void *one, const void *other)
{
    return memcmp(one, other, sizeof(position));
}

/* Puts a position on the stack, or if its rule has ended, those that it returns to. */
static void push(hx_parse_states *states, position at)
{
    if (at.node != HX_RETURN || at.returns_to == OUTERMOST)
        HX_PUSH(&states->budget, &states->stack, position, at);
    else
        hx_budget_append(&states->budget, &states->stack, hx_interner_key(&states->sets, at.returns_to),
                         hx_interner_entry(&states->sets, at.returns_to)->size);
}

/* Takes the positions from `first` on off the stack, and gives their set. */
static uint32_t pop_set(hx_parse_states *states, uint32_t first)
{
    uint32_t count = HX_ITEMS(states->stack, position) - first, kept = 1;
    if (!count)
        return HX_REFUSED;
    position *members = &HX_ITEM(states->stack, position, first);
    if (count > 1 && hx_budget_spend(&states->budget, 8 * (size_t)count))
        qsort(members, count, sizeof *members, by_fields);
    for (uint32_t i = 1; i < count; i++)
        if (by_fields(&members[i], &members[kept - 1]))
            members[kept++] = members[i];
    states->stack.size = first * sizeof *members;
    return hx_intern(&states->budget, &states->sets, members, kept * sizeof *members);
}

/* Once all callers are known, replaces a new call with the set of their positions. */
static position settle(hx_parse_states *states, position at)
{
    if (!(at.returns_to & NEW_CALL))
        return at;
    uint32_t *call = &hx_interner_entry(&states->calls, at.returns_to - NEW_CALL)->value;
    if (!(*call & NEW_CALL)) {
        uint32_t first = HX_ITEMS(states->stack, position);
        for (uint32_t next = *call; next; next = HX_ITEM(states->callers, caller, next - 1).earlier)
            push(states, settle(states, HX_ITEM(states->callers, caller, next - 1).after));
        *call = NEW_CALL + pop_set(states, first);
    }
    at.returns_to = *call - NEW_CALL;
    return at;
}

static void reach(hx_parse_states *states, position at)
{
    hx_intern(&states->budget, &states->reached, &at, sizeof at);
}

static bool can_finish(const hx_parse_states *states, position at)
{
    return at.depth + hx_grammar_node_at(states->grammar, at.node)->depth <= HX_MAX_JSON_DEPTH;
}

static void follow(hx_parse_states *states, position at, const hx_grammar_edge *edge)
{
    hx_budget *budget = &states->budget;
    position after = {edge->target, at.count + (edge->limit != 0), at.depth, at.returns_to};
    position inside = {edge->callee, 0, at.depth + edge->nests, 0};
    if ((edge->limit && at.count >= edge->limit) || !can_finish(states, after) || !can_finish(states, inside))
        return;
    if (edge->reads) {
        HX_PUSH(budget, &states->moves, byte_move, {after, edge->first, edge->last});
    } else if (!edge->callee) {
        reach(states, after);
    } else {
        uint32_t call = hx_intern(budget, &states->calls, &inside, sizeof inside);
        if (budget->status != HX_OK)
            return;
        uint32_t *last_caller = &hx_interner_entry(&states->calls, call)->value;
        *last_caller =
            HX_PUSH(budget, &states->callers, caller, {after, *last_caller}) ? HX_ITEMS(states->callers, caller) : 0;
        inside.returns_to = NEW_CALL + call;
        reach(states, inside);
    }
}

/* Finds every edge that can read the state's next byte. */
static void find_moves(hx_parse_states *states, uint32_t state, hx_parse_row *row)
{
    hx_interner_clear(&states->reached);
    hx_interner_clear(&states->calls);
    states->callers.size = states->moves.size = 0;
    for (uint32_t i = 0; i < set_size(&states->sets, state); i++)
        reach(states, member_of(&states->sets, state, i));
    for (uint32_t next = 0; next < hx_interner_count(&states->reached) && states->budget.status == HX_OK; next++) {
        position at = member_of(&states->reached, next, 0);
        const hx_grammar_node *node = hx_grammar_node_at(states->grammar, at.node);
        if (at.node == HX_RETURN) {
            assert(!(at.returns_to & NEW_CALL));
            row->accepts |= at.returns_to == OUTERMOST;
            for (uint32_t i = 0; i < set_size(&states->sets, at.returns_to); i++)
                reach(states, member_of(&states->sets, at.returns_to, i));
        }
        if (node->plain_limit)
            row->plain_characters = HX_MAX(row->plain_characters, node->plain_limit - at.count);
        for (uint32_t i = 0; i < node->edges.count && hx_budget_spend(&states->budget, 1); i++)
            follow(states, at, &HX_ITEM(states->grammar->edges, hx_grammar_edge, node->edges.first + i));
    }
    row->refuses_longer = set_size(&states->sets, state) == 1 &&
                          hx_grammar_node_at(states->grammar, member_of(&states->sets, state, 0).node)->plain_limit;
}

hx_parse_row *hx_parse_add_row(hx_parse_states *states, uint32_t state)
{
    hx_parse_row row = {0};
    find_moves(states, state, &row);
    byte_move *moves = states->moves.bytes;
    uint32_t count = HX_ITEMS(states->moves, byte_move);
    for (uint32_t i = 0; i < count && states->budget.status == HX_OK; i++)
        moves[i].after = settle(states, moves[i].after);
    for (uint32_t first = 0; first < HX_COUNT(row.next) && hx_budget_spend(&states->budget, count);) {
        uint32_t last = UINT8_MAX; /* of the bytes that do as the first does */
        for (uint32_t i = 0; i < count; i++) {
            if (moves[i].last >= first)
                last = HX_MIN(last, moves[i].first > first ? moves[i].first - 1U : moves[i].last);
            if (moves[i].last >= first && moves[i].first <= first)
                push(states, moves[i].after);
        }
        for (uint32_t next = pop_set(states, 0); first <= last;)
            row.next[first++] = next;
    }
    if (!hx_budget_append(&states->budget, &states->rows, &row, sizeof row))
        return NULL;
    hx_interner_entry(&states->sets, state)->value = HX_ITEMS(states->rows, hx_parse_row);
    return &HX_ITEM(states->rows, hx_parse_row, HX_ITEMS(states->rows, hx_parse_row) - 1);
}

uint32_t hx_parse_start(hx_parse_states *states)
{
    hx_intern(&states->budget, &states->sets, NULL, 0); /* HX_REFUSED */
    push(states, (position){states->grammar->start, 0, 0, OUTERMOST});
    return pop_set(states, 0);
}

uint32_t hx_parse_uncounted(hx_parse_states *states, uint32_t state, uint32_t characters)
{
    for (uint32_t i = 0; i < set_size(&states->sets, state); i++) {
        position at = member_of(&states->sets, state, i);
        if (at.count + characters <= hx_grammar_node_at(states->grammar, at.node)->least_limit)
            at.count = 0;
        push(states, at);
    }
    return pop_set(states, 0);
}

/* In `old`, a set's value is its new number once it has one. */
static uint32_t copy_set(hx_parse_states *states, hx_interner *old, uint32_t set)
{
    uint32_t *copy = &hx_interner_entry(old, set)->value, first = HX_ITEMS(states->stack, position);
    if (*copy || set == OUTERMOST || states->budget.status != HX_OK)
        return *copy;
    for (uint32_t i = 0; i < set_size(old, set); i++) {
        position at = member_of(old, set, i);
        at.returns_to = copy_set(states, old, at.returns_to);
        HX_PUSH(&states->budget, &states->stack, position, at);
    }
    return *copy = pop_set(states, first);
}

uint32_t hx_parse_states_keep(hx_parse_states *states, uint32_t state)
{
    hx_interner old = states->sets;
    for (uint32_t set = 0; set < hx_interner_count(&old); set++)
        hx_interner_entry(&old, set)->value = 0;
    states->sets = (hx_interner){0};
    states->rows.size = 0;
    hx_intern(&states->budget, &states->sets, NULL, 0);
    state = copy_set(states, &old, state);
    hx_interner_free(&old);
    return state;
}

size_t hx_parse_states_bytes(const hx_parse_states *states)
{
    return states->sets.keys.size + states->sets.entries.size + states->sets.slots.size + states->rows.size;
}

void hx_parse_states_free(hx_parse_states *states)
{
    hx_interner_free(&states->sets);
    hx_interner_free(&states->reached);
    hx_interner_free(&states->calls);
    free(states->rows.bytes);
    free(states->callers.bytes);
    free(states->moves.bytes);
    free(states->stack.bytes);
}
