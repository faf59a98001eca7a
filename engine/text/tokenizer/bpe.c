#include "engine/text/tokenizer/bpe.h"

#include "base/error.h"
#include "engine/text/tokenizer/origin.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SHORT_WORD_BYTES = 128, CODE_POINTS = 0x110000 };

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
    const char *variant = *hx_json_text(model, "continuing_subword_prefix", "")   ? "continuing_subword_prefix"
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

/* A byte's token stands for another byte than it ends with. */
static void note_join_to_space(hx_bpe *bpe, hx_text left)
{
    if (!left.size || memmem(left.bytes, left.size, "<0x", 3))
        memset(bpe->ends_run, 0, sizeof bpe->ends_run);
    else
        bpe->ends_run[(uint8_t)left.bytes[left.size - 1]] = false;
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
    if (merge.left == bpe->unknown_token || merge.right == bpe->unknown_token)
        memset(bpe->ends_run, 0, sizeof bpe->ends_run);
    if (hx_text_starts(hx_text_from(right), hx_text_from(HX_SPACE_MARK)))
        note_join_to_space(bpe, left);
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

static hx_status load_characters(hx_bpe *bpe, json_t *spellings, bool has_fallback)
{
    bpe->character_tokens = calloc(CODE_POINTS, sizeof *bpe->character_tokens);
    if (!bpe->character_tokens)
        return HX_OUT_OF_MEMORY();
    for (void *item = json_object_iter(spellings); item; item = json_object_iter_next(spellings, item)) {
        hx_text spelling = hx_text_from(json_object_iter_key(item));
        size_t size = 0;
        int32_t character = spelling.size ? hx_utf8_next(spelling, &size) : -1;
        if (character >= 0 && size == spelling.size)
            bpe->character_tokens[character] = (uint32_t)json_integer_value(json_object_iter_value(item)) + 1;
    }
    bool has_all_bytes = true;
    for (unsigned byte = 0; byte < 256; byte++) {
        char spelling[8];
        snprintf(spelling, sizeof spelling, "<0x%02X>", byte);
        bpe->byte_tokens[byte] = has_fallback ? hx_token_spelled(spellings, spelling) : HX_NO_TOKEN;
        has_all_bytes &= bpe->byte_tokens[byte] != HX_NO_TOKEN;
    }
    /* Where a character may be dropped, its neighbours meet. */
    bool keeps_all = has_all_bytes || bpe->unknown_token != HX_NO_TOKEN;
    memset(bpe->ends_run, keeps_all && hx_token_spelled(spellings, HX_SPACE_MARK) != HX_NO_TOKEN, sizeof bpe->ends_run);
    return HX_OK;
}

hx_status hx_bpe_load(hx_bpe *bpe, const json_t *model, const hx_vocabulary *vocabulary)
{
    json_t *spellings = hx_json_get(model, "vocab");
    const char *unknown = hx_json_text(model, "unk_token", NULL);
    bpe->vocabulary = vocabulary;
    bpe->unknown_token = unknown ? hx_token_spelled(spellings, unknown) : HX_NO_TOKEN;
    bpe->fuse_unknown = hx_json_flag(model, "fuse_unk", false);
    bpe->whole_words = hx_json_flag(model, "ignore_merges", false);
    bool has_fallback = hx_json_flag(model, "byte_fallback", false);
    if (vocabulary->is_byte_level ? has_fallback : bpe->whole_words)
        return HX_FAIL(HX_UNSUPPORTED, "BPE with %s ByteLevel is not supported",
                       has_fallback && vocabulary->is_byte_level ? "byte_fallback after" : "ignore_merges but without");
    if (!vocabulary->is_byte_level)
        HX_TRY(load_characters(bpe, spellings, has_fallback));
    for (int byte = 0; vocabulary->is_byte_level && byte < 256; byte++)
        bpe->byte_tokens[byte] = hx_vocabulary_find(vocabulary, (hx_text){&(char){(char)byte}, 1});
    return load_merges(bpe, spellings, hx_json_get(model, "merges"));
}

void hx_bpe_free(hx_bpe *bpe)
{
    free(bpe->character_tokens);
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
    const uint8_t *allowed;
    hx_cancel *cancel;
    symbol *symbols;
    candidate *heap; /* each merge takes one and adds at most two, so two for each byte are enough */
    size_t queued;
} merger;

static bool may_make(const merger *word, uint32_t token)
{
    return token != HX_NO_TOKEN && (!word->allowed || word->allowed[token] == HX_FROM_CALLER);
}

/* NULL unless the symbol at `index` and the next can merge. */
static const hx_bpe_merge *merge_at(const merger *word, int32_t index)
{
    if (index < 0 || word->symbols[index].token == HX_NO_TOKEN || word->symbols[index].next < 0)
        return NULL;
    const symbol *left = &word->symbols[index];
    const hx_bpe_merge *merge = merge_for(word->bpe, left->token, word->symbols[left->next].token);
    return merge->rank && may_make(word, merge->merged) ? merge : NULL;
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

static void add_symbol(merger *word, int32_t *count, uint32_t token)
{
    if (token == HX_NO_TOKEN)
        return;
    word->symbols[*count] = (symbol){token, *count - 1, *count + 1};
    ++*count;
}

static bool add_fallback(merger *word, int32_t *count, hx_text character)
{
    for (size_t i = 0; i < character.size; i++)
        if (word->bpe->byte_tokens[(uint8_t)character.bytes[i]] == HX_NO_TOKEN)
            return false;
    for (size_t i = 0; i < character.size; i++)
        add_symbol(word, count, word->bpe->byte_tokens[(uint8_t)character.bytes[i]]);
    return true;
}

/* As in Hugging Face's, the unknown token waits for the next known character, even past a fallback. */
static int32_t make_symbols(merger *word, hx_text text)
{
    const hx_bpe *bpe = word->bpe;
    int32_t count = 0;
    bool has_unknown = false;
    for (size_t end = 0; end < text.size;) {
        size_t begin = end;
        uint32_t token = bpe->character_tokens ? bpe->character_tokens[hx_utf8_next(text, &end)] - 1
                                               : bpe->byte_tokens[(uint8_t)text.bytes[end++]];
        bool is_known = bpe->character_tokens ? may_make(word, token) : token != HX_NO_TOKEN;
        if (!is_known && bpe->character_tokens && add_fallback(word, &count, hx_text_slice(text, begin, end)))
            continue;
        if (has_unknown && (is_known || !bpe->fuse_unknown))
            add_symbol(word, &count, bpe->unknown_token);
        has_unknown = !is_known;
        add_symbol(word, &count, is_known ? token : HX_NO_TOKEN);
    }
    add_symbol(word, &count, has_unknown ? bpe->unknown_token : HX_NO_TOKEN);
    return count;
}

static hx_status merge_run(merger *word, hx_text text, hx_buffer *tokens)
{
    int32_t count = make_symbols(word, text);
    if (!count)
        return HX_OK;
    word->symbols[count - 1].next = -1;
    HX_TRY(apply_merges(word, count));
    for (int32_t index = 0; index >= 0; index = word->symbols[index].next)
        HX_TRY(hx_buffer_append(tokens, &word->symbols[index].token, sizeof(uint32_t)));
    return HX_OK;
}

static hx_status encode_run(merger job, hx_text run, hx_buffer *tokens)
{
    if (run.size <= SHORT_WORD_BYTES) {
        symbol symbols[SHORT_WORD_BYTES];
        candidate heap[2 * SHORT_WORD_BYTES];
        job.symbols = symbols;
        job.heap = heap;
        return merge_run(&job, run, tokens);
    }
    job.symbols = calloc(run.size, sizeof *job.symbols);
    job.heap = calloc(2 * run.size, sizeof *job.heap);
    hx_status status = job.symbols && job.heap ? merge_run(&job, run, tokens) : HX_OUT_OF_MEMORY();
    free(job.heap);
    free(job.symbols);
    return status;
}

/* SentencePiece's word is the whole text. Cutting it where no merge reaches across keeps the heap small. */
static size_t end_of_run(const hx_bpe *bpe, hx_text word, size_t begin)
{
    hx_text mark = hx_text_from(HX_SPACE_MARK);
    for (size_t end = begin + 1; bpe->character_tokens && end < word.size; end++)
        if (word.bytes[end] == *mark.bytes && bpe->ends_run[(uint8_t)word.bytes[end - 1]] &&
            hx_text_starts(hx_text_slice(word, end, word.size), mark))
            return end;
    return word.size;
}

hx_status hx_bpe_encode(const hx_bpe *bpe, hx_text word, const uint8_t *allowed, hx_cancel *cancel, hx_buffer *tokens)
{
    merger job = {.bpe = bpe, .allowed = allowed, .cancel = cancel};
    HX_TRY(hx_cancel_poll(cancel, 1));
    uint32_t whole = bpe->whole_words ? hx_vocabulary_find(bpe->vocabulary, word) : HX_NO_TOKEN;
    if (may_make(&job, whole))
        return hx_buffer_append(tokens, &whole, sizeof whole);
    for (size_t begin = 0, end; begin < word.size; begin = end) {
        end = end_of_run(bpe, word, begin);
        HX_TRY(encode_run(job, hx_text_slice(word, begin, end), tokens));
    }
    return HX_OK;
}
