/* What the files of the gRPC transport share. Nothing outside this folder includes it. */
#ifndef HX_RPC_TRANSPORT_CORE_H
#define HX_RPC_TRANSPORT_CORE_H

#include "base/wait_queue.h"
#include "rpc/transport/call.h"

#include <grpc/grpc.h>

typedef struct hx_grpc_call hx_grpc_call;

/* The tag of a batch of operations. */
typedef struct hx_grpc_batch {
    hx_grpc_call *call; /* whose thread waits for it */
    bool succeeded;
    atomic_bool done;
    struct hx_grpc_batch *group; /* or NULL: done as soon as any of its members is */
} hx_grpc_batch;

/* A client's call has a queue of its own, which its thread polls. A server's calls share their listener's. */
struct hx_grpc_call {
    hx_call base;
    grpc_call *core; /* NULL until the call has started or arrived */
    grpc_completion_queue *queue;
    const hx_address *server;
    hx_address peer; /* as hx_stuck_sockets_shut_down takes it */
    bool knows_peer, peer_frozen;

    hx_grpc_batch step, end; /* the one that a wait is for, and the one that reports the end of the call */
    bool sent_headers, sent_last, started_receive, step_refused;
    bool watching;       /* for that end */
    bool end_is_in_step; /* a server's that has not needed to watch asks for the end with its status */
    grpc_metadata_array headers;
    grpc_byte_buffer *received;
    hx_span *spans; /* of `received` */

    /* A server's call. */
    hx_listener *listener;
    bool is_at_work, waits_for_client;
    atomic_bool is_unclaimed; /* a stripe that is still in the listener's table */
    int cancelled;
    hx_lock lock; /* held to complete a batch */
    hx_wait_queue waiter;
    grpc_byte_buffer *last_message; /* held for the status, or NULL */
    /* A client's call. */
    hx_channel *channel;
    hx_grpc_batch headers_in;
    bool mostly_waits;
    const hx_credentials *credentials;
    grpc_metadata own_headers[3]; /* gRPC reads them until they are sent */
    size_t own_header_count;
    grpc_metadata_array trailers;
    grpc_status_code code;
    bool reads_headers; /* before its end: they complete `headers_in` */
    bool owns_queue;    /* a stripe uses its call's */
    grpc_slice details;
};

/* NULL when out of memory. `server` must outlive the call, and `listener` is NULL for a client's. Without a `queue` to
 * borrow, it makes one. */
hx_grpc_call *hx_grpc_call_create(const hx_address *server, hx_listener *listener, grpc_completion_queue *queue,
                                  int64_t stall_ms);
hx_grpc_call *hx_grpc_call_of(const hx_call *call);
/* Once `core` is set: asks to be told when the call ends. Repeating it does nothing. */
void hx_grpc_call_watch(hx_grpc_call *call);

/* ---- The steps of a send or a receive, for a transport that has several under way */

/* A header that the peer sent, as a string. False if it has none that fits. */
bool hx_grpc_header_text(const hx_grpc_call *call, const char *name, char *text_out, size_t size);
/* The operation that sends this end's headers, which is needed once. */
grpc_op hx_grpc_send_headers(hx_grpc_call *call);
hx_status hx_grpc_send_headers_now(hx_grpc_call *call);
/* As hx_call_send takes it. The caller destroys it once its batch is done. */
grpc_byte_buffer *hx_grpc_make_message(hx_grpc_call *call, hx_span head, const hx_span *body, size_t body_count,
                                       hx_refcount *refs);
/* Replaces the call's `received` and its `spans`. It takes the message over, and takes NULL. */
hx_status hx_grpc_hold_message(hx_grpc_call *call, grpc_byte_buffer *message, size_t *span_count_out);
/* False if gRPC refuses it, and then it is done and has failed. */
bool hx_grpc_start_batch(hx_grpc_call *call, hx_grpc_batch *batch, const grpc_op *ops, size_t count);
/* Waits until either is done, within the limits of their call. A failure has cancelled that. */
hx_status hx_grpc_await(const hx_grpc_batch *batch, const hx_grpc_batch *other);
/* Before a cancel, after which gRPC no longer knows the peer. */
void hx_grpc_remember_peer(hx_grpc_call *call);
/* Waits for a batch of a call that has ended or been cancelled. Returns whether it succeeded. */
bool hx_grpc_collect(hx_grpc_call *call, const hx_grpc_batch *batch);
/* Whether it is done by then, or its call has ended. A deadline of 0 only looks. */
bool hx_grpc_is_done_by(const hx_grpc_batch *batch, int64_t deadline_ns);
/* Starts the call's next receive on `step`, ahead of the hx_call_receive that must follow. */
void hx_grpc_start_receive(hx_grpc_call *call);
/* For a client: passes over the responses that are left, and gives the status that the call ended with. */
hx_status hx_grpc_final_status(hx_grpc_call *call);

/* ---- For a client's calls */

const hx_transport_settings *hx_channel_settings(const hx_channel *channel);
/* Starts a call that shares the queue and the limits of `call`, on its channel's connection of that number, which is
 * from 1 to HX_MAX_STRIPES. NULL when out of memory. */
hx_grpc_call *hx_channel_start_stripe(const hx_grpc_call *call, const char *method, uint32_t number);

/* What a channel has learned about its stripes. */
typedef struct hx_stripe_history {
    _Atomic int64_t retry_ns;    /* after the server has shown that it takes none */
    _Atomic uint64_t generation; /* rises whenever a connection may have come to lead elsewhere */
    _Atomic uint64_t proof;   /* a generation times HX_STRIPE_PROOF_UNIT, plus how many stripes joined a call in it */
    _Atomic int64_t proof_ns; /* when that last held */
    atomic_bool last_put_unanswered, last_get_short;
} hx_stripe_history;
enum { HX_STRIPE_PROOF_UNIT = HX_MAX_STRIPES + 1 };

hx_stripe_history *hx_channel_stripe_history(hx_channel *channel);
struct hx_ucx_links *hx_channel_ucx_links(hx_channel *channel);

/* ---- For a server's calls */

const hx_listener_options *hx_listener_options_of(const hx_listener *listener);
struct hx_stripe_table *hx_listener_stripes(hx_listener *listener);
struct hx_ucx_links *hx_listener_ucx_links(hx_listener *listener);
/* False if gRPC refuses it. A batch that needs no wait is done on return. */
bool hx_listener_start_batch(hx_grpc_call *call, hx_grpc_batch *batch, const grpc_op *ops, size_t count);
/* Marks it done, and wakes its call. */
void hx_listener_complete(hx_grpc_batch *batch, bool succeeded);
/* Until the batch or `other` is done, or the deadline. */
void hx_listener_await(const hx_grpc_batch *batch, const hx_grpc_batch *other, int64_t deadline_ns);
/* It is no longer at work. */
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
