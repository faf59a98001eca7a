/* What the endpoints share: one request, its fields and its reply. The request's thread. */
#ifndef HX_RPC_OPENAI_CALL_H
#define HX_RPC_OPENAI_CALL_H

#include "rpc/openai/api.h"

typedef struct hx_api_call {
    hx_http_request *http; /* NULL once it has been answered */
    hx_caller caller;
    const char *operand; /* the rest of a path that ends with a name */
    json_t *body;        /* of a POST */
    bool streaming;      /* an event has been sent */
    /* For a failure that its status and text do not describe well enough. */
    int http_code;
    const char *code, *param;
} hx_api_call;

/* ---- Endpoints. One that fails leaves the reply to its caller. */

hx_status hx_api_chat(hx_api_call *call);
hx_status hx_api_complete(hx_api_call *call);
hx_status hx_api_create_context(hx_api_call *call);
hx_status hx_api_list_contexts(hx_api_call *call);
hx_status hx_api_show_context(hx_api_call *call);
hx_status hx_api_delete_context(hx_api_call *call);

/* ---- reply.c. The first two release the JSON, which is NULL when out of memory. */

hx_status hx_api_reply(hx_api_call *call, json_t *object);
hx_status hx_api_send_event(hx_api_call *call, json_t *object);
hx_status hx_api_end_events(hx_api_call *call);
/* Answers with this thread's error text, or ends the stream with it. */
void hx_api_fail(hx_api_call *call, hx_status status);
/* Makes the failure that follows one of a prompt that is too long. */
void hx_api_blame_length(hx_api_call *call, const char *param);

/* ---- body_size.c */

/* Refuses a body that would cost more to parse than a prompt which fits the model's context. */
hx_status hx_api_check_body_size(hx_api_call *call, hx_span span, const char *prompt_field);

/* ---- fields.c */

typedef enum hx_api_body { HX_API_CHAT = 1, HX_API_COMPLETION = 2, HX_API_CONTEXT = 4 } hx_api_body;

/* Parses the body, and refuses the fields that this kind lacks, the wrong types, and another model's name. So the
 * readers after it cannot fail. */
hx_status hx_api_read_body(hx_api_call *call, hx_api_body kind);
bool hx_api_is_field(const char *name, size_t length);
hx_status hx_api_check_model(hx_api_call *call, const char *name);
double hx_api_number(const hx_api_call *call, const char *name, double fallback);
hx_status hx_api_count(const hx_api_call *call, const char *name, int64_t least, int64_t most, int64_t *count);
/* Of a JSON string; empty for anything else. */
hx_text hx_api_text(const json_t *string);

/* ---- request.c */

/* From `conversation`, or if that is NULL the field `prompt`. Free it as hx_served_prompt_make says. */
hx_status hx_api_make_prompt(hx_api_call *call, const hx_conversation *conversation, hx_served_prompt *prompt);
/* Leaves the callbacks as they are. */
hx_status hx_api_read_generation(const hx_api_call *call, hx_api_body kind, hx_generation *generation);
hx_status hx_api_read_conversation(const hx_api_call *call, hx_conversation *conversation_out);

typedef struct hx_api_stream_options {
    bool on, final_usage, continuous_usage;
} hx_api_stream_options;

hx_status hx_api_read_stream_options(const hx_api_call *call, hx_api_stream_options *options_out);

/* ---- logprobs.c. Each adds a token to `*logprobs`, which starts as NULL. */

hx_status hx_api_add_chat_logprob(const hx_tokenizer *tokenizer, const hx_choice *choice, json_t **logprobs);
/* `*offset` counts the characters so far. */
hx_status hx_api_add_completion_logprob(const hx_tokenizer *tokenizer, const hx_choice *choice, size_t *offset,
                                        json_t **logprobs);

#endif
