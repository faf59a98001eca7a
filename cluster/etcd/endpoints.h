/* Calls to etcd. They all share one connection, to one endpoint, until a call fails there; so the lease's renewals
 * also vouch for the watch, which may be silent for hours. Any thread. */
#ifndef HX_CLUSTER_ETCD_ENDPOINTS_H
#define HX_CLUSTER_ETCD_ENDPOINTS_H

#include "cluster/etcd/etcd.h"
#include "rpc/transport/message.h"

#define HX_ETCD_METHOD(name) "/etcdserverpb." name

typedef struct hx_endpoints hx_endpoints;
typedef struct hx_connection hx_connection;

hx_status hx_endpoints_open(const hx_etcd_options *options, hx_endpoints **endpoints_out);
/* Ends the stream, and every exchange but a final one, now and from now on. */
void hx_endpoints_stop(hx_endpoints *endpoints);
/* Sleeps; false once stopped. */
bool hx_endpoints_pause(hx_endpoints *endpoints, int64_t ms);
/* Takes NULL. */
void hx_endpoints_close(hx_endpoints *endpoints);

/* Before a stream's first send. Exchanges get a token, and renew it, by themselves. */
void hx_endpoints_add_token(hx_endpoints *endpoints, hx_call *call);

typedef struct hx_etcd_exchange {
    const char *method;
    const ProtobufCMessage *request;
    const ProtobufCMessageDescriptor *reply_type;
    int64_t limit_ms; /* for all endpoints together; 0 gives each its timeout */
    bool only_once;   /* it must not be repeated, so no second endpoint is tried */
    bool is_final;
} hx_etcd_exchange;

/* HX_UNAVAILABLE if no endpoint answered; any other failure is etcd's answer. The caller frees the reply. */
hx_status hx_endpoints_ask(hx_endpoints *endpoints, const hx_etcd_exchange *exchange, ProtobufCMessage **reply_out);

/* A call with no deadline, which fails with HX_CANCELLED when its connection is given up. */
typedef struct hx_etcd_stream {
    hx_connection *connection;
    hx_call *call;
} hx_etcd_stream;

hx_status hx_endpoints_start_stream(hx_endpoints *endpoints, const char *method, hx_etcd_stream *stream_out);
void hx_etcd_stream_free(hx_etcd_stream *stream);
/* Connects anew, which ends the stream. */
void hx_endpoints_reconnect(hx_endpoints *endpoints);

#endif
