#include "engine/grammar/rules/token_index.h"

#include "base/arith.h"
#include "base/error.h"

#include <pthread.h>
#include <stdlib.h>

struct hx_token_index {
    pthread_mutex_t mutex;
    hx_token_tables tables;
    bool is_built;
};

typedef struct listed_token {
    hx_text bytes;
    uint32_t token;
} listed_token;

hx_text hx_token_bytes(const hx_tokenizer *tokenizer, uint32_t token, char code[HX_SPECIAL_CODE_BYTES])
{
    hx_text text;
    hx_tokenizer_special(tokenizer, token, &text.size);
    if (text.size) {
        code[0] = (char)HX_SPECIAL_BYTE;
        for (int i = 1; i < HX_SPECIAL_CODE_BYTES; i++)
            code[i] = (char)(token >> 8 * (HX_SPECIAL_CODE_BYTES - 1 - i));
        return (hx_text){code, HX_SPECIAL_CODE_BYTES};
    }
    text.bytes = hx_tokenizer_piece(tokenizer, token, &text.size);
    if (text.size > HX_MAX_PIECE_BYTES || (text.size && memchr(text.bytes, HX_SPECIAL_BYTE, text.size)))
        text.size = 0;
    return text;
}

/* 0 unless the token is plain. */
static size_t plain_characters(hx_text bytes)
{
    size_t count = 0;
    for (size_t i = 0; i < bytes.size; i++) {
        if (!hx_is_plain_byte(bytes.bytes[i]))
            return 0;
        count += !hx_utf8_is_continuation(bytes.bytes[i]);
    }
    return count <= HX_MAX_PLAIN_CHARACTERS && hx_utf8_valid_bytes(bytes) == bytes.size ? count : 0;
}

static int by_bytes(const void *one, const void *other)
{
    return hx_text_compare(((const listed_token *)one)->bytes, ((const listed_token *)other)->bytes);
}

/* Tokens with the same bytes end in sibling nodes. */
static hx_status build_trie(listed_token *tokens, size_t count, hx_buffer *trie)
{
    uint32_t path[HX_MAX_PIECE_BYTES], nodes = 0;
    size_t depth = 0;
    qsort(tokens, count, sizeof *tokens, by_bytes);
    for (size_t i = 0; i <= count; i++) {
        hx_text bytes = i < count ? tokens[i].bytes : (hx_text){0};
        size_t shared = 0;
        while (shared < depth && shared + 1 < bytes.size && tokens[i - 1].bytes.bytes[shared] == bytes.bytes[shared])
            shared++;
        while (depth > shared)
            ((hx_trie_node *)trie->bytes)[path[--depth]].after = nodes;
        for (; depth < bytes.size; path[depth++] = nodes++) {
            hx_trie_node node = {0, depth + 1 == bytes.size ? tokens[i].token : UINT32_MAX, (uint16_t)depth,
                                 (uint8_t)bytes.bytes[depth]};
            HX_TRY(hx_buffer_append(trie, &node, sizeof node));
        }
    }
    return HX_OK;
}

/* `listed` has room for every token: the plain ones fill it from the front, and the others from the back. */
static hx_status fill_tables(hx_token_tables *tables, listed_token *listed, char *codes)
{
    size_t plain_count = 0, first_other = tables->vocab, words = tables->mask_words;
    for (uint32_t token = 0; token < tables->vocab; token++) {
        hx_text bytes = hx_token_bytes(tables->tokenizer, token, codes + (size_t)token * HX_SPECIAL_CODE_BYTES);
        size_t characters = plain_characters(bytes);
        if (characters)
            tables->plain_masks[characters * words + token / 32] |= 1U << token % 32;
        if (bytes.size)
            listed[characters ? plain_count++ : --first_other] = (listed_token){bytes, token};
    }
    for (size_t i = words; i < (HX_MAX_PLAIN_CHARACTERS + 1) * words; i++)
        tables->plain_masks[i] |= tables->plain_masks[i - words];
    HX_TRY(build_trie(listed, plain_count, &tables->plain_trie));
    return build_trie(listed + first_other, tables->vocab - first_other, &tables->other_trie);
}

static hx_status build(hx_token_tables *tables)
{
    tables->plain_trie.size = tables->other_trie.size = 0;
    free(tables->plain_masks); /* of a try that failed */
    tables->plain_masks = calloc((size_t)(HX_MAX_PLAIN_CHARACTERS + 1) * tables->mask_words, sizeof(uint32_t));
    listed_token *listed = calloc(tables->vocab, sizeof *listed);
    char *codes = calloc(tables->vocab, HX_SPECIAL_CODE_BYTES);
    hx_status status = tables->plain_masks && listed && codes ? fill_tables(tables, listed, codes) : HX_OUT_OF_MEMORY();
    free(listed);
    free(codes);
    return status;
}

hx_status hx_token_index_open(const hx_tokenizer *tokenizer, uint32_t vocab, hx_token_index **index_out)
{
    hx_token_index *index = calloc(1, sizeof *index);
    if (!index)
        return HX_OUT_OF_MEMORY();
    pthread_mutex_init(&index->mutex, NULL);
    index->tables = (hx_token_tables){tokenizer, vocab, .mask_words = (uint32_t)hx_div_up(vocab, 32)};
    *index_out = index;
    return HX_OK;
}

void hx_token_index_close(hx_token_index *index)
{
    if (!index)
        return;
    pthread_mutex_destroy(&index->mutex);
    free(index->tables.plain_trie.bytes);
    free(index->tables.other_trie.bytes);
    free(index->tables.plain_masks);
    free(index);
}

hx_status hx_token_index_tables(hx_token_index *index, const hx_token_tables **tables_out)
{
    pthread_mutex_lock(&index->mutex);
    hx_status status = index->is_built ? HX_OK : build(&index->tables);
    index->is_built = status == HX_OK;
    pthread_mutex_unlock(&index->mutex);
    if (status == HX_OK)
        *tables_out = &index->tables;
    return status;
}
