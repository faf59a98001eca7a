/* The JSON object of one tool call: finds its end as it arrives, then its name and arguments. One thread at a time. */
#ifndef HX_ENGINE_TEXT_REPLY_REPLY_CALL_H
#define HX_ENGINE_TEXT_REPLY_REPLY_CALL_H

#include "base/text/json.h"
#include "engine/text/reply/reply.h"

typedef enum hx_call_progress { HX_CALL_UNFINISHED, HX_CALL_FINISHED, HX_CALL_BROKEN } hx_call_progress;

/* Zeroed is before the opening brace. */
typedef struct hx_call_scan {
    size_t depth;
    bool in_string, escaped, has_key;
} hx_call_scan;

/* `object` is the text so far, of which the last byte is new. Broken as soon as that is cheap to tell, so that other
 * text is held back only briefly. */
hx_call_progress hx_call_scan_byte(hx_call_scan *scan, hx_call_syntax syntax, hx_text object);

/* NULL unless a finished object is a call. The event borrows from `object` and the result, which the caller releases.
 */
json_t *hx_call_read(hx_call_syntax syntax, hx_text object, hx_reply_event *call_out);

#endif
