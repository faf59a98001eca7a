/* Finds added tokens, such as <|im_start|>, which are matched in the text before BPE. Once filled, any thread. */
#ifndef HX_ENGINE_TEXT_TOKENIZER_ADDED_TOKENS_H
#define HX_ENGINE_TEXT_TOKENIZER_ADDED_TOKENS_H

#include "base/text/unicode.h"

typedef struct hx_added_token {
    uint32_t id;
    bool single_word;             /* does not match beside a word character */
    bool strip_left, strip_right; /* swallows the white space on that side */
    bool stays_text;              /* is found, which hides the tokens within it, but is left to BPE */
} hx_added_token;

/* Zeroed is empty. */
typedef struct hx_added_tokens {
    hx_buffer nodes; /* a trie of their bytes */
} hx_added_tokens;

/* `content` is not empty. */
hx_status hx_added_tokens_insert(hx_added_tokens *tokens, hx_text content, hx_added_token token);
void hx_added_tokens_free(hx_added_tokens *tokens);

/* A pass over valid UTF-8. Set `text`, and for a chat's prompt the next two fields. Zero the rest. */
typedef struct hx_added_scan {
    hx_text text;
    const uint8_t *origins; /* of its bytes */
    const uint8_t *allowed; /* for each token id, the last origin that may spell it */
    size_t searched;        /* where the search goes on */
    size_t consumed;        /* the end of the last token, with the space it swallowed */
    size_t stripped;        /* the end of the last run of space that was swallowed */
} hx_added_scan;

/* Finds the leftmost, and there the longest, token. `plain_out` is the text before it, or with false all the rest. */
bool hx_added_tokens_next(const hx_added_tokens *tokens, hx_added_scan *scan, hx_text *plain_out, uint32_t *id_out);

#endif
