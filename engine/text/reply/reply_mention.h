/* Tells a </think> that ends reasoning from one that an answer talks about, in a reply that did not open with <think>.
 * One thread at a time. */
#ifndef HX_ENGINE_TEXT_REPLY_REPLY_MENTION_H
#define HX_ENGINE_TEXT_REPLY_REPLY_MENTION_H

#include "base/text/unicode.h"

/* What the text before the tag was like. Zeroed is no text. */
typedef struct hx_mention_scan {
    char last_byte;
    bool in_code;     /* after an odd number of backticks */
    bool has_opening; /* the caller sets it at a <think> */
} hx_mention_scan;

void hx_mention_scan_text(hx_mention_scan *scan, hx_text text);
/* A tag is mentioned if it is in code or inside a sentence. `after` is what follows it, up to the first byte that is
 * not a single space, or to the end of the reply. */
bool hx_is_mention(const hx_mention_scan *scan, bool starts_line, hx_text after);

#endif
