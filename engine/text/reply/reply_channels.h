/* Sorts a reply that is a series of messages, as gpt-oss writes, into reasoning, content and tool calls. Each message's
 * header says what its body is. One thread at a time. */
#ifndef HX_ENGINE_TEXT_REPLY_REPLY_CHANNELS_H
#define HX_ENGINE_TEXT_REPLY_REPLY_CHANNELS_H

#include "engine/text/reply/call_reader.h"

/* Zeroed, with the two borrowed pointers set, is in the first header. The owner frees the buffers. */
typedef struct hx_reply_channels {
    const hx_reply_options *options;
    hx_call_reader *reader;
    bool in_body, had_header, follows_call;
    hx_reply_kind kind; /* of the body */
    hx_buffer held;     /* a header, a call, or the start of a tag that would end the body */
    hx_buffer ready;
} hx_reply_channels;

/* `text` is valid UTF-8. */
hx_status hx_reply_channels_add(hx_reply_channels *channels, hx_text text);
hx_status hx_reply_channels_end(hx_reply_channels *channels);

#endif
