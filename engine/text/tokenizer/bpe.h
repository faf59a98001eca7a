/* Byte-pair encoding: turns one word into tokens by the model's ranked merges. Once loaded, any thread. */
#ifndef HX_ENGINE_TEXT_TOKENIZER_BPE_H
#define HX_ENGINE_TEXT_TOKENIZER_BPE_H

#include "base/cancel.h"
#include "engine/text/tokenizer/vocabulary.h"

/* Zeroed is empty. */
typedef struct hx_bpe {
    const hx_vocabulary *vocabulary; /* borrowed */
    struct hx_bpe_merge *merges;     /* a hash table by pair */
    size_t merge_mask;
    /* By code point, one more than the id, or 0. It is NULL if BPE starts from bytes; otherwise those are the fallback.
     */
    uint32_t *character_tokens;
    uint32_t byte_tokens[256];
    bool ends_run[256];     /* no merge joins a character that ends with this byte to a HX_SPACE_MARK after it */
    uint32_t unknown_token; /* for what has no token; with HX_NO_TOKEN that is dropped */
    bool fuse_unknown;
    bool whole_words; /* a word that is a token skips the merges */
} hx_bpe;

/* Refuses, by name, a tokenizer.json `model` that is not plain BPE. */
hx_status hx_bpe_check(const json_t *model);
/* `vocabulary` holds the model's vocab. Call hx_bpe_free after a failure too. */
hx_status hx_bpe_load(hx_bpe *bpe, const json_t *model, const hx_vocabulary *vocabulary);
void hx_bpe_free(hx_bpe *bpe);

/* Appends uint32_t ids to `tokens`, in O(n log n). The word is shorter than 2 GiB. `allowed` is NULL, or
 * hx_encoding's: a control token may be in BPE's own vocabulary too, and is then never made. */
hx_status hx_bpe_encode(const hx_bpe *bpe, hx_text word, const uint8_t *allowed, hx_cancel *cancel, hx_buffer *tokens);

#endif
