/* Finds the first stop string to end in a text that comes in pieces, in linear time. One thread at a time. */
#ifndef HX_ENGINE_TEXT_REPLY_STOP_STRINGS_H
#define HX_ENGINE_TEXT_REPLY_STOP_STRINGS_H

#include "base/text/unicode.h"

/* Zeroed has none. */
typedef struct hx_stop_strings {
    hx_buffer matchers;
    hx_buffer text; /* what was last released, then what is held */
    size_t released_bytes;
    bool met;
    hx_text met_string;
} hx_stop_strings;

/* `stop` is copied, and is not empty. */
hx_status hx_stop_strings_add(hx_stop_strings *stops, hx_text stop);
void hx_stop_strings_free(hx_stop_strings *stops);
bool hx_stop_strings_has(const hx_stop_strings *stops, hx_text stop);

/* Takes the next piece, and releases what can no longer be part of a stop string; with `last`, all that is not one, and
 * the next piece starts a new text. The released text lasts until the next call. */
hx_status hx_stop_strings_pass(hx_stop_strings *stops, hx_text piece, bool last, hx_text *released_out);

#endif
