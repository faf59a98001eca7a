/* Reads a schema's regular expression into a tree. One thread at a time.
 *
 * Validators read patterns as ECMAScript, Python or Rust does, and those differ on `\d`, `\w`, `\s`, `.` and `$`. The
 * tree matches only what all of them match: under a negation a class has its widest meaning, and else its narrowest. */
#ifndef HX_ENGINE_GRAMMAR_AUTOMATA_REGEX_PARSE_H
#define HX_ENGINE_GRAMMAR_AUTOMATA_REGEX_PARSE_H

#include "engine/grammar/automata/dfa.h"

typedef enum hx_regex_kind {
    HX_REGEX_CLASS,
    HX_REGEX_SEQUENCE,
    HX_REGEX_CHOICE,
    HX_REGEX_REPEAT,
    HX_REGEX_BEGIN,
    HX_REGEX_END,
    HX_REGEX_AHEAD,
    HX_REGEX_NOT_AHEAD
} hx_regex_kind;

/* Terms are numbered from 1, and 0 is none. */
typedef struct hx_regex_term {
    hx_regex_kind kind;
    uint32_t last_child, earlier_sibling;
    hx_range ranges;      /* of a class */
    uint32_t least, most; /* of a repeat; UINT32_MAX is without end */
} hx_regex_term;

/* Zeroed is empty. The owner frees both buffers. */
typedef struct hx_regex_tree {
    hx_buffer terms;
    hx_buffer ranges; /* hx_characters */
} hx_regex_tree;

/* `pattern` is UTF-8. Gives the root. */
uint32_t hx_regex_parse(hx_budget *budget, hx_text pattern, hx_regex_tree *tree);

#endif
