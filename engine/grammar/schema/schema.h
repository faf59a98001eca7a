/* Compiles a JSON Schema into part of a grammar, all of whose texts fit the schema. docs/reference/structured-output.md
 * lists the keywords. One thread at a time. */
#ifndef HX_ENGINE_GRAMMAR_SCHEMA_SCHEMA_H
#define HX_ENGINE_GRAMMAR_SCHEMA_SCHEMA_H

#include "base/text/json.h"
#include "engine/grammar/rules/grammar.h"
#include "engine/text/reply/syntax.h"

/* All is borrowed for the call. */
typedef struct hx_schema_source {
    const json_t *root;
    const char *path;            /* starts an error */
    const hx_call_syntax *calls; /* unless NULL, the value is a call's arguments, and is written as this has them */
    const hx_text *forbidden;    /* texts that no string may hold */
    size_t forbidden_count;
    bool objects_only;
    bool is_lenient; /* passes over the keywords and formats that are never enforced */
} hx_schema_source;

/* Gives a node from which a value leads to `next`. It may use the count of that node's rule. */
uint32_t hx_schema_compile(hx_grammar *grammar, const hx_schema_source *source, uint32_t next);

/* Whether a call can hold this name of a tool or an argument without quotes. */
bool hx_is_bare_name(hx_text name);

/* What follows the value in the pattern of an argument. */
hx_text hx_argument_ending(const hx_call_syntax *calls);

#endif
