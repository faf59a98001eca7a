/* What a reply must look like, compiled from a request's response format, tools and tool choice. A constraint never
 * changes, so any number of requests and threads may share one. */
#ifndef HX_ENGINE_GRAMMAR_CONSTRAINT_H
#define HX_ENGINE_GRAMMAR_CONSTRAINT_H

#include "base/text/json.h"
#include "engine/grammar/rules/token_index.h"
#include "engine/text/reply/reply.h"

typedef struct hx_constraint hx_constraint;

/* All is borrowed for the call. Zeroed constrains nothing. */
typedef struct hx_constraint_spec {
    hx_reply_format format;  /* the prompt's; without a syntax for calls, no tool is called */
    bool json_object;        /* an answer is a JSON object, */
    const json_t *schema;    /* or, unless this is NULL, JSON that fits it */
    const char *schema_path; /* how errors name it, as in "response_format.json_schema.schema" */
    const json_t *tools;     /* in the shape of Chat Completions, with each function's `strict`; may be NULL */
    bool requires_call;
    const char *tool_name; /* unless NULL, the reply is one call of this tool */
    bool single_call;
} hx_constraint_spec;

/* Gives NULL if the spec leaves the reply free. A schema that is wrong, that nothing fits or that cannot be enforced is
 * HX_INVALID or HX_UNSUPPORTED, and the error starts with the path of its field. `tokens` is borrowed until the close.
 */
hx_status hx_constraint_open(hx_token_index *tokens, const hx_constraint_spec *spec, hx_constraint **constraint_out);
/* Once its requests have ended. Takes NULL. */
void hx_constraint_close(hx_constraint *constraint);

#endif
