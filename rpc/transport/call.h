/* What all calls have, whatever carries them. Only the transports include it. */
#ifndef HX_RPC_TRANSPORT_CALL_H
#define HX_RPC_TRANSPORT_CALL_H

#include "rpc/transport/transport.h"

enum { HX_METHOD_BYTES = 128 };

/* As the functions of transport.h with these names. */
typedef struct hx_call_ops {
    hx_status (*send)(hx_call *call, hx_span head, const hx_span *body, size_t body_count, hx_refcount *refs);
    hx_status (*receive)(hx_call *call, const hx_span **spans_out, size_t *count_out);
    void (*free)(hx_call *call);
    /* A client's. Any thread may cancel. */
    hx_status (*end_sending)(hx_call *call);
    void (*cancel)(hx_call *call);
    /* Where the above leave their error text, if they are in another shared library. Otherwise NULL. */
    const char *(*last_error)(void);

    /* For hx_call_await_client. The first says whether the call has ended by then, and the second fails it. */
    bool (*await_end)(hx_call *call, int64_t until_ns);
    hx_status (*time_out)(hx_call *call);
    /* Those of a call that a server has admitted. The last two leave it to be freed. */
    void (*drop_frozen_client)(hx_call *call, hx_status status); /* or NULL */
    hx_span (*authorization)(const hx_call *call);
    const void *(*connection)(const hx_call *call);
    bool (*note_suspension)(hx_call *call);
    void (*finish)(hx_call *call, hx_status status);
    void (*refuse)(hx_call *call, hx_status status);
} hx_call_ops;

/* The start of each transport's own struct. */
struct hx_call {
    const hx_call_ops *ops;
    bool is_in_process, checked, next_send_is_last;
    int64_t deadline_ns, stall_ms;
    const struct hx_transport *transport; /* of its blocks, or NULL; see transports.h */
    void *transport_state;
    /* A server's call. */
    char method[HX_METHOD_BYTES];
    hx_call_memory memory;
    const hx_block_run *block_runs;
    size_t block_run_count;
    hx_stall_observer *stall_observer; /* or NULL */
    void *stall_context;
    hx_fiber *fiber; /* or NULL */
    /* A client's call. */
    hx_canceller *canceller;  /* or NULL */
    hx_link link;             /* among its calls */
    struct hx_faults *faults; /* or NULL */
};

void hx_canceller_remove(hx_call *call);
/* Fails for a wait that reached hx_call_step_deadline. `peer` and `address` are joined. */
hx_status hx_call_time_out(const hx_call *call, const char *peer, const char *address);
hx_status hx_call_client_gone(void);
/* Tells the observer of a wait that goes on, and of its end. Its failure ends the call. */
hx_status hx_call_report_stall(hx_call *call);
hx_status hx_call_end_wait(hx_call *call, hx_status status, bool stalled);
/* A grpc_status_code. */
int hx_grpc_code_of(hx_status status);

#endif
