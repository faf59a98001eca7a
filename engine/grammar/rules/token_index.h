/* A model's tokens, arranged so that a grammar can test them all at once. It is built at its first use. Any thread.
 *
 * Most tokens are *plain text*: whole characters that neither end a JSON string, nor begin or end a tag. Where a
 * grammar takes any plain text, those come as one ready mask, and only the few others have to be tested. */
#ifndef HX_ENGINE_GRAMMAR_RULES_TOKEN_INDEX_H
#define HX_ENGINE_GRAMMAR_RULES_TOKEN_INDEX_H

#include "engine/text/tokenizer/tokenizer.h"

/* A token with more characters does not count as plain, and one with more bytes is never allowed. */
enum { HX_MAX_PLAIN_CHARACTERS = 24, HX_MAX_PIECE_BYTES = 1024 };
/* To a grammar, a special token is this byte, which is never in UTF-8, and three of its id. */
enum { HX_SPECIAL_BYTE = 0xff, HX_SPECIAL_CODE_BYTES = 4 };

static inline bool hx_is_plain_byte(uint8_t byte)
{
    return byte >= ' ' && byte != '"' && byte != '\\' && byte != '<' && byte != '>' && byte != ']';
}

/* A trie lists its nodes depth first. */
typedef struct hx_trie_node {
    uint32_t after; /* the first node that is not below this one */
    uint32_t token; /* that ends here, or UINT32_MAX */
    uint16_t depth; /* the bytes before this one */
    uint8_t byte;
} hx_trie_node;

typedef struct hx_token_tables {
    const hx_tokenizer *tokenizer;
    uint32_t vocab, mask_words; /* a mask has a bit for each token */
    hx_buffer plain_trie, other_trie;
    uint32_t *plain_masks; /* [n]: the plain tokens of at most n characters */
} hx_token_tables;

typedef struct hx_token_index hx_token_index;

/* It borrows the tokenizer. `vocab` is the number of the model's logits. */
hx_status hx_token_index_open(const hx_tokenizer *tokenizer, uint32_t vocab, hx_token_index **index_out);
/* Takes NULL. */
void hx_token_index_close(hx_token_index *index);
/* They last until the close. */
hx_status hx_token_index_tables(hx_token_index *index, const hx_token_tables **tables_out);

/* The bytes that a grammar sees of a token, which may be in `code`. Empty for one that it never takes. */
hx_text hx_token_bytes(const hx_tokenizer *tokenizer, uint32_t token, char code[HX_SPECIAL_CODE_BYTES]);

#endif
