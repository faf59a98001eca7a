/* The scheduler's thread, and the hand-over of requests to it. */
#include "base/clock.h"
#include "base/thread.h"
#include "base/time_slice.h"
#include "engine/sched/batch.h"

#include <stdlib.h>

enum { DEFAULT_STORE_TIMEOUT_MS = 30000, POLL_MS = 1 };

struct hx_scheduler {
    hx_batch batch;
    hx_metrics metrics;
    pthread_t thread;
    /* Guards what follows, and the links of the batch's list, which only the thread changes. */
    pthread_mutex_t mutex;
    pthread_cond_t wakeup;
    hx_link arrivals;
    size_t requests; /* that have not ended */
    uint64_t last_id;
    bool stopping;
};

#define ADD(field, type, help) hx_metrics_add(metrics, group, #field, type, &counters->field, help)

static void register_metrics(hx_metrics *metrics, const hx_batch_counters *counters)
{
    hx_metric_group group = {"engine", NULL};
    ADD(running_requests, HX_GAUGE, "Requests that hold device memory.");
    ADD(waiting_requests, HX_GAUGE, "Requests that are queued or parked.");
    ADD(refused_requests, HX_COUNTER, "Requests that found the queue full.");
    ADD(cancelled_requests, HX_COUNTER, "Requests that were cancelled.");
    ADD(steps, HX_COUNTER, "Steps of the forward pass.");
    ADD(cached_tokens, HX_COUNTER, "Prompt tokens that came from the cache.");
    ADD(computed_tokens, HX_COUNTER, "Tokens that went through the model.");
    ADD(recomputed_tokens, HX_COUNTER, "Tokens that a request computed again, because no tier had kept them.");
    ADD(generated_tokens, HX_COUNTER, "Tokens that were generated.");
    hx_metrics_add(metrics, group, "parked_sequences", HX_COUNTER, &counters->preemptions,
                   "Times that a running request was moved down the tiers to make room.");
    hx_metrics_add_histogram(metrics, group, "first_token_seconds", &counters->first_token_seconds,
                             "Time from a request to its first token.");
    hx_metrics_add_histogram(metrics, group, "step_seconds", &counters->step_seconds, "Time of one step.");
}

/* Sleeps if there is nothing to do, and takes in new requests. False once the scheduler is closing. */
static bool take_arrivals(hx_scheduler *scheduler, bool idle)
{
    hx_batch *batch = &scheduler->batch;
    pthread_mutex_lock(&scheduler->mutex);
    /* Loads and freed room wake nobody. */
    if (idle && !batch->has_wakeup && !hx_list_empty(&batch->jobs))
        hx_wait_until(&scheduler->wakeup, &scheduler->mutex, hx_deadline_in_ms(POLL_MS));
    while (!batch->has_wakeup && hx_list_empty(&batch->jobs))
        pthread_cond_wait(&scheduler->wakeup, &scheduler->mutex);
    batch->has_wakeup = false;
    if (hx_list_empty(&batch->jobs))
        batch->progress = hx_progress_start("prefill", "tokens");
    HX_LIST_EACH (link, &scheduler->arrivals) {
        hx_list_remove(link);
        hx_list_insert_before(&batch->jobs, link);
    }
    bool stopping = scheduler->stopping;
    pthread_mutex_unlock(&scheduler->mutex);
    return !stopping;
}

static void retire(hx_scheduler *scheduler, bool all)
{
    hx_batch *batch = &scheduler->batch;
    hx_link ended;
    hx_list_init(&ended);
    size_t admitted = 0;
    pthread_mutex_lock(&scheduler->mutex);
    HX_LIST_EACH (link, &batch->jobs) {
        hx_sched_job *job = HX_JOB_OF(link);
        if (job->state != HX_JOB_ENDED && (all || job->cancelled)) {
            hx_sched_job_end(job, HX_FAIL(HX_CANCELLED, all ? "the engine is stopping" : "the request was cancelled"));
            batch->counters.cancelled_requests++;
        }
        admitted += hx_sched_job_holds_memory(job);
        if (job->state != HX_JOB_ENDED)
            continue;
        hx_list_remove(link);
        hx_list_insert_before(&ended, link);
        scheduler->requests--;
        batch->has_new_room = true;
    }
    batch->counters.running_requests = batch->admitted = admitted;
    batch->counters.waiting_requests = scheduler->requests - admitted;
    pthread_mutex_unlock(&scheduler->mutex);
    HX_LIST_EACH (link, &ended)
        hx_sched_job_report(HX_JOB_OF(link));
}

static void *serve(void *argument)
{
    hx_scheduler *scheduler = argument;
    hx_time_slice_set(HX_SLICE_SHORT_US); /* CPU ranks spin on every core while they wait for the next step */
    for (bool idle = false; take_arrivals(scheduler, idle);) {
        retire(scheduler, false);
        hx_batch_admit(&scheduler->batch);
        idle = !hx_batch_step(&scheduler->batch);
        retire(scheduler, false);
    }
    retire(scheduler, true);
    return NULL;
}

static void destroy(hx_scheduler *scheduler)
{
    pthread_cond_destroy(&scheduler->wakeup);
    pthread_mutex_destroy(&scheduler->mutex);
    hx_control_channel_close(&scheduler->batch.channel);
    hx_sampler_close(scheduler->batch.sampler);
    free(scheduler->batch.sampler_requests);
    free(scheduler->batch.items);
    free(scheduler->batch.item_jobs);
    free(scheduler);
}

hx_status hx_scheduler_open(const hx_scheduler_options *options, hx_scheduler **scheduler_out)
{
    const hx_forward_options *forward = hx_forward_get_options(options->forward);
    assert(forward->max_rows >= forward->max_sequences);
    hx_scheduler *scheduler = calloc(1, sizeof *scheduler);
    if (!scheduler)
        return HX_OUT_OF_MEMORY();
    hx_batch *batch = &scheduler->batch;
    batch->options = *options;
    hx_control_channel_open(options->forward, &batch->channel);
    batch->max_running = forward->max_sequences;
    batch->prefill_chunk = forward->max_rows - (forward->max_sequences - 1);
    if (!options->store_timeout_ms)
        batch->options.store_timeout_ms = DEFAULT_STORE_TIMEOUT_MS;
    batch->items = calloc(forward->max_sequences, sizeof(hx_step_item));
    batch->item_jobs = calloc(forward->max_sequences, sizeof(hx_sched_job *));
    batch->sampler_requests = calloc(forward->max_sequences, sizeof(hx_sampler_request));
    hx_list_init(&batch->jobs);
    hx_list_init(&scheduler->arrivals);
    pthread_mutex_init(&scheduler->mutex, NULL);
    pthread_cond_init(&scheduler->wakeup, NULL);
    register_metrics(&scheduler->metrics, &batch->counters);
    hx_status status = batch->items && batch->item_jobs && batch->sampler_requests ? HX_OK : HX_OUT_OF_MEMORY();
    if (status == HX_OK)
        status = hx_sampler_open(forward->weights->gpu, forward->config->vocab, batch->max_running, &batch->sampler);
    if (status == HX_OK)
        status = hx_thread_start("scheduler", serve, scheduler, &scheduler->thread);
    if (status != HX_OK) {
        destroy(scheduler);
        return status;
    }
    *scheduler_out = scheduler;
    return HX_OK;
}

/* With the mutex, which it unlocks. */
static void wake_scheduler(hx_scheduler *scheduler)
{
    scheduler->batch.has_wakeup = true;
    pthread_cond_signal(&scheduler->wakeup);
    pthread_mutex_unlock(&scheduler->mutex);
}

void hx_scheduler_close(hx_scheduler *scheduler)
{
    if (!scheduler)
        return;
    pthread_mutex_lock(&scheduler->mutex);
    scheduler->stopping = true;
    wake_scheduler(scheduler);
    pthread_join(scheduler->thread, NULL);
    destroy(scheduler);
}

const hx_metrics *hx_scheduler_metrics(const hx_scheduler *scheduler)
{
    return &scheduler->metrics;
}

static hx_status check_place(hx_scheduler *scheduler)
{
    hx_batch *batch = &scheduler->batch;
    if (scheduler->stopping)
        return HX_FAIL(HX_UNAVAILABLE, "the engine is stopping");
    if (scheduler->requests < (size_t)batch->max_running + batch->options.max_waiting)
        return HX_OK;
    batch->counters.refused_requests++;
    return HX_FAIL(HX_BUSY, "busy: the engine has %zu requests already; try again, or raise --max-queue",
                   scheduler->requests);
}

hx_status hx_scheduler_submit(hx_scheduler *scheduler, const hx_request *request, uint64_t *id_out)
{
    hx_batch *batch = &scheduler->batch;
    hx_sched_job *job;
    HX_TRY(hx_sched_job_create(&batch->channel, batch->options.store, request, &job));
    pthread_mutex_lock(&scheduler->mutex);
    hx_status status = check_place(scheduler);
    if (status != HX_OK) {
        pthread_mutex_unlock(&scheduler->mutex);
        hx_sched_job_free(job);
        return status;
    }
    job->id = ++scheduler->last_id;
    if (id_out)
        *id_out = job->id;
    scheduler->requests++;
    batch->counters.waiting_requests++;
    hx_list_insert_before(&scheduler->arrivals, &job->link);
    wake_scheduler(scheduler);
    return HX_OK;
}

static void mark_cancelled(const hx_link *jobs, uint64_t id)
{
    HX_LIST_EACH (link, jobs)
        HX_JOB_OF(link)->cancelled |= HX_JOB_OF(link)->id == id;
}

void hx_scheduler_cancel(hx_scheduler *scheduler, uint64_t id)
{
    pthread_mutex_lock(&scheduler->mutex);
    mark_cancelled(&scheduler->arrivals, id);
    mark_cancelled(&scheduler->batch.jobs, id);
    wake_scheduler(scheduler);
}
