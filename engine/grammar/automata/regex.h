/* Regular expressions and JSON Schema's string formats, as automata. One thread at a time. */
#ifndef HX_ENGINE_GRAMMAR_AUTOMATA_REGEX_H
#define HX_ENGINE_GRAMMAR_AUTOMATA_REGEX_H

#include "engine/grammar/automata/dfa.h"

/* The strings in which `pattern` finds a match. */
hx_dfa hx_regex_dfa(hx_budget *budget, hx_text pattern);

typedef struct hx_string_format {
    const char *name;
    const char *pattern; /* NULL if every string has the format */
    uint32_t max_length; /* 0 for no limit */
} hx_string_format;

/* NULL for one that is not enforced. */
const hx_string_format *hx_string_format_find(hx_text name);

#endif
