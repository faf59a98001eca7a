/* Anthropic's Messages API. The request's thread. */
#ifndef HX_RPC_HTTP_API_ANTHROPIC_ANTHROPIC_H
#define HX_RPC_HTTP_API_ANTHROPIC_ANTHROPIC_H

#include "rpc/http_api/call/turn.h"

/* Endpoints. One that fails leaves the reply to its caller. */
hx_status hx_api_create_message(hx_api_call *call);
hx_status hx_api_count_tokens(hx_api_call *call);

/* Opens the turn, and reads the whole body into it. */
hx_status hx_api_read_message_request(hx_api_call *call, hx_api_turn *turn);

#endif
