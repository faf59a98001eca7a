/* Finds how a model writes tool calls, by having its template render one and reading that back as a reply. Any
 * thread. */
#ifndef HX_ENGINE_TEXT_CHAT_CHAT_CALLS_H
#define HX_ENGINE_TEXT_CHAT_CHAT_CALLS_H

#include "engine/text/jinja/jinja.h"
#include "engine/text/reply/reply.h"

/* HX_CALLS_NONE unless replies in that syntax can be read. `named` has the template's bos_token and the like. */
hx_call_syntax hx_chat_call_syntax(const hx_jinja *template, const json_t *named);

#endif
