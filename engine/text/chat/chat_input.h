/* Checks a conversation in OpenAI's shape, and puts it in the shape that chat templates expect. Any thread. */
#ifndef HX_ENGINE_TEXT_CHAT_CHAT_INPUT_H
#define HX_ENGINE_TEXT_CHAT_CHAT_INPUT_H

#include "engine/text/chat/chat.h"

/* Adds `messages`, `tools` and the rest to an object of variables, which then shares values with the conversation.
 * Unless the template knows the role `developer`, that becomes `system`. */
hx_status hx_chat_input_add(const hx_conversation *conversation, bool knows_developer, json_t *variables);

#endif
