#include "base/worker.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/thread.h"
#include "base/wakeup.h"

#include <stdlib.h>

typedef struct idle_member {
    struct idle_member *next;
    hx_wakeup wakeup;
} idle_member;

struct hx_worker {
    pthread_mutex_t mutex;
    pthread_cond_t finished;
    idle_member *idle; /* the latest first, whose cache is the warmest */
    hx_link jobs;
    size_t unfinished;
    bool closing;
    hx_time_slice slice;
    size_t thread_count;
    pthread_t threads[];
};

/* Lets go of the mutex meanwhile. */
static void await_job(hx_worker *worker)
{
    idle_member self = {.next = worker->idle};
    hx_wakeup_init(&self.wakeup);
    worker->idle = &self;
    pthread_mutex_unlock(&worker->mutex);
    hx_wakeup_await(&self.wakeup, INT64_MAX);
    pthread_mutex_lock(&worker->mutex);
}

/* With the mutex. NULL if none is idle; otherwise the caller must wake it. */
static idle_member *take_idle(hx_worker *worker)
{
    idle_member *idle = worker->idle;
    worker->idle = idle ? idle->next : NULL;
    return idle;
}

static void *run_jobs(void *argument)
{
    hx_worker *worker = argument;
    hx_time_slice_set(worker->slice);
    pthread_mutex_lock(&worker->mutex);
    while (!worker->closing) {
        if (hx_list_empty(&worker->jobs)) {
            await_job(worker);
            continue;
        }
        hx_job *job = HX_CONTAINER(worker->jobs.next, hx_job, link);
        hx_list_remove(&job->link);
        pthread_mutex_unlock(&worker->mutex);
        job->run(job);
        pthread_mutex_lock(&worker->mutex);
        if (--worker->unfinished == 0)
            pthread_cond_broadcast(&worker->finished);
    }
    pthread_mutex_unlock(&worker->mutex);
    return NULL;
}

hx_status hx_worker_open_pool(const char *name, size_t threads, hx_time_slice slice, hx_worker **worker_out)
{
    hx_worker *worker = malloc(sizeof *worker + threads * sizeof(pthread_t));
    if (!worker)
        return HX_OUT_OF_MEMORY();
    *worker = (hx_worker){.mutex = PTHREAD_MUTEX_INITIALIZER, .finished = PTHREAD_COND_INITIALIZER, .slice = slice};
    hx_list_init(&worker->jobs);
    for (; worker->thread_count < threads; worker->thread_count++) {
        if (hx_thread_start(name, run_jobs, worker, &worker->threads[worker->thread_count]) != HX_OK) {
            hx_worker_close(worker, INT64_MAX);
            return HX_FAIL(HX_NO_MEMORY, "cannot start a thread");
        }
    }
    *worker_out = worker;
    return HX_OK;
}

hx_status hx_worker_open(hx_worker **worker_out)
{
    return hx_worker_open_pool("worker", 1, HX_SLICE_UNSET, worker_out);
}

void hx_worker_post(hx_worker *worker, hx_job *job)
{
    pthread_mutex_lock(&worker->mutex);
    hx_list_insert_before(&worker->jobs, &job->link);
    worker->unfinished++;
    idle_member *idle = take_idle(worker);
    pthread_mutex_unlock(&worker->mutex);
    if (idle)
        hx_wakeup_send(&idle->wakeup);
}

bool hx_worker_finish(hx_worker *worker, int64_t deadline_ns)
{
    hx_wakeups_flush();
    pthread_mutex_lock(&worker->mutex);
    while (worker->unfinished && hx_wait_until(&worker->finished, &worker->mutex, deadline_ns))
        continue;
    bool finished = !worker->unfinished;
    pthread_mutex_unlock(&worker->mutex);
    return finished;
}

bool hx_worker_close(hx_worker *worker, int64_t deadline_ns)
{
    if (!worker)
        return true;
    if (!hx_worker_finish(worker, deadline_ns)) {
        for (size_t i = 0; i < worker->thread_count; i++)
            pthread_detach(worker->threads[i]);
        return false;
    }
    pthread_mutex_lock(&worker->mutex);
    worker->closing = true;
    for (idle_member *idle; (idle = take_idle(worker));)
        hx_wakeup_send(&idle->wakeup);
    pthread_mutex_unlock(&worker->mutex);
    hx_wakeups_flush();
    for (size_t i = 0; i < worker->thread_count; i++)
        pthread_join(worker->threads[i], NULL);
    free(worker);
    return true;
}
