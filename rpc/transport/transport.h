/* Calls as blocking sends and receives of raw messages, over gRPC, over the local socket (local/calls.h) or within the
 * process (in_process.h). gRPC's C core is not a stable API, so only rpc/transport/ includes it. A call belongs to one
 * thread at a time; on a listener or a channel, any thread may call. */
#ifndef HX_RPC_TRANSPORT_TRANSPORT_H
#define HX_RPC_TRANSPORT_TRANSPORT_H

#include "base/fiber.h"
#include "base/list.h"
#include "base/metrics.h"
#include "rpc/transport/address.h"
#include "rpc/transport/credentials.h"
#include "rpc/transport/span.h"

#include <pthread.h>

typedef struct hx_call hx_call;
typedef struct hx_channel hx_channel;
typedef struct hx_listener hx_listener;

/* The largest message that either end takes. */
enum { HX_MAX_MESSAGE_BYTES = 16 << 20 };
/* Also for clients that set no deadline. */
enum { HX_MAX_CALL_MS = 60 * 60 * 1000 };

enum { HX_MAX_STRIPES = 16 };

/* How a call's blocks travel; transports.h has the table. */
typedef enum hx_transport_kind {
    HX_TRANSPORT_IN_PROCESS,
    HX_TRANSPORT_SHARED_MEMORY, /* or CUDA IPC */
    HX_TRANSPORT_UCX,
    HX_TRANSPORT_STRIPES,
    HX_TRANSPORT_GRPC
} hx_transport_kind;

/* What the operator has chosen. Zeroed is the default. */
typedef struct hx_transport_settings {
    uint32_t stripes;   /* for a large transfer: 1 is none, and 0 is several unless the server is on loopback */
    struct hx_ucx *ucx; /* borrowed, or NULL. A channel with TLS never uses it. */
} hx_transport_settings;

/* Keeps gRPC's own log off standard error, unless GRPC_VERBOSITY is set. For programs, before they start threads. */
void hx_transport_silence(void);

/* ---- Both ends. Each wait ends with HX_TIMEOUT at the call's deadline, or after `stall_ms` without progress. */

/* Sends `head`, which is copied, then `body`, which is not: the transport holds a reference in `refs` while it needs
 * those bytes, which may be after the call has ended. `refs` may be NULL without a body. */
hx_status hx_call_send(hx_call *call, hx_span head, const hx_span *body, size_t body_count, hx_refcount *refs);
/* Says that the next message is this end's last, so that it shares one write with the end: a client's comes with it,
 * and a server's message waits for hx_call_finish. */
void hx_call_end_with_next_send(hx_call *call);
/* The next message in pieces, valid until the next receive; `*spans_out` is NULL once the peer has sent its last. */
hx_status hx_call_receive(hx_call *call, const hx_span **spans_out, size_t *count_out);
/* Whether messages carry their own checksums. A client's calls to helixkv's services do, and a server's follow suit. */
bool hx_call_is_checked(const hx_call *call);
void hx_call_set_checked(hx_call *call);
bool hx_call_is_in_process(const hx_call *call);
hx_transport_kind hx_call_transport(const hx_call *call);
/* Waits until the data that has been sent is on its way, as each send does unless it travels beside the call. */
hx_status hx_call_flush(hx_call *call);
/* Lowers this call's `stall_ms`. */
void hx_call_limit_stall(hx_call *call, int64_t stall_ms);
/* Cancels the call if it is still open. */
void hx_call_free(hx_call *call);

/* ---- The client's end. A send or receive fails with the server's status once the server has ended the call. */

/* Connects on first use, and again whenever the connection was lost. It borrows the credentials. */
hx_status hx_channel_open(const hx_address *address, const hx_credentials *credentials, int64_t stall_ms,
                          hx_channel **channel_out);
/* Before its first call. */
void hx_channel_configure(hx_channel *channel, const hx_transport_settings *settings);
/* The next calls get new connections, as the present ones may lead nowhere. Open calls keep theirs. */
void hx_channel_reconnect(hx_channel *channel);
/* After its calls have been freed. */
void hx_channel_close(hx_channel *channel);

/* Lets any thread end a group of calls, present and future, with HX_CANCELLED. It must outlive them. */
typedef struct hx_canceller {
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    hx_link calls;
    bool fired;
} hx_canceller;

void hx_canceller_init(hx_canceller *canceller);
void hx_canceller_fire(hx_canceller *canceller);
/* For a call that was started without one. */
void hx_canceller_add(hx_canceller *canceller, hx_call *call);
/* Sleeps, but fails as soon as it has fired. */
hx_status hx_canceller_pause(hx_canceller *canceller, int64_t ms);

/* `method` is "/package.Service/Method". A deadline of INT64_MAX is none, and `canceller` may be NULL. */
hx_status hx_call_start(hx_channel *channel, const char *method, int64_t deadline_ns, hx_canceller *canceller,
                        hx_call **call_out);
/* It mostly waits, and may hear of a message a little late while a server is streaming; see background_poller.h. */
void hx_call_mark_long_wait(hx_call *call);
/* One more header, before the first send. The name is static, and the value is copied. */
void hx_call_set_header(hx_call *call, const char *name, const char *value);

/* The blocks that a call will move. */
typedef struct hx_data_plan {
    bool sends;       /* or else it receives them */
    uint64_t bytes;   /* at most */
    bool has_region;  /* its request will name memory that the server can reach */
    bool is_parallel; /* it is one of several that share a transfer, each on its own connection */
    bool
        is_pipelined; /* it is one of many that one thread sends in turn, so even a small one must not make that wait */
} hx_data_plan;

/* Before the first send. A call that does not ask has its blocks in its messages. */
void hx_call_choose_transport(hx_call *call, const hx_data_plan *plan);
/* Repeating it does nothing. */
hx_status hx_call_end_sending(hx_call *call);

/* ---- The server's end. Of a call within the process, only its method, deadlines and memory may be asked. */

typedef struct hx_transport_counters {
    hx_counter striped_bytes, ucx_bytes, ucx_copied_bytes, ucx_links;
} hx_transport_counters;

typedef struct hx_listener_options {
    hx_address address;                /* resolved */
    const hx_credentials *credentials; /* for opening only; may be NULL */
    int64_t stall_ms;
    size_t buffer_bytes; /* for all connections together; beyond it, gRPC drops calls */
    int max_calls_per_connection;
    hx_transport_counters *counters; /* borrowed */
    struct hx_ucx *ucx;              /* borrowed, or NULL; never with TLS */
} hx_listener_options;

hx_status hx_listener_open(const hx_listener_options *options, hx_listener **listener_out);
/* With the real port. */
const hx_address *hx_listener_address(const hx_listener *listener);
/* Takes over each call that arrives, one at a time, on the listener's thread or any that polls. It must not wait. */
typedef void hx_call_handler(void *context, hx_call *call);
/* Starts the thread that keeps the connections served and wakes the calls. */
hx_status hx_listener_start(hx_listener *listener, hx_call_handler *handler, void *context);
/* Does that thread's work for one event or a moment, if a call is waiting for its client. A thread that will run the
 * call next saves it a switch, and has the received bytes in its cache. */
void hx_listener_poll(hx_listener *listener);
/* Takes no more calls. The handler has returned for the last time. */
void hx_listener_stop(hx_listener *listener);
/* After a stop: makes every open call fail. */
void hx_listener_cancel_calls(hx_listener *listener);
/* After a stop, once every call has been freed and nobody polls. */
void hx_listener_close(hx_listener *listener);

/* A stripe only carries another call's data, so nobody runs it. Both must have the same `owner`, which stands for
 * their credentials. This never waits, and takes the stripe over unless it fails. */
bool hx_call_is_stripe(const hx_call *call);
hx_status hx_call_hand_to_striped_call(hx_call *call, const void *owner);
/* The same for the call that sets up a UCX link, which only calls of its `owner` can then use. */
bool hx_call_is_ucx_link(const hx_call *call);
hx_status hx_call_serve_ucx_link(hx_call *call, const void *owner);
/* Before the first receive: takes up the transport that the client has offered, if it can. */
void hx_call_accept_transport(hx_call *call, const void *owner);

/* Blocks of one size, back to back. */
typedef struct hx_block_run {
    uint64_t block_bytes, bytes;
} hx_block_run;

/* Before the second receive: how the data to come will lie in memory. `runs` is borrowed until that receive. */
void hx_call_expect_blocks(hx_call *call, const hx_block_run *runs, size_t count);

/* Lives as long as the call. */
const char *hx_call_method(const hx_call *call);
/* The value of the authorization header, or empty. Lives as long as the call. */
hx_span hx_call_authorization(const hx_call *call);
int64_t hx_call_deadline(const hx_call *call);
/* The deadline for one step of work that starts now. */
int64_t hx_call_step_deadline(const hx_call *call);
/* The same for all calls of one connection, and no other's, while the call lives. NULL if it cannot be told. */
const void *hx_call_connection(const hx_call *call);

/* Called on the call's thread: with `stalled` for every HX_STALL_CHECK_MS that one send or receive waits for the
 * client, and without it after such a wait and at each check. A failure ends the wait or the check, and so the call. */
enum { HX_STALL_CHECK_MS = 50 };
typedef hx_status hx_stall_observer(void *context, bool stalled);
/* `fiber` is the one that will run the call, or NULL. It is interrupted when the client goes. */
void hx_call_observe_stalls(hx_call *call, hx_stall_observer *observer, void *context, hx_fiber *fiber);
/* For whoever ran that fiber until it was suspended: whether it waits for its client. If it waits for anything else,
 * the call watches for its client's going from now on. */
bool hx_call_note_suspension(hx_call *call);

/* Waits as a receive does, for something that the client does outside the call. It asks `is_done` at once, and then at
 * growing intervals. A client's call may wait for its server in the same way. */
hx_status hx_call_await_client(hx_call *call, bool (*is_done)(void *context), void *context);

/* What a call keeps from others while it waits. */
typedef struct hx_call_memory {
    uint64_t dram_bytes;    /* of the store's, as its method last said */
    uint64_t request_bytes; /* of its first message */
    uint64_t decoded_bytes; /* of that message, less its data */
    uint64_t message_bytes; /* of the one that it received last */
} hx_call_memory;

void hx_call_note_dram(hx_call *call, uint64_t bytes);
hx_call_memory hx_call_memory_of(const hx_call *call);

/* The next two are only for a call over gRPC. */

/* It will be open and idle for long, so the listener does not count it among the calls that are at work. */
void hx_call_mark_idle(hx_call *call);
/* Fails once the client has gone, for a call that is not on a fiber. Never waits. */
hx_status hx_call_check(hx_call *call);

/* Sends `status`, with this thread's error text if it is a failure, and frees the call. */
void hx_call_finish(hx_call *call, hx_status status);
/* The same for a failure, without waiting, on a call that has not been run. */
void hx_call_refuse(hx_call *call, hx_status status);

#endif
