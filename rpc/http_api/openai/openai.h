/* OpenAI's APIs, and named contexts in their style. The request's thread. */
#ifndef HX_RPC_HTTP_API_OPENAI_OPENAI_H
#define HX_RPC_HTTP_API_OPENAI_OPENAI_H

#include "rpc/http_api/call/turn.h"

/* ---- Endpoints. One that fails leaves the reply to its caller. */

hx_status hx_api_chat(hx_api_call *call);
hx_status hx_api_complete(hx_api_call *call);
hx_status hx_api_create_response(hx_api_call *call);
hx_status hx_api_show_response(hx_api_call *call);
hx_status hx_api_delete_response(hx_api_call *call);
hx_status hx_api_create_context(hx_api_call *call);
hx_status hx_api_list_contexts(hx_api_call *call);
hx_status hx_api_show_context(hx_api_call *call);
hx_status hx_api_delete_context(hx_api_call *call);

/* ---- options.c */

#define HX_API_EFFORTS "none|minimal|low|medium|high|xhigh|max"

/* Reads the fields that Chat Completions and Responses share, once the turn has its tools. `format` is at `path`. */
hx_status hx_api_read_options(const hx_api_call *call, const json_t *format, const char *path, hx_api_turn *turn);

/* ---- response_request.c */

/* Reads the body into an open turn. `earlier` has the items of the previous responses, or is NULL. */
hx_status hx_api_read_response_request(const hx_api_call *call, const json_t *earlier, hx_api_turn *turn);
/* Gives a call's item the `name`, and the `namespace` if any, of the function that the model knows by `name`. */
json_t *hx_api_with_function(const hx_api_call *call, json_t *item, json_t *name);

/* ---- logprobs.c. Each adds a token to `*logprobs`, which starts as NULL. */

hx_status hx_api_add_chat_logprob(const hx_tokenizer *tokenizer, const hx_choice *choice, json_t **logprobs);
/* `*offset` counts the characters so far. */
hx_status hx_api_add_completion_logprob(const hx_tokenizer *tokenizer, const hx_choice *choice, size_t *offset,
                                        json_t **logprobs);

#endif
