#include "engine/grammar/automata/dfa.h"

#include <stdlib.h>

void hx_dfa_free(hx_dfa *dfa)
{
    free(dfa->states.bytes);
    free(dfa->edges.bytes);
    *dfa = (hx_dfa){0};
}

void hx_dfa_add_state(hx_budget *budget, hx_dfa *dfa, bool accepts)
{
    HX_PUSH(budget, &dfa->states, hx_dfa_state, {{HX_ITEMS(dfa->edges, hx_dfa_edge), 0}, accepts});
}

static void add_range(hx_budget *budget, hx_dfa *dfa, uint32_t first, uint32_t last, uint32_t target)
{
    if (first > last || budget->status != HX_OK)
        return;
    uint32_t from = HX_ITEMS(dfa->states, hx_dfa_state) - 1;
    hx_range *own = &HX_ITEM(dfa->states, hx_dfa_state, from).edges;
    hx_dfa_edge *before = own->count ? &HX_ITEM(dfa->edges, hx_dfa_edge, own->first + own->count - 1) : NULL;
    if (before && before->target == target && before->last + 1 == first)
        before->last = last;
    else
        own->count += HX_PUSH(budget, &dfa->edges, hx_dfa_edge, {first, last, from, target});
}

void hx_dfa_add_edge(hx_budget *budget, hx_dfa *dfa, uint32_t first, uint32_t last, uint32_t target)
{
    add_range(budget, dfa, first, HX_MIN(last, HX_FIRST_SURROGATE - 1), target);
    add_range(budget, dfa, HX_MAX(first, HX_LAST_SURROGATE + 1), last, target);
}

hx_dfa hx_dfa_of_length(hx_budget *budget, size_t least)
{
    hx_dfa dfa = {0};
    for (size_t state = 0; state <= least && budget->status == HX_OK; state++) {
        hx_dfa_add_state(budget, &dfa, state == least);
        hx_dfa_add_edge(budget, &dfa, 0, HX_LAST_CHARACTER, (uint32_t)HX_MIN(state + 1, least));
    }
    return dfa;
}

static int by_bytes(const void *one, const void *other)
{
    return hx_text_compare(*(const hx_text *)one, *(const hx_text *)other);
}

/* The words that begin with the same `offset` bytes. */
typedef struct word_group {
    size_t first, end, offset;
} word_group;

hx_dfa hx_dfa_of_words(hx_budget *budget, hx_text *words, size_t count)
{
    hx_dfa dfa = {0};
    hx_buffer groups = {0}; /* one for each state */
    if (count)
        qsort(words, count, sizeof *words, by_bytes);
    HX_PUSH(budget, &groups, word_group, {0, count, 0});
    for (uint32_t state = 0; state < HX_ITEMS(groups, word_group); state++) {
        word_group group = HX_ITEM(groups, word_group, state);
        size_t next = group.first;
        while (next < group.end && words[next].size == group.offset)
            next++;
        hx_dfa_add_state(budget, &dfa, next > group.first);
        while (next < group.end && hx_budget_spend(budget, 1)) {
            word_group part = {next, 0, group.offset};
            int32_t character = hx_utf8_next(words[next], &part.offset);
            while (next < group.end && hx_utf8_next(words[next], &(size_t){group.offset}) == character)
                next++;
            part.end = next;
            hx_budget_spend(budget, part.end - part.first);
            hx_dfa_add_edge(budget, &dfa, character, character, HX_ITEMS(groups, word_group));
            HX_PUSH(budget, &groups, word_group, part);
        }
    }
    free(groups.bytes);
    return dfa;
}

/* How much of the word ends its first `matched` characters followed by `next`. */
static uint32_t overlap(const uint32_t *word, uint32_t matched, uint32_t next)
{
    uint32_t size = matched + 1;
    while (size && (word[size - 1] != next || memcmp(word, word + matched + 1 - size, (size - 1) * sizeof *word) != 0))
        size--;
    return size;
}

hx_dfa hx_dfa_without(hx_budget *budget, hx_text word)
{
    hx_dfa dfa = {0};
    hx_buffer decoded = {0};
    for (size_t offset = 0; offset < word.size;)
        HX_PUSH(budget, &decoded, uint32_t, hx_utf8_next(word, &offset));
    const uint32_t *characters = decoded.bytes, count = HX_ITEMS(decoded, uint32_t);
    for (uint32_t matched = 0; matched < count; matched++) {
        hx_dfa_add_state(budget, &dfa, true);
        for (uint32_t first = 0, last; first <= HX_LAST_CHARACTER; first = last + 1) {
            last = HX_LAST_CHARACTER;
            for (uint32_t i = 0; i <= matched; i++)
                if (characters[i] >= first)
                    last = HX_MIN(last, characters[i] - (characters[i] > first));
            uint32_t target = overlap(characters, matched, first);
            if (target < count)
                hx_dfa_add_edge(budget, &dfa, first, last, target);
        }
    }
    free(decoded.bytes);
    return dfa;
}

/* Adds the state that is a pair of the operands'. */
static void add_pair(hx_budget *budget, const hx_dfa *left, const hx_dfa *right, bool subtracts, hx_interner *pairs,
                     hx_dfa *dfa)
{
    const uint32_t *pair = hx_interner_key(pairs, HX_ITEMS(dfa->states, hx_dfa_state));
    hx_dfa_state one = HX_ITEM(left->states, hx_dfa_state, pair[0]), other = {{0, 0}, false};
    if (pair[1] != HX_UNREACHABLE)
        other = HX_ITEM(right->states, hx_dfa_state, pair[1]);
    hx_dfa_add_state(budget, dfa, one.accepts && other.accepts != subtracts);
    uint32_t at = other.edges.first, end = at + other.edges.count;
    hx_budget_spend(budget, one.edges.count + other.edges.count);
    for (uint32_t i = 0; i < one.edges.count; i++) {
        hx_dfa_edge edge = HX_ITEM(left->edges, hx_dfa_edge, one.edges.first + i);
        for (uint32_t first = edge.first, last; first <= edge.last; first = last + 1) {
            while (at < end && HX_ITEM(right->edges, hx_dfa_edge, at).last < first)
                at++;
            const hx_dfa_edge *beside = at < end ? &HX_ITEM(right->edges, hx_dfa_edge, at) : NULL;
            bool is_shared = beside && beside->first <= first;
            last = beside ? HX_MIN(edge.last, is_shared ? beside->last : beside->first - 1) : edge.last;
            uint32_t next[] = {edge.target, is_shared ? beside->target : HX_UNREACHABLE};
            if (is_shared || subtracts)
                hx_dfa_add_edge(budget, dfa, first, last, hx_intern(budget, pairs, next, sizeof next));
        }
    }
}

static hx_dfa combine(hx_budget *budget, hx_dfa left, hx_dfa right, bool subtracts)
{
    hx_dfa dfa = {0};
    hx_interner pairs = {0};
    hx_intern(budget, &pairs, (uint32_t[]){0, 0}, 2 * sizeof(uint32_t));
    while (budget->status == HX_OK && HX_ITEMS(dfa.states, hx_dfa_state) < hx_interner_count(&pairs))
        add_pair(budget, &left, &right, subtracts, &pairs, &dfa);
    hx_interner_free(&pairs);
    hx_dfa_free(&left);
    hx_dfa_free(&right);
    return dfa;
}

hx_dfa hx_dfa_intersect(hx_budget *budget, hx_dfa left, hx_dfa right)
{
    return combine(budget, left, right, false);
}

hx_dfa hx_dfa_subtract(hx_budget *budget, hx_dfa left, hx_dfa right)
{
    return combine(budget, left, right, true);
}

void hx_dfa_measure(hx_budget *budget, const hx_dfa *dfa, bool (*follows)(const hx_dfa_edge *), uint32_t *distances)
{
    uint32_t states = HX_ITEMS(dfa->states, hx_dfa_state), edge_count = HX_ITEMS(dfa->edges, hx_dfa_edge), queued = 0;
    const hx_dfa_edge *edges = dfa->edges.bytes;
    hx_buffer memory = {0};
    if (!hx_budget_append(budget, &memory, NULL, (2 * (size_t)states + edge_count) * sizeof(uint32_t)))
        return;
    /* The edges into each state are a linked list of their numbers, plus 1. */
    uint32_t *queue = memory.bytes, *first_in = queue + states, *next_in = first_in + states;
    for (uint32_t i = 0; i < edge_count; i++) {
        if (follows && !follows(&edges[i]))
            continue;
        next_in[i] = first_in[edges[i].target];
        first_in[edges[i].target] = i + 1;
    }
    for (uint32_t state = 0; state < states; state++)
        if (!distances[state])
            queue[queued++] = state;
    for (uint32_t at = 0; at < queued; at++) {
        for (uint32_t in = first_in[queue[at]]; in; in = next_in[in - 1]) {
            uint32_t from = edges[in - 1].from;
            if (distances[from] != HX_UNREACHABLE)
                continue;
            distances[from] = distances[queue[at]] + 1;
            queue[queued++] = from;
        }
    }
    free(memory.bytes);
}
