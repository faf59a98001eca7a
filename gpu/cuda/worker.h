/* A thread that runs jobs in order, for what may block and so must stay off the caller's thread. Any thread. */
#ifndef HX_GPU_CUDA_WORKER_H
#define HX_GPU_CUDA_WORKER_H

#include "base/list.h"
#include "helixkv/status.h"

#include <stdint.h>

typedef struct hx_cuda_worker hx_cuda_worker;

/* The start of the caller's own struct, which `run` may free. */
typedef struct hx_cuda_job {
    hx_link link;
    void (*run)(struct hx_cuda_job *job);
} hx_cuda_job;

hx_status hx_cuda_worker_open(hx_cuda_worker **worker_out);
void hx_cuda_worker_post(hx_cuda_worker *worker, hx_cuda_job *job);
/* Whether every job ended before the deadline. */
bool hx_cuda_worker_finish(hx_cuda_worker *worker, int64_t deadline_ns);
/* Finishes first. If that returns false, so does this, and the thread is left to its job. NULL is ignored. */
bool hx_cuda_worker_close(hx_cuda_worker *worker, int64_t deadline_ns);

#endif
