#include "client/connection.h"

#include "base/clock.h"
#include "base/error.h"
#include "client/sized_struct.h"

#include <stdlib.h>

enum { DEFAULT_TIMEOUT_MS = 60 * 1000 };

struct hx_client {
    hx_channel *channel;
    uint32_t deadline_ms;
};

hx_status hx_client_connect(const char *address, const hx_client_options *options, hx_client **client_out)
{
    hx_client_options chosen = {0};
    if (options)
        HX_TRY(hx_sized_struct_read(options, &chosen, sizeof chosen));
    hx_address server;
    HX_TRY(hx_address_parse(address ? address : "", &server));
    hx_client *client = malloc(sizeof *client);
    if (!client)
        return HX_OUT_OF_MEMORY();
    client->deadline_ms = chosen.deadline_ms;
    hx_status status =
        hx_channel_open(&server, chosen.timeout_ms ? chosen.timeout_ms : DEFAULT_TIMEOUT_MS, &client->channel);
    if (status == HX_OK)
        *client_out = client;
    else
        free(client);
    return status;
}

void hx_client_close(hx_client *client)
{
    if (client)
        hx_channel_close(client->channel);
    free(client);
}

hx_status hx_client_begin(hx_client *client, const char *method, const ProtobufCMessage *request, hx_call **call_out)
{
    int64_t deadline_ns = client->deadline_ms ? hx_deadline_in_ms(client->deadline_ms) : INT64_MAX;
    hx_call *call;
    HX_TRY(hx_call_start(client->channel, method, deadline_ns, &call));
    hx_status status = hx_message_send(call, request);
    if (status == HX_OK)
        *call_out = call;
    else
        hx_call_free(call);
    return status;
}

hx_status hx_client_conclude(hx_call *call, const ProtobufCMessageDescriptor *type, ProtobufCMessage **response_out)
{
    ProtobufCMessage *response, *extra = NULL;
    hx_cursor data;
    HX_TRY(hx_call_end_sending(call));
    HX_TRY(hx_message_receive(call, type, &response, &data));
    if (!response)
        return HX_FAIL(HX_IO, "the server ended the call without a %s", type->short_name);
    hx_status status = hx_message_receive(call, type, &extra, &data);
    if (extra)
        status = HX_FAIL(HX_IO, "the server sent more than one %s", type->short_name);
    hx_message_free(extra);
    if (status == HX_OK && response_out)
        *response_out = response;
    else
        hx_message_free(response);
    return status;
}

hx_status hx_client_ask(hx_client *client, const char *method, const ProtobufCMessage *request,
                        const ProtobufCMessageDescriptor *type, ProtobufCMessage **response_out)
{
    hx_call *call;
    HX_TRY(hx_client_begin(client, method, request, &call));
    hx_status status = hx_client_conclude(call, type, response_out);
    hx_call_free(call);
    return status;
}
