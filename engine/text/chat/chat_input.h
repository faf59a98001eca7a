/* Checks a conversation in OpenAI's shape, and puts it in the shape that chat templates expect. Any thread. */
#ifndef HX_ENGINE_TEXT_CHAT_CHAT_INPUT_H
#define HX_ENGINE_TEXT_CHAT_CHAT_INPUT_H

#include "engine/text/chat/chat.h"
#include "engine/text/chat/chat_traits.h"

/* This and a space follow the content of a message that the reply continues. The prompt is to be cut there. */
#define HX_CONTINUATION_MARK "HELIXKV_REPLY_CONTINUES_HERE"

/* Adds `messages`, `tools` and the rest to an object of variables, which then shares values with the conversation. */
hx_status hx_chat_input_add(const hx_conversation *conversation, const hx_chat_traits *traits, json_t *variables);

#endif
