/* Jinja as transformers sets it up for chat templates, within limits on time and memory. This is the folder's only
 * header for others; jj_ names are private to it. Any thread may render a compiled template. */
#ifndef HX_ENGINE_TEXT_JINJA_JINJA_H
#define HX_ENGINE_TEXT_JINJA_JINJA_H

#include "base/cancel.h"
#include "base/text/json.h"
#include "base/text/unicode.h"
#include "engine/text/tokenizer/origin.h"

enum { HX_JINJA_MAX_SOURCE_BYTES = 1 << 20 };

typedef struct hx_jinja hx_jinja;

/* For one rendering. A step is one operation, one item of a collection, or 16 bytes of text. */
typedef struct hx_jinja_limits {
    size_t steps, memory_bytes, output_bytes;
} hx_jinja_limits;

/* Errors start with the line. Bad syntax is HX_INVALID, and Jinja that is not implemented HX_UNSUPPORTED. */
hx_status hx_jinja_compile(hx_text source, hx_jinja **template_out);
/* Takes NULL. */
void hx_jinja_free(hx_jinja *template);

/* Whether an expression anywhere names this variable. */
bool hx_jinja_mentions(const hx_jinja *template, const char *name);

/* Appends to `output`. `variables` is an object, and `limits` NULL for the usual ones. Errors are as above; a broken
 * limit and raise_exception() are HX_INVALID. */
hx_status hx_jinja_render(const hx_jinja *template, const json_t *variables, const hx_jinja_limits *limits,
                          hx_buffer *output);

/* Follows each byte through the template's filters and operators, back to the string that it was made from. */
typedef struct hx_jinja_trace {
    /* For each origin but the last, an array of the very strings in `variables` that have it. The other strings, and
     * all keys, are the caller's. */
    const json_t *strings[HX_FROM_CALLER];
    hx_buffer *origins; /* gets one for each byte of the output */
    hx_cancel cancel;
} hx_jinja_trace;

/* The same, with the usual limits. */
hx_status hx_jinja_render_traced(const hx_jinja *template, const json_t *variables, const hx_jinja_trace *trace,
                                 hx_buffer *output);

#endif
