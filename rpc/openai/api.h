/* OpenAI's API under /v1/, and named contexts in its style. docs/serving.md describes both. Any thread. */
#ifndef HX_RPC_OPENAI_API_H
#define HX_RPC_OPENAI_API_H

#include "rpc/api/inference.h"
#include "rpc/http/http.h"

enum { HX_OPENAI_MAX_BODY_BYTES = 16 << 20 };

/* By its method and path alone: whether the grant allows the request, and whether it will run the model. */
hx_status hx_openai_authorize(const hx_http_request *request, const hx_grant *grant, bool *runs_model_out);
/* Answers a request that was authorized. Returns the failure that the client was told of, if any. */
hx_status hx_openai_run(const hx_served_model *model, hx_http_request *request, const hx_grant *grant,
                        int64_t deadline_ns);
/* Answers with `status` and this thread's error text, without waiting. */
void hx_openai_refuse(hx_http_request *request, hx_status status);

#endif
