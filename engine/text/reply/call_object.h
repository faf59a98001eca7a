/* Reads a tool call that is one JSON object, with the function's name and its arguments. Any thread. */
#ifndef HX_ENGINE_TEXT_REPLY_CALL_OBJECT_H
#define HX_ENGINE_TEXT_REPLY_CALL_OBJECT_H

#include "base/text/json.h"
#include "engine/text/reply/reply.h"

/* Whether a call may have this as its first key. */
bool hx_call_object_has_key(hx_text key);
/* NULL unless the object is a call. The event borrows from `object` and the result, which the caller releases. */
json_t *hx_call_object_read(hx_text object, bool needs_arguments, hx_reply_event *call_out);

#endif
