/* What tokenizer.c loads and tokenizer_encode.c uses. */
#ifndef HX_ENGINE_TEXT_TOKENIZER_TOKENIZER_STATE_H
#define HX_ENGINE_TEXT_TOKENIZER_TOKENIZER_STATE_H

#include "engine/text/tokenizer/added_tokens.h"
#include "engine/text/tokenizer/bpe.h"
#include "engine/text/tokenizer/normalizer.h"
#include "engine/text/tokenizer/pretokenizer.h"
#include "engine/text/tokenizer/tokenizer.h"

struct hx_tokenizer {
    hx_vocabulary vocabulary;
    hx_bpe bpe;
    hx_added_tokens raw_tokens, normalized_tokens;
    hx_buffer added_ids;
    uint32_t eos_token; /* or HX_NO_TOKEN */
    bool splits_special_tokens;
    hx_normalizer normalizer;
    bool strips_first_space; /* of a decoded text */
    hx_pretokenizer *pretokenizer;
    bool has_template;
    hx_buffer leading_tokens, trailing_tokens;
};

#endif
