/* Cuts text into the words that BPE works within. Once open, any thread. */
#ifndef HX_ENGINE_TEXT_TOKENIZER_PRETOKENIZER_H
#define HX_ENGINE_TEXT_TOKENIZER_PRETOKENIZER_H

#include "base/text/json.h"
#include "base/text/unicode.h"

typedef struct hx_pretokenizer hx_pretokenizer;

/* `description` is tokenizer.json's pre_tokenizer: any Split, Digits and Metaspace steps, and perhaps ByteLevel
 * last. It may be NULL. */
hx_status hx_pretokenizer_open(const json_t *description, hx_pretokenizer **pretokenizer_out);
void hx_pretokenizer_close(hx_pretokenizer *pretokenizer);
bool hx_pretokenizer_is_byte_level(const hx_pretokenizer *pretokenizer);

typedef struct hx_word_sink {
    hx_status (*take)(void *context, hx_text word); /* the word is never empty, and is borrowed for the call */
    void *context;
} hx_word_sink;

/* Hands over each word in order. `text` is valid UTF-8, shorter than 2 GiB. `is_first` unless an added token
 * came before it. */
hx_status hx_pretokenizer_split(const hx_pretokenizer *pretokenizer, hx_text text, bool is_first,
                                const hx_word_sink *sink);

#endif
