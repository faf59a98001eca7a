/* Finds how a model writes tool calls, by having its template render some and reading them back as a reply. Any
 * thread. */
#ifndef HX_ENGINE_TEXT_CHAT_CHAT_CALLS_H
#define HX_ENGINE_TEXT_CHAT_CHAT_CALLS_H

#include "engine/text/chat/chat_sample.h"

/* Sets the traits that concern tools and calls. `reasoning` must be set. */
void hx_chat_calls_learn(const hx_chat_sampler *sampler, hx_chat_traits *traits);

#endif
