/* What the endpoints share: one request, its fields and its reply. The request's thread. */
#ifndef HX_RPC_HTTP_API_CALL_CALL_H
#define HX_RPC_HTTP_API_CALL_CALL_H

#include "rpc/api/inference.h"
#include "rpc/http/http.h"

/* The shape of events and errors. */
typedef enum hx_api_style { HX_STYLE_COMPLETIONS, HX_STYLE_RESPONSES, HX_STYLE_MESSAGES } hx_api_style;

typedef struct hx_api_call {
    hx_http_request *http; /* NULL once it has been answered */
    hx_api_style style;
    hx_caller caller;
    const char *operand; /* the rest of a path that ends with a name */
    json_t *body;        /* of a POST */
    size_t events;       /* that have been sent */
    /* For a failure that its status and text do not describe well enough. */
    int http_code;
    const char *code, *param;
} hx_api_call;

/* ---- reply.c. Those that take JSON release it. It is NULL when out of memory, which json_pack passes on. */

/* Sets a key, and returns the object. */
json_t *hx_api_with(json_t *object, const char *key, json_t *value);
/* Appends `before`, the object and `after` to `text`. */
hx_status hx_api_dump(const hx_api_call *call, const char *before, json_t *object, const char *after, hx_buffer *text);
/* `json` is the whole body. */
void hx_api_reply_text(hx_api_call *call, hx_text json);
hx_status hx_api_reply(hx_api_call *call, json_t *object);
hx_status hx_api_send_event(hx_api_call *call, json_t *object);
hx_status hx_api_end_events(hx_api_call *call);
/* Tells the client of this thread's error text: as the answer, or as an event if the stream has begun. */
void hx_api_report(hx_api_call *call, hx_status status);
/* The same, and ends the stream. Does nothing if the request has been answered. */
void hx_api_fail(hx_api_call *call, hx_status status);
/* Makes the failure that follows one of a prompt that is too long. */
void hx_api_blame_length(hx_api_call *call, const char *param);
/* Says where in a list a failure was. Its text starts with the rest of the path. */
hx_status hx_api_within(hx_status status, const char *list, size_t index);

/* ---- body_size.c */

/* Refuses a body that would cost more to parse than a prompt which fits the model's context. */
hx_status hx_api_check_body_size(hx_api_call *call, hx_span span, const char *prompt_field);

/* ---- fields.c */

typedef enum hx_api_body {
    HX_API_CHAT = 1,
    HX_API_COMPLETION = 2,
    HX_API_CONTEXT = 4,
    HX_API_RESPONSE = 8,
    HX_API_MESSAGE = 16
} hx_api_body;

/* The field that holds this kind's prompt. */
const char *hx_api_prompt_field(hx_api_body kind);
/* Parses the body, and refuses the fields that this kind lacks, the wrong types, and another model's name. So the
 * readers after it cannot fail. */
hx_status hx_api_read_body(hx_api_call *call, hx_api_body kind);
bool hx_api_is_field(const char *name, size_t length);
hx_status hx_api_check_model(hx_api_call *call, const char *name);
double hx_api_number(const hx_api_call *call, const char *name, double fallback);
hx_status hx_api_count(const hx_api_call *call, const char *name, int64_t least, int64_t most, int64_t *count);
/* Refuses the keys of the object at `path` that are not among `known`, which are as in "a|b|c". Takes NULL. */
hx_status hx_api_check_keys(const json_t *object, const char *path, const char *known);
/* The same for the word under `key`, which may be absent. `path` is the object's, or empty for the body. For
 * hx_api_within, leave it empty and start the key with a dot. */
hx_status hx_api_check_word(const json_t *object, const char *path, const char *key, const char *known);
/* Whether the key holds this string. */
bool hx_api_is(const json_t *object, const char *key, const char *word);
/* `allowed` is the one parameter that the path takes, with its "=", or NULL. Gives its value, or "". */
hx_status hx_api_read_query(const hx_api_call *call, const char *allowed, const char **value_out);

/* ---- request.c */

/* From `conversation`, or if that is NULL the field `prompt`. Free it as hx_served_prompt_make says. */
hx_status hx_api_make_prompt(hx_api_call *call, const hx_conversation *conversation, hx_served_prompt *prompt);
/* The fields for length, stops and sampling. Leaves the rest of `generation` as it is. */
hx_status hx_api_read_generation(const hx_api_call *call, hx_api_body kind, hx_generation *generation);

#endif
