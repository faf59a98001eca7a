/* Cuts a template into tokens, and applies Jinja's control of white space with trim_blocks and lstrip_blocks on. */
#ifndef HX_ENGINE_TEXT_JINJA_LEXER_H
#define HX_ENGINE_TEXT_JINJA_LEXER_H

#include "engine/text/jinja/value.h"

typedef enum jj_token_kind {
    JJ_TOKEN_END,
    JJ_TOKEN_TEXT, /* outside the tags */
    JJ_TOKEN_NAME,
    JJ_TOKEN_LITERAL,
    JJ_TOKEN_SYMBOL /* an operator, a bracket, or one of {{ }} {% %} */
} jj_token_kind;

typedef struct jj_token {
    jj_token_kind kind;
    unsigned line;
    hx_text text;
    jj_value literal;
} jj_token;

/* The last is JJ_TOKEN_END. They do not borrow from `source`. */
const jj_token *jj_lex(jj_render *render, hx_text source);

#endif
