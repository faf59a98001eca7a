/* The requests that the scheduler has taken in, and the steps that it runs for them. One thread. */
#ifndef HX_ENGINE_SCHED_BATCH_H
#define HX_ENGINE_SCHED_BATCH_H

#include "base/log.h"
#include "engine/sched/job.h"
#include "engine/sched/scheduler.h"

enum { HX_RETRY_MS = 250 }; /* for room that something other than a request held */

typedef struct hx_batch_counters {
    hx_counter running_requests, waiting_requests, refused_requests, cancelled_requests;
    hx_counter steps, cached_tokens, computed_tokens, recomputed_tokens, generated_tokens, preemptions;
    hx_histogram first_token_seconds, step_seconds;
} hx_batch_counters;

typedef struct hx_batch {
    hx_scheduler_options options; /* with their defaults filled in */
    hx_control_channel channel;
    uint32_t max_running, prefill_chunk;
    hx_link jobs;           /* the oldest first */
    size_t admitted;        /* of them, that hold device memory */
    bool has_new_room;      /* a job has left since the last admission */
    atomic_bool has_wakeup; /* a request has come or been cancelled */
    hx_step_item *items;    /* [max_running], and their jobs: */
    hx_sched_job **item_jobs;
    hx_sampler *sampler;
    hx_sampler_request *sampler_requests; /* [max_running] */
    hx_progress progress;
    hx_batch_counters counters;
} hx_batch;

/* admission.c: who holds device memory. */

/* Starts the waiting jobs that fit, in order, and sees which loads are over. */
void hx_batch_admit(hx_batch *batch);
/* Reserves the blocks for a job's item, which it may shorten. HX_BUSY: the job sits this step out, or has ended. */
hx_status hx_batch_make_room(hx_batch *batch, hx_sched_job *job, hx_step_item *item);

/* batch.c. False if no job was ready. Jobs that end stay in the list. */
bool hx_batch_step(hx_batch *batch);

#define HX_JOB_OF(at) HX_CONTAINER(at, hx_sched_job, link)

#endif
