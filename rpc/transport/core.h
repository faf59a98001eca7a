/* What the files of the gRPC transport share. Nothing outside this folder includes it. */
#ifndef HX_RPC_TRANSPORT_CORE_H
#define HX_RPC_TRANSPORT_CORE_H

#include "base/wait_queue.h"
#include "rpc/transport/call.h"

#include <grpc/grpc.h>

typedef struct hx_grpc_call hx_grpc_call;

/* The tag of a batch of operations. */
typedef struct hx_grpc_batch {
    hx_grpc_call *call;
    bool succeeded;
    atomic_bool done;
} hx_grpc_batch;

/* A client's call has a queue of its own, which its thread polls. A server's calls share their listener's. */
struct hx_grpc_call {
    hx_call base;
    grpc_call *core; /* NULL until the call has started or arrived */
    grpc_completion_queue *queue;
    const hx_address *server;
    hx_address peer; /* as hx_stuck_sockets_shut_down takes it */
    bool knows_peer, peer_frozen;

    bool sent_headers, sent_last;
    hx_grpc_batch step, end; /* the one that a wait is for, and the one that reports the end of the call */
    bool watching;           /* for that end */
    bool end_is_in_step;     /* a server's that has not needed to watch asks for the end with its status */
    grpc_metadata_array headers;
    grpc_byte_buffer *received;
    hx_span *spans; /* of `received` */

    /* A server's call. */
    hx_listener *listener;
    bool is_at_work, waits_for_client;
    hx_lock lock; /* held to complete a batch */
    hx_wait_queue waiter;
    hx_fiber *fiber; /* or NULL */
    int cancelled;
    hx_stall_observer *stall_observer; /* or NULL */
    void *stall_context;
    grpc_byte_buffer *last_message; /* held for the status, or NULL */
    /* A client's call. */
    const hx_credentials *credentials;
    grpc_metadata own_headers[2]; /* gRPC reads them until they are sent */
    size_t own_header_count;
    grpc_metadata_array trailers;
    grpc_status_code code;
    grpc_slice details;
};

/* NULL when out of memory. `server` must outlive the call, and `listener` is NULL for a client's. */
hx_grpc_call *hx_grpc_call_create(const hx_address *server, hx_listener *listener, int64_t stall_ms);
/* Once `core` is set: asks to be told when the call ends. Repeating it does nothing. */
void hx_grpc_call_watch(hx_grpc_call *call);

/* ---- For a server's calls */

grpc_completion_queue *hx_listener_queue(const hx_listener *listener);
/* False if gRPC refuses it. A batch that needs no wait is done on return. */
bool hx_listener_start_batch(hx_grpc_batch *batch, const grpc_op *ops, size_t count);
/* Until the batch or `other` is done, or the deadline. */
void hx_listener_await(const hx_grpc_batch *batch, const hx_grpc_batch *other, int64_t deadline_ns);
/* It has sent or received a message of this size, or is no longer at work. */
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
