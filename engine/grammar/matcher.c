#include "engine/grammar/matcher.h"

#include "engine/grammar/private.h"
#include "engine/grammar/rules/parse_states.h"

#include <stdlib.h>

/* The steps bound how long one request can hold up the others. */
enum { STEPS_PER_TOKEN = 8 << 20, MAX_CACHE_BYTES = 4 << 20 };

struct hx_matcher {
    const hx_token_tables *tables;
    hx_parse_states states;
    uint32_t state;
    hx_buffer masks; /* a row's note is the number of its mask, plus 1 */
    hx_error failure;
    size_t end_count;
    uint32_t end_tokens[];
};

static bool has_token(const uint32_t *mask, uint32_t token)
{
    return mask[token / 32] >> token % 32 & 1;
}

hx_status hx_matcher_open(const hx_constraint *constraint, const uint32_t *end_tokens, size_t end_count,
                          hx_matcher **matcher_out)
{
    hx_matcher *matcher = calloc(1, sizeof *matcher + end_count * sizeof *end_tokens);
    if (!matcher)
        return HX_OUT_OF_MEMORY();
    matcher->tables = constraint->tables;
    for (size_t i = 0; i < end_count; i++)
        if (end_tokens[i] < matcher->tables->vocab)
            matcher->end_tokens[matcher->end_count++] = end_tokens[i];
    matcher->states = (hx_parse_states){&constraint->grammar, .budget = {STEPS_PER_TOKEN, HX_OK}};
    matcher->state = hx_parse_start(&matcher->states);
    if (!matcher->end_count)
        HX_GIVE_UP(&matcher->states.budget, HX_UNSUPPORTED,
                   "structured output needs an end-of-text token, and this model has none; give stop_token_ids");
    hx_status status = matcher->states.budget.status;
    if (status == HX_OK)
        *matcher_out = matcher;
    else
        hx_matcher_close(matcher);
    return status;
}

void hx_matcher_close(hx_matcher *matcher)
{
    if (!matcher)
        return;
    hx_parse_states_free(&matcher->states);
    free(matcher->masks.bytes);
    free(matcher);
}

static uint32_t state_after(hx_matcher *matcher, uint32_t state, uint32_t token)
{
    char code[HX_SPECIAL_CODE_BYTES];
    hx_text bytes = hx_token_bytes(matcher->tables->tokenizer, token, code);
    for (size_t i = 0; i < bytes.size; i++) {
        const hx_parse_row *row = hx_parse_row_of(&matcher->states, state);
        state = row ? row->next[(uint8_t)bytes.bytes[i]] : HX_REFUSED;
    }
    return state;
}

static bool accepts(hx_matcher *matcher, uint32_t state)
{
    const hx_parse_row *row = hx_parse_row_of(&matcher->states, state);
    return row && row->accepts;
}

/* A refused byte rules out all the tokens below it. */
static void allow_from_trie(hx_matcher *matcher, uint32_t start, const hx_buffer *trie, uint32_t *mask)
{
    const hx_trie_node *nodes = trie->bytes;
    uint32_t path[HX_MAX_PIECE_BYTES + 1];
    path[0] = start;
    for (uint32_t at = 0, count = HX_ITEMS(*trie, hx_trie_node); at < count;) {
        const hx_trie_node *node = &nodes[at];
        const hx_parse_row *row = hx_parse_row_of(&matcher->states, path[node->depth]);
        if (!row)
            return;
        uint32_t state = path[node->depth + 1] = row->next[node->byte];
        if (state != HX_REFUSED && node->token != UINT32_MAX)
            mask[node->token / 32] |= 1U << node->token % 32;
        at = state == HX_REFUSED ? node->after : at + 1;
    }
}

/* An end token adds no text to the reply, so only a special one can be the last part of the grammar. */
static void allow_ends(hx_matcher *matcher, uint32_t state, uint32_t *mask)
{
    for (const uint32_t *token = matcher->end_tokens; token < matcher->end_tokens + matcher->end_count; token++) {
        size_t special_bytes;
        hx_tokenizer_special(matcher->tables->tokenizer, *token, &special_bytes);
        bool ends = accepts(matcher, state) || (special_bytes && accepts(matcher, state_after(matcher, state, *token)));
        mask[*token / 32] = (mask[*token / 32] & ~(1U << *token % 32)) | (uint32_t)ends << *token % 32;
    }
}

static uint32_t *mask_at(const hx_matcher *matcher, uint32_t note)
{
    return &HX_ITEM(matcher->masks, uint32_t, (size_t)(note - 1) * matcher->tables->mask_words);
}

/* The note of the state's mask, or 0 after a failure. The plain tokens are nearly all, so it avoids testing them. */
static uint32_t find_mask(hx_matcher *matcher, uint32_t state)
{
    const hx_token_tables *tables = matcher->tables;
    hx_parse_states *states = &matcher->states;
    const hx_parse_row *row = states->budget.status == HX_OK ? hx_parse_row_of(states, state) : NULL;
    if (!row || row->note)
        return row ? row->note : 0;
    size_t words = tables->mask_words, plain = HX_MIN(row->plain_characters, HX_MAX_PLAIN_CHARACTERS);
    bool has_all_plain = plain == HX_MAX_PLAIN_CHARACTERS || row->refuses_longer;
    uint32_t alike = has_all_plain ? state : hx_parse_uncounted(states, state, HX_MAX_PLAIN_CHARACTERS);
    uint32_t alike_note = alike == state ? 0 : find_mask(matcher, alike);
    const uint32_t *ready = tables->plain_masks + (alike_note ? HX_MAX_PLAIN_CHARACTERS : plain) * words;
    if (!hx_budget_append(&states->budget, &matcher->masks, ready, words * sizeof *ready))
        return 0;
    uint32_t note = (uint32_t)(HX_ITEMS(matcher->masks, uint32_t) / words), *mask = mask_at(matcher, note), any = 0;
    for (size_t i = 0; alike_note && i < words; i++)
        mask[i] &= mask_at(matcher, alike_note)[i];
    if (!has_all_plain && !alike_note)
        allow_from_trie(matcher, state, &tables->plain_trie, mask);
    allow_from_trie(matcher, state, &tables->other_trie, mask);
    allow_ends(matcher, state, mask);
    for (size_t i = 0; i < words && !any; i++)
        any = mask[i];
    if (!any)
        HX_GIVE_UP(&states->budget, HX_INVALID, "no token can come next, unless it is one of stop_token_ids");
    return states->budget.status == HX_OK ? hx_parse_row_of(states, state)->note = note : 0;
}

const uint32_t *hx_matcher_mask(hx_matcher *matcher)
{
    if (matcher->failure.status != HX_OK)
        return NULL;
    uint32_t note = find_mask(matcher, matcher->state);
    if (note)
        return mask_at(matcher, note);
    hx_error_save(&matcher->failure,
                  HX_FAIL(matcher->states.budget.status, "the reply cannot go on: %s", hx_last_error()));
    return NULL;
}

hx_status hx_matcher_advance(hx_matcher *matcher, uint32_t token)
{
    const uint32_t *mask = hx_matcher_mask(matcher);
    if (!mask)
        return hx_error_restore(&matcher->failure);
    if (token >= matcher->tables->vocab || !has_token(mask, token))
        return HX_FAIL(HX_INVALID, "token %u does not follow the reply's schema", token);
    matcher->states.budget.steps = STEPS_PER_TOKEN;
    bool ends = false;
    for (size_t i = 0; i < matcher->end_count; i++)
        ends |= matcher->end_tokens[i] == token;
    if (!ends)
        matcher->state = state_after(matcher, matcher->state, token);
    if (hx_parse_states_bytes(&matcher->states) + matcher->masks.size > MAX_CACHE_BYTES) {
        matcher->state = hx_parse_states_keep(&matcher->states, matcher->state);
        matcher->masks.size = 0;
    }
    return matcher->states.budget.status;
}
