/* OpenAI's and Anthropic's APIs under /v1/, and named contexts. docs/guides/serving.md describes them. Any thread. */
#ifndef HX_RPC_HTTP_API_API_H
#define HX_RPC_HTTP_API_API_H

#include "rpc/api/inference.h"
#include "rpc/server/service.h"

enum { HX_API_MAX_BODY_BYTES = 16 << 20 };

/* Borrows `model`. It answers any path, so that a client whose base URL lacks /v1 is told so. */
hx_http_service hx_api_service(const hx_served_model *model);

#endif
