/* In-flight batching: one thread runs the forward pass for many requests, which join and leave at every step. Each
 * reuses its cached prefix, and all that it computes is left in the store. Any thread may call. */
#ifndef HX_ENGINE_SCHED_SCHEDULER_H
#define HX_ENGINE_SCHED_SCHEDULER_H

#include "engine/exec/forward.h"
#include "engine/sched/request.h"

typedef struct hx_scheduler hx_scheduler;

/* The pointers are borrowed. The store has the forward pass's ranks. In a world only the leader has a scheduler. */
typedef struct hx_scheduler_options {
    /* Its `max_sequences` requests run at once. Its rows are one for each of them but one, and a chunk of prefill. */
    hx_forward *forward;
    hx_store *store;
    uint32_t max_waiting;     /* beyond those */
    int64_t store_timeout_ms; /* how long a load or a reservation may stall; 0 is 30 seconds */
    bool shows_progress;      /* of prefill, on standard error */
} hx_scheduler_options;

hx_status hx_scheduler_open(const hx_scheduler_options *options, hx_scheduler **scheduler_out);
/* Ends the requests that remain with HX_CANCELLED. Takes NULL. */
void hx_scheduler_close(hx_scheduler *scheduler);
/* Lives as long as the scheduler. */
const hx_metrics *hx_scheduler_metrics(const hx_scheduler *scheduler);

/* Checks and hashes the request on this thread. HX_BUSY if too many wait. Only after HX_OK do the callbacks run,
 * perhaps before this returns. `id_out` may be NULL. */
hx_status hx_scheduler_submit(hx_scheduler *scheduler, const hx_request *request, uint64_t *id_out);
/* Ends a request with HX_CANCELLED after the current step, unless it has ended. Never waits. */
void hx_scheduler_cancel(hx_scheduler *scheduler, uint64_t id);

#endif
