/* Describes the tools in system messages, for a template that writes calls but never shows the tools, as DeepSeek-V3's
 * does. Any thread. */
#ifndef HX_ENGINE_TEXT_CHAT_CHAT_TOOL_LIST_H
#define HX_ENGINE_TEXT_CHAT_CHAT_TOOL_LIST_H

#include "base/text/json.h"
#include "engine/text/reply/syntax.h"

/* Adds two messages to the `messages` of a template's variables, after the system messages that they start with: its
 * `tools`, and how to call one. The text of the second spells control tokens and has nothing of the caller's, so it is
 * also appended to the array `own_strings`, unless that is NULL. The syntax has HX_VALUES_JSON. */
hx_status hx_chat_tool_list_add(json_t *variables, const hx_call_syntax *syntax, json_t *own_strings);

#endif
