/* Text passes through: added tokens, the normalizer, added tokens that match normalized text, the pre-tokenizer and
 * BPE. The post-processor then puts its tokens around the result. */
#include "base/arith.h"
#include "base/error.h"
#include "base/size.h"
#include "engine/text/tokenizer/tokenizer_state.h"

#include <stdlib.h>

/* NFC can triple a text, and Oniguruma counts bytes in an int. */
#define MAX_TEXT_BYTES (512 * HX_MIB)
enum { MOST_NFC_SHRINKS = 4 };

typedef struct encoder {
    const hx_tokenizer *tokenizer;
    hx_encoding how;
    hx_buffer tokens;
    hx_normalizer_scratch normalized;
    bool is_past_start; /* an added token has come */
} encoder;

static hx_status too_many(const encoder *job)
{
    return HX_FAIL(HX_NO_SPACE, "the text has more than %zu tokens; shorten it", job->how.max_tokens);
}

static size_t token_count(const encoder *job)
{
    return job->tokens.size / sizeof(uint32_t);
}

static hx_status check_count(const encoder *job)
{
    return token_count(job) > job->how.max_tokens ? too_many(job) : HX_OK;
}

/* The pre-tokenizer and BPE each take many times a word's size, and a word may be the whole text. */
static hx_status check_room(const encoder *job, hx_text text)
{
    size_t room_tokens = job->how.max_tokens - token_count(job);
    return hx_vocabulary_could_cover(&job->tokenizer->vocabulary, text, room_tokens) ? HX_OK : too_many(job);
}

static hx_status encode_word(void *context, hx_text word)
{
    encoder *job = context;
    if (!job->tokenizer->vocabulary.is_byte_level) /* only now is the text spelled as the vocabulary is */
        HX_TRY(check_room(job, word));
    HX_TRY(hx_bpe_encode(&job->tokenizer->bpe, word, job->how.allowed, &job->how.cancel, &job->tokens));
    return check_count(job);
}

static hx_status encode_words(encoder *job, hx_text text, const uint8_t *origins)
{
    (void)origins;
    HX_TRY(check_count(job));
    if (job->tokenizer->vocabulary.is_byte_level)
        HX_TRY(check_room(job, text));
    return hx_pretokenizer_split(job->tokenizer->pretokenizer, text, !job->is_past_start,
                                 &(hx_word_sink){encode_word, job});
}

static hx_status encode_around(encoder *job, const hx_added_tokens *added, hx_text text, const uint8_t *origins,
                               hx_status (*encode_plain)(encoder *, hx_text, const uint8_t *))
{
    hx_added_scan scan = {.text = text, .origins = origins, .allowed = job->how.allowed};
    for (;;) {
        hx_text plain;
        uint32_t token = 0;
        bool found = hx_added_tokens_next(added, &scan, &plain, &token);
        HX_TRY(encode_plain(job, plain, origins ? origins + (plain.bytes - text.bytes) : NULL));
        if (!found)
            return HX_OK;
        job->is_past_start = true;
        HX_TRY(hx_buffer_append(&job->tokens, &token, sizeof token));
    }
}

static hx_status encode_normalized(encoder *job, hx_text text, const uint8_t *origins)
{
    HX_TRY(hx_normalize(&job->tokenizer->normalizer, &job->how.cancel, &job->normalized, &text, &origins));
    return encode_around(job, &job->tokenizer->normalized_tokens, text, origins, encode_words);
}

static hx_status encode_in_template(encoder *job, hx_text text)
{
    const hx_buffer *leading = &job->tokenizer->leading_tokens, *trailing = &job->tokenizer->trailing_tokens;
    HX_TRY(hx_buffer_append(&job->tokens, leading->bytes, job->how.bare ? 0 : leading->size));
    HX_TRY(encode_around(job, &job->tokenizer->raw_tokens, text, job->how.origins, encode_normalized));
    HX_TRY(hx_buffer_append(&job->tokens, trailing->bytes, job->how.bare ? 0 : trailing->size));
    return check_count(job);
}

size_t hx_tokenizer_max_text_bytes(const hx_tokenizer *tokenizer, size_t tokens)
{
    return tokens * tokenizer->vocabulary.longest_bytes * MOST_NFC_SHRINKS;
}

hx_status hx_tokenizer_encode_with(const hx_tokenizer *tokenizer, hx_text text, const hx_encoding *how,
                                   uint32_t **tokens_out, size_t *count_out)
{
    if (text.size > MAX_TEXT_BYTES)
        return HX_FAIL(HX_INVALID, "the text is longer than %s; shorten it", hx_size_format(MAX_TEXT_BYTES).text);
    size_t valid_bytes = hx_utf8_valid_bytes(text);
    if (valid_bytes < text.size)
        return HX_FAIL(HX_INVALID, "the text is not UTF-8 at byte %zu; convert it", valid_bytes);
    encoder job = {.tokenizer = tokenizer, .how = *how};
    job.how.max_tokens = how->max_tokens ? how->max_tokens : SIZE_MAX;
    hx_status status = encode_in_template(&job, text);
    hx_normalizer_scratch_free(&job.normalized);
    if (status != HX_OK) {
        free(job.tokens.bytes);
        return status;
    }
    *tokens_out = job.tokens.bytes;
    *count_out = token_count(&job);
    return HX_OK;
}

hx_status hx_tokenizer_encode(const hx_tokenizer *tokenizer, const char *text, size_t text_bytes, uint32_t **tokens_out,
                              size_t *count_out)
{
    return hx_tokenizer_encode_with(tokenizer, (hx_text){text, text_bytes}, &(hx_encoding){0}, tokens_out, count_out);
}
