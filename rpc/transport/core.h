/* What the transport's files share. Nothing outside this folder includes it. */
#ifndef HX_RPC_TRANSPORT_CORE_H
#define HX_RPC_TRANSPORT_CORE_H

#include "rpc/transport/transport.h"

#include <grpc/grpc.h>

enum { HX_METHOD_BYTES = 128 };

/* A call has its own queue, and at most two batches on it: the one that a wait is for, and the one that reports the
 * end of the call, whose tag is `&closed`. */
struct hx_call {
    grpc_call *core; /* NULL until the call has started or arrived */
    grpc_completion_queue *queue;
    const hx_address *server;
    hx_address peer; /* as hx_stuck_sockets_shut_down takes it */
    bool knows_peer, peer_frozen;
    bool is_client;
    int64_t deadline_ns;
    int64_t stall_ms;

    bool checked;
    bool sent_headers;
    bool next_send_is_last, sent_last;
    bool watching, closed;
    grpc_metadata_array headers;
    grpc_byte_buffer *received;
    hx_span *spans; /* of `received` */

    /* A server's call. */
    char method[HX_METHOD_BYTES];
    hx_listener *listener; /* NULL until it has arrived */
    int cancelled;
    hx_stall_observer *stall_observer; /* or NULL */
    void *stall_context;
    hx_call_memory memory;
    grpc_byte_buffer *last_message; /* held for the status, or NULL */
    /* A client's call. */
    const hx_credentials *credentials;
    grpc_metadata own_headers[2]; /* gRPC reads them until they are sent */
    size_t own_header_count;
    grpc_metadata_array trailers;
    grpc_status_code code;
    grpc_slice details;
    hx_canceller *canceller; /* or NULL */
    hx_link link;            /* among its calls */
};

/* NULL when out of memory. `server` must outlive the call. */
hx_call *hx_call_create(const hx_address *server, bool is_client, int64_t stall_ms);
/* Once `core` is set: asks to be told when the call ends. */
void hx_call_watch(hx_call *call);

/* Once `core` is set, and before it is released. */
void hx_canceller_add(hx_canceller *canceller, hx_call *call);
void hx_canceller_remove(hx_call *call);

/* A server's call has sent or received a message of this size, or is being freed. */
void hx_listener_note_message(hx_listener *listener, size_t size);
void hx_listener_note_end(hx_listener *listener);

/* grpc_init, which grpc_shutdown undoes. */
void hx_core_init(void);
gpr_timespec hx_core_time(int64_t deadline_ns);
void hx_core_destroy_queue(grpc_completion_queue *queue);

typedef struct hx_core_target {
    char text[3 * HX_HOST_BYTES + 16];
} hx_core_target;

/* The address as gRPC reads it, with `tcp_scheme` before a host and port. */
hx_core_target hx_core_target_of(const hx_address *address, const char *tcp_scheme);

static inline grpc_arg hx_core_argument(const char *name, int value)
{
    return (grpc_arg){.type = GRPC_ARG_INTEGER, .key = (char *)name, .value.integer = value};
}

#endif
