/* A reply as a list of parts, each of which is reasoning, text or a call. Responses calls them items, and Messages
 * blocks. The request's thread. */
#ifndef HX_RPC_HTTP_API_CALL_PARTS_H
#define HX_RPC_HTTP_API_CALL_PARTS_H

#include "rpc/http_api/call/turn.h"

typedef struct hx_api_part {
    hx_reply_kind kind;
    hx_buffer text;         /* of a call, its arguments */
    json_t *name, *call_id; /* of a call */
} hx_api_part;

/* How an API streams. A part is empty when it opens, and closes before the next one opens. */
typedef struct hx_api_part_stream {
    hx_status (*start)(void *context);
    hx_status (*open)(void *context, const hx_api_part *part, size_t index);
    hx_status (*add)(void *context, const hx_api_part *part, size_t index, hx_text text);
    hx_status (*close)(void *context, const hx_api_part *part, size_t index);
} hx_api_part_stream;

/* Its owner sets the first three, and zeroes the rest. */
typedef struct hx_api_parts {
    const hx_api_part_stream *stream; /* NULL for a whole reply */
    void *context;
    const char *call_id_prefix;
    hx_buffer list;
    size_t tokens, reasoning_tokens, calls;
    bool is_open, has_reasoned, has_ended;
    hx_ending ending; /* once it has ended, which is before the last part closes */
} hx_api_parts;

static inline size_t hx_api_part_count(const hx_api_parts *parts)
{
    return parts->list.size / sizeof(hx_api_part);
}

static inline hx_api_part *hx_api_part_at(const hx_api_parts *parts, size_t index)
{
    return (hx_api_part *)parts->list.bytes + index;
}

/* Runs a turn that has been prepared. */
hx_status hx_api_parts_generate(hx_api_call *call, hx_api_turn *turn, hx_api_parts *parts);
/* A new string, or NULL when out of memory. */
json_t *hx_api_part_text(const hx_api_part *part);
void hx_api_parts_free(hx_api_parts *parts);

#endif
