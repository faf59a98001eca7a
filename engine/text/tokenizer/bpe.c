#include "engine/text/tokenizer/bpe.h"

#include "base/error.h"

#include <stdlib.h>
#include <string.h>

enum { SHORT_WORD_BYTES = 128 };

typedef struct hx_bpe_merge {
    uint32_t left, right;
    uint32_t rank; /* from 1; 0 in a free slot */
    uint32_t merged;
} hx_bpe_merge;

/* The slot that holds this pair's merge, or the free one where it belongs. */
static hx_bpe_merge *merge_for(const hx_bpe *bpe, uint32_t left, uint32_t right)
{
    for (uint64_t hash = ((uint64_t)left << 22 ^ right) * 0x9e3779b97f4a7c15 >> 36;; hash++) {
        hx_bpe_merge *slot = &bpe->merges[hash & bpe->merge_mask];
        if (!slot->rank || (slot->left == left && slot->right == right))
            return slot;
    }
}

hx_status hx_bpe_check(const json_t *model)
{
    /* Early files, GPT-2's among them, name no type. */
    const char *type = hx_json_text(model, "type", hx_json_get(model, "merges") ? "BPE" : "unnamed");
    const char *variant = hx_json_flag(model, "byte_fallback", false)             ? "SentencePiece's byte_fallback"
                          : *hx_json_text(model, "continuing_subword_prefix", "") ? "continuing_subword_prefix"
                          : *hx_json_text(model, "end_of_word_suffix", "")        ? "end_of_word_suffix"
                          : json_number_value(hx_json_get(model, "dropout")) != 0 ? "dropout"
                                                                                  : NULL;
    if (strcmp(type, "BPE") != 0)
        return HX_FAIL(HX_UNSUPPORTED, "model type %s is not supported", type);
    return variant ? HX_FAIL(HX_UNSUPPORTED, "BPE with %s is not supported", variant) : HX_OK;
}

/* A merge is written "a b" or ["a", "b"]. */
static bool split_merge(const json_t *entry, hx_text *left_out, const char **right_out)
{
    const char *line = json_string_value(entry), *space = line ? strchr(line, ' ') : NULL;
    const char *left = space ? line : json_string_value(json_array_get(entry, 0));
    const char *right = space ? space + 1 : json_string_value(json_array_get(entry, 1));
    if (!left || !right || json_array_size(entry) > 2)
        return false;
    *left_out = (hx_text){left, space ? (size_t)(space - line) : strlen(left)};
    *right_out = right;
    return true;
}

static hx_status add_merge(hx_bpe *bpe, const json_t *spellings, const json_t *entry, uint32_t rank, hx_buffer *joined)
{
    hx_text left;
    const char *right;
    if (!split_merge(entry, &left, &right))
        return HX_FAIL(HX_INVALID, "merge %u is not a pair of tokens", rank);
    joined->size = 0;
    HX_TRY(hx_buffer_append(joined, left.bytes, left.size));
    HX_TRY(hx_buffer_append(joined, right, strlen(right) + 1));
    char *spelling = joined->bytes;
    hx_bpe_merge merge = {.right = hx_token_spelled(spellings, right), .rank = rank};
    merge.merged = hx_token_spelled(spellings, spelling);
    spelling[left.size] = '\0';
    merge.left = hx_token_spelled(spellings, spelling);
    if (merge.left == HX_NO_TOKEN || merge.right == HX_NO_TOKEN || merge.merged == HX_NO_TOKEN)
        return HX_FAIL(HX_INVALID, "merge %u ('%.60s', '%.60s') needs a token that model.vocab lacks", rank, spelling,
                       right);
    *merge_for(bpe, merge.left, merge.right) = merge;
    return HX_OK;
}

static hx_status load_merges(hx_bpe *bpe, const json_t *spellings, const json_t *merges)
{
    if (!json_is_array(merges))
        return HX_FAIL(HX_INVALID, "model.merges must be a list");
    size_t slot_count = 2, count = json_array_size(merges);
    while (slot_count <= count + count / 2)
        slot_count *= 2;
    bpe->merges = calloc(slot_count, sizeof *bpe->merges);
    if (!bpe->merges)
        return HX_OUT_OF_MEMORY();
    bpe->merge_mask = slot_count - 1;
    hx_buffer joined = {0};
    hx_status status = HX_OK;
    for (size_t i = 0; i < count && status == HX_OK; i++) {
        const json_t *entry = json_array_get(merges, i);
        const char *line = json_string_value(entry);
        if (!line || strncmp(line, "#version", strlen("#version")) != 0) /* the heading of a merges.txt */
            status = add_merge(bpe, spellings, entry, (uint32_t)i + 1, &joined);
    }
    free(joined.bytes);
    return status;
}

hx_status hx_bpe_load(hx_bpe *bpe, const json_t *model, const hx_vocabulary *vocabulary)
{
    const json_t *spellings = hx_json_get(model, "vocab");
    const char *unknown = hx_json_text(model, "unk_token", NULL);
    bpe->vocabulary = vocabulary;
    bpe->unknown_token = unknown ? hx_token_spelled(spellings, unknown) : HX_NO_TOKEN;
    bpe->fuse_unknown = hx_json_flag(model, "fuse_unk", false);
    bpe->whole_words = hx_json_flag(model, "ignore_merges", false);
    for (int byte = 0; byte < 256; byte++)
        bpe->byte_tokens[byte] = hx_vocabulary_find(vocabulary, (hx_text){&(char){(char)byte}, 1});
    return load_merges(bpe, spellings, hx_json_get(model, "merges"));
}

void hx_bpe_free(hx_bpe *bpe)
{
    free(bpe->merges);
}

/* A word's tokens so far, as a linked list in an array. One that was merged away holds HX_NO_TOKEN. */
typedef struct symbol {
    uint32_t token;
    int32_t previous, next; /* -1 at the ends */
} symbol;

/* A merge that was possible when it was queued. */
typedef struct candidate {
    uint64_t order; /* the rank, then the left symbol's index */
    uint32_t merged;
} candidate;

typedef struct merger {
    const hx_bpe *bpe;
    hx_cancel *cancel;
    symbol *symbols;
    candidate *heap; /* each merge takes one and adds at most two, so two for each byte are enough */
    size_t queued;
} merger;

/* NULL unless the symbol at `index` and the next can merge. */
static const hx_bpe_merge *merge_at(const merger *word, int32_t index)
{
    if (index < 0 || word->symbols[index].token == HX_NO_TOKEN || word->symbols[index].next < 0)
        return NULL;
    const symbol *left = &word->symbols[index];
    const hx_bpe_merge *merge = merge_for(word->bpe, left->token, word->symbols[left->next].token);
    return merge->rank ? merge : NULL;
}

static void queue_merge(merger *word, int32_t index)
{
    const hx_bpe_merge *merge = merge_at(word, index);
    if (!merge)
        return;
    candidate added = {(uint64_t)merge->rank << 32 | (uint32_t)index, merge->merged};
    size_t place = word->queued++;
    for (; place && word->heap[(place - 1) / 2].order > added.order; place = (place - 1) / 2)
        word->heap[place] = word->heap[(place - 1) / 2];
    word->heap[place] = added;
}

static candidate take_first(merger *word)
{
    candidate *heap = word->heap, first = heap[0], last = heap[--word->queued];
    size_t place = 0;
    for (size_t child = 1; child < word->queued; place = child, child = 2 * child + 1) {
        child += child + 1 < word->queued && heap[child + 1].order < heap[child].order;
        if (last.order <= heap[child].order)
            break;
        heap[place] = heap[child];
    }
    heap[place] = last;
    return first;
}

static hx_status apply_merges(merger *word, int32_t count)
{
    for (int32_t index = 0; index < count; index++) {
        HX_TRY(hx_cancel_poll(word->cancel, 1));
        queue_merge(word, index);
    }
    while (word->queued) {
        HX_TRY(hx_cancel_poll(word->cancel, 1));
        candidate first = take_first(word);
        int32_t index = (int32_t)(uint32_t)first.order;
        const hx_bpe_merge *merge = merge_at(word, index);
        if (!merge || merge->merged != first.merged)
            continue;
        symbol *left = &word->symbols[index], *right = &word->symbols[left->next];
        left->token = merge->merged;
        left->next = right->next;
        right->token = HX_NO_TOKEN;
        if (left->next >= 0)
            word->symbols[left->next].previous = index;
        queue_merge(word, left->previous);
        queue_merge(word, index);
    }
    return HX_OK;
}

static hx_status merge_word(merger *word, hx_text text, hx_buffer *tokens)
{
    const hx_bpe *bpe = word->bpe;
    int32_t count = 0;
    bool after_unknown = false;
    for (size_t i = 0; i < text.size; i++) {
        uint32_t token = bpe->byte_tokens[(uint8_t)text.bytes[i]];
        bool unknown = token == HX_NO_TOKEN;
        if (unknown && !(after_unknown && bpe->fuse_unknown))
            token = bpe->unknown_token;
        after_unknown = unknown;
        if (token != HX_NO_TOKEN) {
            word->symbols[count] = (symbol){token, count - 1, count + 1};
            count++;
        }
    }
    if (!count)
        return HX_OK;
    word->symbols[count - 1].next = -1;
    HX_TRY(apply_merges(word, count));
    for (int32_t index = 0; index >= 0; index = word->symbols[index].next)
        HX_TRY(hx_buffer_append(tokens, &word->symbols[index].token, sizeof(uint32_t)));
    return HX_OK;
}

hx_status hx_bpe_encode(const hx_bpe *bpe, hx_text word, hx_cancel *cancel, hx_buffer *tokens)
{
    HX_TRY(hx_cancel_poll(cancel, 1));
    uint32_t whole = bpe->whole_words ? hx_vocabulary_find(bpe->vocabulary, word) : HX_NO_TOKEN;
    if (whole != HX_NO_TOKEN)
        return hx_buffer_append(tokens, &whole, sizeof whole);
    if (word.size <= SHORT_WORD_BYTES) {
        symbol symbols[SHORT_WORD_BYTES];
        candidate heap[2 * SHORT_WORD_BYTES];
        return merge_word(&(merger){bpe, cancel, symbols, heap, 0}, word, tokens);
    }
    symbol *symbols = calloc(word.size, sizeof *symbols);
    candidate *heap = calloc(2 * word.size, sizeof *heap);
    hx_status status =
        symbols && heap ? merge_word(&(merger){bpe, cancel, symbols, heap, 0}, word, tokens) : HX_OUT_OF_MEMORY();
    free(heap);
    free(symbols);
    return status;
}
