/* BPE over bytes, or over characters as in SentencePiece, as a model's tokenizer.json and the files beside it describe
 * it. Any thread may encode and decode. */
#ifndef HX_ENGINE_TEXT_TOKENIZER_TOKENIZER_H
#define HX_ENGINE_TEXT_TOKENIZER_TOKENIZER_H

#include "base/cancel.h"
#include "base/text/unicode.h"
#include "engine/text/tokenizer/origin.h"

typedef struct hx_tokenizer hx_tokenizer;

hx_status hx_tokenizer_open(const char *model_dir, hx_tokenizer **tokenizer_out);
void hx_tokenizer_close(hx_tokenizer *tokenizer);

/* The ids that Hugging Face's tokenizer gives, with the tokens its post-processor adds. Text that is not UTF-8 is
 * HX_INVALID. The caller frees the ids. */
hx_status hx_tokenizer_encode(const hx_tokenizer *tokenizer, const char *text, size_t text_bytes, uint32_t **tokens_out,
                              size_t *count_out);

/* Zeroed is hx_tokenizer_encode's way. */
typedef struct hx_encoding {
    bool bare; /* without the post-processor's tokens, for text that spells out its own, as a chat template's does */
    /* Past this many, unless it is 0, the result is HX_NO_SPACE. The work until then grows with this, not the text. */
    size_t max_tokens;
    hx_cancel cancel;
    /* For a chat's prompt, the origin of each byte; and for each token id, the last origin that may spell it. Where
     * another does, that is plain text. */
    const uint8_t *origins, *allowed;
} hx_encoding;

hx_status hx_tokenizer_encode_with(const hx_tokenizer *tokenizer, hx_text text, const hx_encoding *how,
                                   uint32_t **tokens_out, size_t *count_out);
/* No text of more bytes is this many tokens, unless the tokenizer drops most of it. */
size_t hx_tokenizer_max_text_bytes(const hx_tokenizer *tokenizer, size_t tokens);

/* One more than the highest id. */
size_t hx_tokenizer_size(const hx_tokenizer *tokenizer);
/* The tokens that are matched in a text before BPE, special or not. */
const uint32_t *hx_tokenizer_added(const hx_tokenizer *tokenizer, size_t *count_out);
/* False if the tokenizer's files name no eos_token. */
bool hx_tokenizer_eos(const hx_tokenizer *tokenizer, uint32_t *token_out);

/* The bytes of one token, which may end inside a character. None for a special or unknown token. */
const char *hx_tokenizer_piece(const hx_tokenizer *tokenizer, uint32_t token, size_t *bytes_out);

/* Whether decoding drops a space at the start of a text, which stands for the one that encoding put there. */
bool hx_tokenizer_strips_first_space(const hx_tokenizer *tokenizer);

/* How a special token is written. None for any other. */
const char *hx_tokenizer_special(const hx_tokenizer *tokenizer, uint32_t token, size_t *bytes_out);

/* Valid UTF-8 with a NUL after it: broken sequences become U+FFFD, and special tokens are left out. The caller frees
 * the text. */
hx_status hx_tokenizer_decode(const hx_tokenizer *tokenizer, const uint32_t *tokens, size_t count, char **text_out,
                              size_t *bytes_out);

#endif
