/* The steps that the client's calls share. Any thread. */
#ifndef HX_CLIENT_CONNECTION_H
#define HX_CLIENT_CONNECTION_H

#include "client/op_queue.h"
#include "helixkv/client.h"
#include "helixkv/v1/store.pb-c.h"
#include "rpc/transport/message.h"

enum { HX_MAX_CONNECTIONS = 16 };
/* How often bytes are sent before damage by the network becomes an error. docs/guides/clients.md states this. */
enum { HX_DAMAGE_TRIES = 3 };

/* A server that the client calls: the one that it connected to, or an owner in that one's pool. */
typedef struct hx_endpoint {
    hx_address address;
    int64_t stall_ms;
    _Atomic int64_t retry_after_ns;

    /* Under the client's mutex. */
    hx_channel *channels[HX_MAX_CONNECTIONS]; /* opened on first use */
    hx_link link;                             /* among the owners */
    size_t users;
    int64_t released_ns;
} hx_endpoint;

/* After its calls have ended. */
void hx_endpoint_disconnect(hx_endpoint *peer);

struct hx_client {
    struct hx_embedded_store *embedded; /* or else `server` */
    const struct hx_store_module *module;
    hx_endpoint server;
    hx_client_options options; /* its texts were the caller's; use `credentials` */
    hx_credentials credentials;
    hx_transport_settings transports;
    _Atomic int64_t next_sharing_ns;  /* after the server could not take a buffer, when to offer one again */
    atomic_bool in_pool;              /* the server has once said where shards are */
    _Atomic int64_t next_locating_ns; /* when to ask again who owns a get's blocks */
    hx_op_queue ops;

    pthread_mutex_t mutex; /* guards all below */
    hx_link owners;
    hx_link idle_rings;
    size_t idle_ring_count;
};

/* One public call, which may take several of gRPC's. */
typedef struct hx_client_task {
    hx_client *client;
    int64_t deadline_ns;
    hx_canceller *canceller; /* may be NULL */
    hx_endpoint *peer;
    uint32_t connection;
    const hx_data_plan *plan; /* of a call that moves blocks, or NULL */
} hx_client_task;

hx_client_task hx_client_task_start(hx_client *client);
/* In `ms`, or sooner if the client's timeout or the task's deadline says so. */
int64_t hx_client_task_deadline_in(const hx_client_task *task, int64_t ms);

/* Starts a call and sends its first request. The caller frees the call. */
hx_status hx_client_task_begin(const hx_client_task *task, const char *method, const ProtobufCMessage *request,
                               bool only_request, hx_call **call_out);
/* The path that its blocks take. */
hx_client_path hx_client_path_of(const hx_call *call);
/* Ends the requests and reads the call's one response and its status. The caller frees the response. */
hx_status hx_client_read_response(hx_call *call, const ProtobufCMessageDescriptor *type,
                                  ProtobufCMessage **response_out);
/* Both, for a call with one request. `response_out` may be NULL. */
hx_status hx_client_task_call(const hx_client_task *task, const char *method, const ProtobufCMessage *request,
                              const ProtobufCMessageDescriptor *type, ProtobufCMessage **response_out);
/* The same, as a task of its own. */
hx_status hx_client_call(hx_client *client, const char *method, const ProtobufCMessage *request,
                         const ProtobufCMessageDescriptor *type, ProtobufCMessage **response_out);

#endif
