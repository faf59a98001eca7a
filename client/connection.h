/* The steps that the client's calls share. Any thread. */
#ifndef HX_CLIENT_CONNECTION_H
#define HX_CLIENT_CONNECTION_H

#include "helixkv/client.h"
#include "helixkv/v1/store.pb-c.h"
#include "rpc/message.h"

/* Starts a call and sends its first request. The caller frees the call. */
hx_status hx_client_begin(hx_client *client, const char *method, const ProtobufCMessage *request, hx_call **call_out);
/* Ends the requests and reads the call's one response and its status. The caller frees the response. */
hx_status hx_client_conclude(hx_call *call, const ProtobufCMessageDescriptor *type, ProtobufCMessage **response_out);
/* Both, for a call with one request. `response_out` may be NULL. */
hx_status hx_client_ask(hx_client *client, const char *method, const ProtobufCMessage *request,
                        const ProtobufCMessageDescriptor *type, ProtobufCMessage **response_out);

#endif
