/* Gives a conversation's calls the kind of id that a template needs. Any thread. */
#ifndef HX_ENGINE_TEXT_CHAT_CHAT_IDS_H
#define HX_ENGINE_TEXT_CHAT_CHAT_IDS_H

#include "base/text/json.h"
#include "engine/text/reply/syntax.h"

/* Changes the messages' `tool_calls` and `tool_call_id` in place. An id that fits stays, and a new one depends only on
 * the messages up to its own, so a later turn repeats it. */
hx_status hx_chat_ids_convert(json_t *messages, hx_id_style style);

#endif
