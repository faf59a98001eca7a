/* Renders made-up conversations, to learn what a template writes. Any thread. */
#ifndef HX_ENGINE_TEXT_CHAT_CHAT_SAMPLE_H
#define HX_ENGINE_TEXT_CHAT_CHAT_SAMPLE_H

#include "engine/text/jinja/jinja.h"

#define HX_SAMPLE_QUESTION "sample question"
#define HX_SAMPLE_FUNCTION "sample_function"
#define HX_SAMPLE_VALUE "sample value" /* of the call's argument `key` */

/* The first messages of a question, a call and its result, and the opening of the next reply. `named` has the tokens
 * that the template gets as variables. Empty if the template fails. The caller frees the bytes, here and below. */
hx_buffer hx_chat_sample_call(const hx_jinja *template, const json_t *named, size_t message_count);
/* The texts of conversations with every role, with and without tools, reasoning and the opening of a reply. */
hx_buffer hx_chat_sample_all(const hx_jinja *template, const json_t *named);

#endif
