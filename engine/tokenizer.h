/* Byte-level BPE, as a model's tokenizer.json describes it. Any thread may encode and decode. */
#ifndef HX_ENGINE_TOKENIZER_H
#define HX_ENGINE_TOKENIZER_H

#include "helixkv/status.h"

#include <stddef.h>
#include <stdint.h>

typedef struct hx_tokenizer hx_tokenizer;

hx_status hx_tokenizer_open(const char *model_dir, hx_tokenizer **tokenizer_out);
void hx_tokenizer_close(hx_tokenizer *tokenizer);

/* The ids that Hugging Face's tokenizer gives, with the tokens its post-processor adds. Text that is not UTF-8 is
 * HX_INVALID. The caller frees the ids. */
hx_status hx_tokenizer_encode(const hx_tokenizer *tokenizer, const char *text, size_t text_bytes, uint32_t **tokens_out,
                              size_t *count_out);

/* The same without the post-processor's tokens, for text that spells out its own, as a chat template's does. */
hx_status hx_tokenizer_encode_bare(const hx_tokenizer *tokenizer, const char *text, size_t text_bytes,
                                   uint32_t **tokens_out, size_t *count_out);

/* The bytes of one token, which may end inside a character. None for a special or unknown token. */
const char *hx_tokenizer_piece(const hx_tokenizer *tokenizer, uint32_t token, size_t *bytes_out);

/* How a special token is written. None for any other. */
const char *hx_tokenizer_special(const hx_tokenizer *tokenizer, uint32_t token, size_t *bytes_out);

/* Valid UTF-8 with a NUL after it: broken sequences become U+FFFD, and special tokens are left out. The caller frees
 * the text. */
hx_status hx_tokenizer_decode(const hx_tokenizer *tokenizer, const uint32_t *tokens, size_t count, char **text_out,
                              size_t *bytes_out);

#endif
