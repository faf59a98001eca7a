/* Text passes through: added tokens, the normalizer, added tokens that match normalized text, the pre-tokenizer and
 * BPE. The post-processor then puts its tokens around the result. */
#include "base/arith.h"
#include "base/error.h"
#include "base/size.h"
#include "engine/text/tokenizer/tokenizer_state.h"

#include <stdlib.h>

/* NFC can triple a text, and Oniguruma counts bytes in an int. */
#define MAX_TEXT_BYTES (512 * HX_MIB)
enum { MOST_NFC_SHRINKS = 4, NFC_PIECE_BYTES = 4096 };

typedef struct encoder {
    const hx_tokenizer *tokenizer;
    hx_encoding how;
    hx_buffer tokens, normalized, normalized_origins;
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

/* A control token may be in BPE's own vocabulary too. If one came from there, the word becomes a token a byte. */
static hx_status undo_control_tokens(encoder *job, hx_text word, size_t first)
{
    const uint32_t *tokens = job->tokens.bytes, *byte_tokens = job->tokenizer->bpe.byte_tokens;
    bool has_control = false;
    for (size_t i = first; i < token_count(job); i++)
        has_control |= job->how.allowed[tokens[i]] != HX_FROM_CALLER && tokens[i] != job->tokenizer->bpe.unknown_token;
    if (!has_control)
        return HX_OK;
    job->tokens.size = first * sizeof *tokens;
    for (size_t i = 0; i < word.size; i++)
        if (byte_tokens[(uint8_t)word.bytes[i]] != HX_NO_TOKEN)
            HX_TRY(hx_buffer_append(&job->tokens, &byte_tokens[(uint8_t)word.bytes[i]], sizeof *tokens));
    return HX_OK;
}

static hx_status encode_word(void *context, hx_text word)
{
    encoder *job = context;
    size_t first = token_count(job);
    HX_TRY(hx_bpe_encode(&job->tokenizer->bpe, word, &job->how.cancel, &job->tokens));
    if (job->how.allowed)
        HX_TRY(undo_control_tokens(job, word, first));
    return check_count(job);
}

/* The pre-tokenizer and BPE each take many times a word's size, and a word may be the whole text. */
static hx_status encode_words(encoder *job, hx_text text, const uint8_t *origins)
{
    (void)origins;
    HX_TRY(check_count(job));
    if (!hx_vocabulary_could_cover(&job->tokenizer->vocabulary, text, job->how.max_tokens - token_count(job)))
        return too_many(job);
    return hx_pretokenizer_split(job->tokenizer->pretokenizer, text, &(hx_word_sink){encode_word, job});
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
        HX_TRY(hx_buffer_append(&job->tokens, &token, sizeof token));
    }
}

/* Of the next piece to normalize: it has one origin, but for the characters at its end that may join what precedes. */
static size_t end_of_piece(hx_text text, const uint8_t *origins, size_t begin)
{
    size_t end = begin + 1;
    while (end < HX_MIN(text.size, begin + NFC_PIECE_BYTES) && (!origins || origins[end] == origins[begin]))
        end++;
    while (end < text.size && !hx_unicode_nfc_can_cut_before(text.bytes[end]))
        end++;
    return end;
}

/* Bytes keep their origins up to the first that NFC changed. The rest get the least trusted of theirs. */
static hx_status add_normalized_origins(encoder *job, hx_text piece, const uint8_t *origins)
{
    hx_text made = hx_text_slice(hx_text_of(&job->normalized), job->normalized_origins.size, job->normalized.size);
    size_t same = 0;
    while (same < HX_MIN(piece.size, made.size) && piece.bytes[same] == made.bytes[same])
        same++;
    uint8_t origin = HX_FROM_TEMPLATE;
    for (size_t i = same; i < piece.size; i++)
        origin = HX_MAX(origin, origins[i]);
    HX_TRY(hx_buffer_append(&job->normalized_origins, origins, same));
    for (; same < made.size; same++)
        HX_TRY(hx_buffer_append(&job->normalized_origins, &origin, 1));
    return HX_OK;
}

static hx_status encode_normalized(encoder *job, hx_text text, const uint8_t *origins)
{
    if (job->tokenizer->nfc && text.size) {
        job->normalized.size = job->normalized_origins.size = 0;
        for (size_t begin = 0, end; begin < text.size; begin = end) {
            end = end_of_piece(text, origins, begin);
            HX_TRY(hx_cancel_poll(&job->how.cancel, end - begin));
            HX_TRY(hx_unicode_nfc(hx_text_slice(text, begin, end), &job->normalized));
            if (origins)
                HX_TRY(add_normalized_origins(job, hx_text_slice(text, begin, end), origins + begin));
        }
        text = hx_text_of(&job->normalized);
        origins = job->normalized_origins.bytes;
    }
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
    free(job.normalized_origins.bytes);
    free(job.normalized.bytes);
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
