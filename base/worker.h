/* A thread that runs jobs in order, or a pool of threads that start them in order, for what must stay off the caller's
 * thread. Any thread. */
#ifndef HX_BASE_WORKER_H
#define HX_BASE_WORKER_H

#include "base/list.h"
#include "base/time_slice.h"
#include "helixkv/status.h"

#include <stdint.h>

typedef struct hx_worker hx_worker;

/* The start of the caller's own struct, which `run` may free. */
typedef struct hx_job {
    hx_link link;
    void (*run)(struct hx_job *job);
} hx_job;

hx_status hx_worker_open(hx_worker **worker_out);
/* `name` is as in base/thread.h. */
hx_status hx_worker_open_pool(const char *name, size_t threads, hx_time_slice slice, hx_worker **worker_out);
/* A thread that it must wake starts once the caller holds no hx_lock. */
void hx_worker_post(hx_worker *worker, hx_job *job);
/* Whether every job ended before the deadline. */
bool hx_worker_finish(hx_worker *worker, int64_t deadline_ns);
/* Finishes first. If that returns false, so does this, and the threads are left to their jobs. NULL is ignored. */
bool hx_worker_close(hx_worker *worker, int64_t deadline_ns);

#endif
