#include "base/worker.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/thread.h"

#include <stdlib.h>

struct hx_worker {
    pthread_t thread;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    hx_link jobs;
    size_t unfinished;
    bool closing;
};

static void *run_jobs(void *argument)
{
    hx_worker *worker = argument;
    pthread_mutex_lock(&worker->mutex);
    while (!worker->closing) {
        if (hx_list_empty(&worker->jobs)) {
            pthread_cond_wait(&worker->changed, &worker->mutex);
            continue;
        }
        hx_job *job = HX_CONTAINER(worker->jobs.next, hx_job, link);
        hx_list_remove(&job->link);
        pthread_mutex_unlock(&worker->mutex);
        job->run(job);
        pthread_mutex_lock(&worker->mutex);
        worker->unfinished--;
        pthread_cond_broadcast(&worker->changed);
    }
    pthread_mutex_unlock(&worker->mutex);
    return NULL;
}

hx_status hx_worker_open(hx_worker **worker_out)
{
    hx_worker *worker = malloc(sizeof *worker);
    if (!worker)
        return HX_OUT_OF_MEMORY();
    *worker = (hx_worker){.mutex = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    hx_list_init(&worker->jobs);
    if (hx_thread_start("worker", run_jobs, worker, &worker->thread) != HX_OK) {
        free(worker);
        return HX_FAIL(HX_NO_MEMORY, "cannot start a thread");
    }
    *worker_out = worker;
    return HX_OK;
}

void hx_worker_post(hx_worker *worker, hx_job *job)
{
    pthread_mutex_lock(&worker->mutex);
    hx_list_insert_before(&worker->jobs, &job->link);
    worker->unfinished++;
    pthread_cond_broadcast(&worker->changed);
    pthread_mutex_unlock(&worker->mutex);
}

bool hx_worker_finish(hx_worker *worker, int64_t deadline_ns)
{
    pthread_mutex_lock(&worker->mutex);
    while (worker->unfinished && hx_wait_until(&worker->changed, &worker->mutex, deadline_ns))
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
        pthread_detach(worker->thread);
        return false;
    }
    pthread_mutex_lock(&worker->mutex);
    worker->closing = true;
    pthread_cond_broadcast(&worker->changed);
    pthread_mutex_unlock(&worker->mutex);
    pthread_join(worker->thread, NULL);
    free(worker);
    return true;
}
