/* OpenAI's API under /v1/, and named contexts in its style. docs/guides/serving.md describes both. Any thread. */
#ifndef HX_RPC_OPENAI_API_H
#define HX_RPC_OPENAI_API_H

#include "rpc/api/inference.h"
#include "rpc/server/service.h"

enum { HX_OPENAI_MAX_BODY_BYTES = 16 << 20 };

/* Borrows `model`. It answers any path, so that a client whose base URL lacks /v1 is told so. */
hx_http_service hx_openai_service(const hx_served_model *model);

#endif
