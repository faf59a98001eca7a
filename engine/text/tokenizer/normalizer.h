/* Rewrites a text before it is cut into words: NFC, Prepend and Replace. Once loaded, any thread. */
#ifndef HX_ENGINE_TEXT_TOKENIZER_NORMALIZER_H
#define HX_ENGINE_TEXT_TOKENIZER_NORMALIZER_H

#include "base/cancel.h"
#include "base/text/json.h"

enum { HX_MAX_NORMALIZER_STEPS = 4, HX_MAX_NORMALIZER_TEXT_BYTES = 4 };

typedef struct hx_normalizer_step {
    enum { HX_NORMALIZE_NFC, HX_NORMALIZE_PREPEND, HX_NORMALIZE_REPLACE } kind;
    char pattern[HX_MAX_NORMALIZER_TEXT_BYTES + 1], content[HX_MAX_NORMALIZER_TEXT_BYTES + 1];
} hx_normalizer_step;

/* Zeroed changes nothing. */
typedef struct hx_normalizer {
    hx_normalizer_step steps[HX_MAX_NORMALIZER_STEPS];
    size_t step_count;
} hx_normalizer;

/* `description` is tokenizer.json's normalizer, or NULL. */
hx_status hx_normalizer_load(hx_normalizer *normalizer, const json_t *description);

/* Zeroed is empty. Steps write to the two in turn. */
typedef struct hx_normalizer_scratch {
    hx_buffer texts[2], origins[2];
} hx_normalizer_scratch;

void hx_normalizer_scratch_free(hx_normalizer_scratch *scratch);

/* Replaces valid UTF-8, and its hx_origin for each byte unless that is NULL, by what lasts until `scratch` is next
 * used. */
hx_status hx_normalize(const hx_normalizer *normalizer, hx_cancel *cancel, hx_normalizer_scratch *scratch,
                       hx_text *text, const uint8_t **origins);

#endif
