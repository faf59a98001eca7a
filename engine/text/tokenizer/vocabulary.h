/* The bytes of each token, and the token of given bytes. Once filled, any thread. */
#ifndef HX_ENGINE_TEXT_TOKENIZER_VOCABULARY_H
#define HX_ENGINE_TEXT_TOKENIZER_VOCABULARY_H

#include "base/text/json.h"
#include "base/text/unicode.h"

#define HX_NO_TOKEN UINT32_MAX
enum { HX_MAX_TOKEN_ID = (1 << 22) - 1 };

#define HX_SPACE_MARK "▁" /* how SentencePiece spells a space */

/* Zeroed is empty. Set the first two before loading. */
typedef struct hx_vocabulary {
    bool is_byte_level; /* or else tokens are spelled as text, with HX_SPACE_MARK */
    bool decodes_bytes; /* such text then includes the likes of <0x0A> */
    hx_buffer pieces;   /* where each token's bytes are, by id */
    hx_buffer bytes;
    uint32_t *slots; /* a hash table of ids */
    size_t slot_mask;
    uint32_t *longest_after; /* for each two bytes, the size of the longest token that starts with them */
    size_t longest_bytes;    /* of any token */
} hx_vocabulary;

/* `spellings` is tokenizer.json's model.vocab. Call hx_vocabulary_free after a failure too. */
hx_status hx_vocabulary_load(hx_vocabulary *vocabulary, json_t *spellings);
void hx_vocabulary_free(hx_vocabulary *vocabulary);

/* Records an added token, for decoding alone. A byte-level token that already has bytes keeps them. */
hx_status hx_vocabulary_add(hx_vocabulary *vocabulary, uint32_t token, hx_text text, bool special);

/* For a byte-level vocabulary. HX_NO_TOKEN if no token has exactly these bytes. */
uint32_t hx_vocabulary_find(const hx_vocabulary *vocabulary, hx_text text);
/* Empty for a special or unknown token. */
hx_text hx_vocabulary_piece(const hx_vocabulary *vocabulary, uint32_t token);
/* Empty for any but a special token. */
hx_text hx_vocabulary_special(const hx_vocabulary *vocabulary, uint32_t token);
/* One more than the highest id. */
size_t hx_vocabulary_size(const hx_vocabulary *vocabulary);
/* False if `text`, as BPE gets it, cannot be `tokens` tokens or fewer, however it is cut. It reads only what that many
 * could cover. */
bool hx_vocabulary_could_cover(const hx_vocabulary *vocabulary, hx_text text, size_t tokens);

/* The byte that a spelling such as <0x0A> stands for, or -1. */
int hx_fallback_byte(hx_text spelling);

/* The id of `spelling` in `spellings`, which hx_vocabulary_load has checked, or HX_NO_TOKEN. */
uint32_t hx_token_spelled(const json_t *spellings, const char *spelling);

#endif
