#include "client/connection.h"

#include "base/arith.h"
#include "base/clock.h"
#include "base/error.h"
#include "client/buffer.h"
#include "client/owners.h"
#include "client/sized_struct.h"
#include "client/store_module.h"
#include "rpc/transport/ucx/ucx.h"

#include <inttypes.h>
#include <stdlib.h>

enum { DEFAULT_TIMEOUT_MS = 60 * 1000 };

static hx_status create(const hx_client_options *options, hx_client **client_out)
{
    hx_client_options chosen = {0};
    if (options)
        HX_TRY(hx_sized_struct_read(options, &chosen, sizeof chosen));
    chosen.timeout_ms = chosen.timeout_ms ? chosen.timeout_ms : DEFAULT_TIMEOUT_MS;
    hx_client *client = malloc(sizeof *client);
    if (!client)
        return HX_OUT_OF_MEMORY();
    *client = (hx_client){.server.stall_ms = chosen.timeout_ms, .options = chosen, .mutex = PTHREAD_MUTEX_INITIALIZER};
    hx_list_init(&client->owners);
    hx_list_init(&client->idle_rings);
    hx_op_queue_init(&client->ops);
    *client_out = client;
    return HX_OK;
}

static hx_status keep_if_open(hx_client *client, hx_status status, hx_client **client_out)
{
    if (status == HX_OK)
        *client_out = client;
    else
        hx_client_close(client);
    return status;
}

static hx_status open_channel(const hx_client *client, hx_endpoint *peer, uint32_t connection)
{
    HX_TRY(hx_channel_open(&peer->address, &client->credentials, peer->stall_ms, &peer->channels[connection]));
    hx_channel_configure(peer->channels[connection], &client->transports);
    return HX_OK;
}

static hx_status open_ucx(hx_client *client)
{
    if (client->credentials.tls)
        return HX_FAIL(HX_INVALID, "UCX does not encrypt, so it cannot go with TLS; leave one of them out");
    hx_ucx_devices devices;
    HX_TRY(hx_ucx_devices_find(client->options.ucx, HX_RDMA_SYSFS, &devices));
    return hx_ucx_open(&devices, &client->transports.ucx);
}

static hx_status open_server(hx_client *client, const char *address)
{
    const hx_client_options *chosen = &client->options;
    hx_credential_sources sources = {chosen->token, chosen->tls_cert_file, chosen->tls_key_file, chosen->tls_ca_file,
                                     chosen->tls};
    HX_TRY(hx_address_parse(address ? address : "", &client->server.address));
    HX_TRY(hx_credentials_load(&sources, &client->credentials));
    if (chosen->stripes > HX_MAX_STRIPES)
        return HX_FAIL(HX_INVALID, "a transfer takes at most %d stripes, not %" PRIu64, HX_MAX_STRIPES,
                       chosen->stripes);
    client->transports.stripes = (uint32_t)chosen->stripes;
    if (chosen->ucx)
        HX_TRY(open_ucx(client));
    return open_channel(client, &client->server, 0);
}

hx_status hx_client_connect(const char *address, const hx_client_options *options, hx_client **client_out)
{
    hx_client *client;
    HX_TRY(create(options, &client));
    return keep_if_open(client, open_server(client, address), client_out);
}

static hx_status adopt_error(const hx_client *client, hx_status status)
{
    return status == HX_OK ? HX_OK : HX_FAIL(status, "%s", client->module->last_error());
}

static hx_status open_store(hx_client *client, const char *const *settings)
{
    client->options.grpc_only = true;  /* there is no server to share memory with, */
    client->options.relay_only = true; /* and no pool */
    HX_TRY(hx_store_module_load(&client->module));
    return adopt_error(client, client->module->open(settings, &client->embedded));
}

hx_status hx_client_embed(const char *const *settings, const hx_client_options *options, hx_client **client_out)
{
    hx_client *client;
    HX_TRY(create(options, &client));
    return keep_if_open(client, open_store(client, settings), client_out);
}

void hx_endpoint_disconnect(hx_endpoint *peer)
{
    for (size_t i = 0; i < HX_MAX_CONNECTIONS; i++)
        if (peer->channels[i])
            hx_channel_close(peer->channels[i]);
}

void hx_client_close(hx_client *client)
{
    if (!client)
        return;
    hx_op_queue_stop(&client->ops);
    if (client->embedded)
        client->module->close(client->embedded);
    hx_rings_free(client);
    hx_owners_free(client);
    hx_endpoint_disconnect(&client->server);
    hx_ucx_close(client->transports.ucx);
    hx_credentials_free(&client->credentials);
    free(client);
}

hx_client_task hx_client_task_start(hx_client *client)
{
    uint32_t deadline_ms = client->options.deadline_ms;
    return (hx_client_task){.client = client,
                            .peer = &client->server,
                            .deadline_ns = deadline_ms ? hx_deadline_in_ms(deadline_ms) : INT64_MAX};
}

int64_t hx_client_task_deadline_in(const hx_client_task *task, int64_t ms)
{
    int64_t deadline_ns = hx_deadline_in_ms(HX_MIN(ms, task->client->options.timeout_ms));
    return HX_MIN(deadline_ns, task->deadline_ns);
}

static hx_status find_channel(const hx_client_task *task, hx_channel **channel_out)
{
    hx_client *client = task->client;
    hx_endpoint *peer = task->peer;
    hx_channel **channel = &peer->channels[task->connection];
    pthread_mutex_lock(&client->mutex);
    hx_status status = *channel ? HX_OK : open_channel(client, peer, task->connection);
    *channel_out = *channel;
    pthread_mutex_unlock(&client->mutex);
    return status;
}

static hx_status start_call(const hx_client_task *task, const char *method, hx_call **call_out)
{
    const hx_client *client = task->client;
    if (!client->embedded) {
        hx_channel *channel;
        HX_TRY(find_channel(task, &channel));
        return hx_call_start(channel, method, task->deadline_ns, task->canceller, call_out);
    }
    HX_TRY(adopt_error(client, client->module->start_call(client->embedded, method, task->deadline_ns,
                                                          client->server.stall_ms, call_out)));
    if (task->canceller)
        hx_canceller_add(task->canceller, *call_out);
    return HX_OK;
}

hx_status hx_client_task_begin(const hx_client_task *task, const char *method, const ProtobufCMessage *request,
                               bool only_request, hx_call **call_out)
{
    hx_call *call;
    HX_TRY(start_call(task, method, &call));
    if (task->plan)
        hx_call_choose_transport(call, task->plan);
    hx_status status = only_request ? hx_message_send_last(call, request) : hx_message_send(call, request);
    if (status == HX_OK)
        *call_out = call;
    else
        hx_call_free(call);
    return status;
}

hx_client_path hx_client_path_of(const hx_call *call)
{
    static const hx_client_path paths[] = {[HX_TRANSPORT_IN_PROCESS] = HX_PATH_EMBEDDED,
                                           [HX_TRANSPORT_SHARED_MEMORY] = HX_PATH_LOCAL,
                                           [HX_TRANSPORT_UCX] = HX_PATH_UCX,
                                           [HX_TRANSPORT_STRIPES] = HX_PATH_GRPC,
                                           [HX_TRANSPORT_GRPC] = HX_PATH_GRPC};
    return paths[hx_call_transport(call)];
}

hx_status hx_client_read_response(hx_call *call, const ProtobufCMessageDescriptor *type,
                                  ProtobufCMessage **response_out)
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

hx_status hx_client_task_call(const hx_client_task *task, const char *method, const ProtobufCMessage *request,
                              const ProtobufCMessageDescriptor *type, ProtobufCMessage **response_out)
{
    hx_call *call;
    HX_TRY(hx_client_task_begin(task, method, request, true, &call));
    hx_status status = hx_client_read_response(call, type, response_out);
    hx_call_free(call);
    return status;
}

hx_status hx_client_call(hx_client *client, const char *method, const ProtobufCMessage *request,
                         const ProtobufCMessageDescriptor *type, ProtobufCMessage **response_out)
{
    hx_client_task task = hx_client_task_start(client);
    return hx_client_task_call(&task, method, request, type, response_out);
}
