#include "engine/text/tokenizer/normalizer.h"

#include "base/arith.h"
#include "base/error.h"
#include "engine/text/tokenizer/origin.h"

#include <stdlib.h>

enum { NFC_PIECE_BYTES = 4096 };

static hx_status copy_text(const json_t *given, const char *type, char *text)
{
    hx_text found = hx_json_string(given);
    if (!json_is_string(given) || found.size > HX_MAX_NORMALIZER_TEXT_BYTES || strlen(found.bytes) < found.size)
        return HX_FAIL(HX_UNSUPPORTED, "normalizer %s with a regex, or with more than %d bytes, is not supported", type,
                       HX_MAX_NORMALIZER_TEXT_BYTES);
    memcpy(text, found.bytes, found.size + 1);
    return HX_OK;
}

hx_status hx_normalizer_load(hx_normalizer *normalizer, const json_t *description)
{
    const char *type = hx_json_text(description, "type", "unnamed");
    hx_normalizer_step step = {.kind = HX_NORMALIZE_NFC};
    if (!description || !strcmp(type, "Sequence")) {
        const json_t *parts = hx_json_get(description, "normalizers");
        for (size_t i = 0; i < json_array_size(parts); i++)
            HX_TRY(hx_normalizer_load(normalizer, json_array_get(parts, i)));
        return HX_OK;
    }
    if (!strcmp(type, "Prepend")) {
        step.kind = HX_NORMALIZE_PREPEND;
        HX_TRY(copy_text(hx_json_get(description, "prepend"), type, step.content));
    } else if (!strcmp(type, "Replace")) {
        step.kind = HX_NORMALIZE_REPLACE;
        HX_TRY(copy_text(hx_json_get(hx_json_get(description, "pattern"), "String"), type, step.pattern));
        HX_TRY(copy_text(hx_json_get(description, "content"), type, step.content));
        if (!*step.pattern)
            return HX_FAIL(HX_INVALID, "normalizer Replace has an empty pattern");
    } else if (strcmp(type, "NFC") != 0) {
        return HX_FAIL(HX_UNSUPPORTED, "normalizer %s is not supported", type);
    }
    if (normalizer->step_count == HX_MAX_NORMALIZER_STEPS)
        return HX_FAIL(HX_UNSUPPORTED, "a normalizer of more than %d steps is not supported", HX_MAX_NORMALIZER_STEPS);
    normalizer->steps[normalizer->step_count++] = step;
    return HX_OK;
}

void hx_normalizer_scratch_free(hx_normalizer_scratch *scratch)
{
    for (size_t i = 0; i < HX_COUNT(scratch->texts); i++) {
        free(scratch->texts[i].bytes);
        free(scratch->origins[i].bytes);
    }
}

/* One step's input and output. */
typedef struct pass {
    hx_text text;
    const uint8_t *origins; /* may be NULL */
    hx_buffer *made, *made_origins;
} pass;

/* Gives what has been made since the last call the least trusted origin of these bytes of the input. */
static hx_status inherit_origin(const pass *job, size_t begin, size_t end)
{
    if (!job->origins)
        return HX_OK;
    uint8_t origin = HX_FROM_TEMPLATE;
    for (size_t i = begin; i < end; i++)
        origin = HX_MAX(origin, job->origins[i]);
    while (job->made_origins->size < job->made->size)
        HX_TRY(hx_buffer_append(job->made_origins, &origin, 1));
    return HX_OK;
}

static hx_status keep(const pass *job, size_t begin, size_t end)
{
    HX_TRY(hx_buffer_append(job->made, job->text.bytes + begin, end - begin));
    return job->origins ? hx_buffer_append(job->made_origins, job->origins + begin, end - begin) : HX_OK;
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

/* Bytes keep their origins up to the first that NFC changed. */
static hx_status compose(const pass *job, hx_cancel *cancel)
{
    for (size_t begin = 0, end; begin < job->text.size; begin = end) {
        size_t made_begin = job->made->size, same = 0;
        end = end_of_piece(job->text, job->origins, begin);
        hx_text piece = hx_text_slice(job->text, begin, end);
        HX_TRY(hx_cancel_poll(cancel, piece.size));
        HX_TRY(hx_unicode_nfc(piece, job->made));
        if (!job->origins)
            continue;
        hx_text made = hx_text_slice(hx_text_of(job->made), made_begin, job->made->size);
        while (same < HX_MIN(piece.size, made.size) && piece.bytes[same] == made.bytes[same])
            same++;
        HX_TRY(hx_buffer_append(job->made_origins, job->origins + begin, same));
        HX_TRY(inherit_origin(job, begin + same, end));
    }
    return HX_OK;
}

static hx_status prepend(const pass *job, const char *content)
{
    HX_TRY(hx_buffer_append(job->made, content, strlen(content)));
    HX_TRY(inherit_origin(job, 0, 1));
    return keep(job, 0, job->text.size);
}

static hx_status replace(const pass *job, const hx_normalizer_step *step, hx_cancel *cancel)
{
    hx_text text = job->text, pattern = hx_text_from(step->pattern), content = hx_text_from(step->content);
    for (size_t done = 0;;) {
        const char *found = memmem(text.bytes + done, text.size - done, pattern.bytes, pattern.size);
        size_t begin = found ? (size_t)(found - text.bytes) : text.size;
        HX_TRY(hx_cancel_poll(cancel, 1));
        HX_TRY(keep(job, done, begin));
        if (!found)
            return HX_OK;
        done = begin + pattern.size;
        HX_TRY(hx_buffer_append(job->made, content.bytes, content.size));
        HX_TRY(inherit_origin(job, begin, done));
    }
}

hx_status hx_normalize(const hx_normalizer *normalizer, hx_cancel *cancel, hx_normalizer_scratch *scratch,
                       hx_text *text, const uint8_t **origins)
{
    for (size_t i = 0; i < normalizer->step_count && text->size; i++) {
        const hx_normalizer_step *step = &normalizer->steps[i];
        pass job = {*text, *origins, &scratch->texts[i % 2], &scratch->origins[i % 2]};
        job.made->size = job.made_origins->size = 0;
        HX_TRY(step->kind == HX_NORMALIZE_NFC       ? compose(&job, cancel)
               : step->kind == HX_NORMALIZE_PREPEND ? prepend(&job, step->content)
                                                    : replace(&job, step, cancel));
        if (job.made->size > INT32_MAX)
            return HX_FAIL(HX_INVALID, "the text is longer than 2 GiB once it is normalized; shorten it");
        *text = hx_text_of(job.made);
        *origins = *origins ? job.made_origins->bytes : NULL;
    }
    return HX_OK;
}
