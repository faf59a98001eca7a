/* What copier.c and direct_read.c share. */
#ifndef HX_GPU_IPC_PRIVATE_H
#define HX_GPU_IPC_PRIVATE_H

#include "base/error.h"
#include "base/wait_queue.h"
#include "base/worker.h"
#include "gpu/ipc/copier.h"

typedef struct slot_pool {
    char *memory;
    uint32_t count;
    uint32_t taken;  /* a bit for each */
    hx_link waiters; /* in order of arrival */
} slot_pool;

/* The streams of one direction. */
typedef struct lane {
    hx_long_lock lock; /* held to queue a batch */
    hx_stream *dma, *kernels;
    hx_event *handover;
} lane;

struct hx_copier {
    hx_gpu *gpu;
    const hx_pinner *pinner;
    hx_copier_counters *counters;
    lane loads, saves;
    struct direct_reader *reader; /* NULL without GPUDirect Storage */
    atomic_bool failed;

    hx_lock lock; /* guards the rest, and the jobs' states */
    slot_pool staging, bounce;
    hx_wait_queue slot_freed;
};

typedef enum job_state {
    JOB_READING,   /* a drive writes to its staging, and nothing has touched the pages */
    JOB_ABANDONED, /* nobody will finish it, so its end frees it */
    JOB_QUEUED,
    JOB_DONE
} job_state;

/* Those of both kinds begin with this, and are one allocation. */
struct hx_row_job {
    hx_copier *copier;
    lane *lane;
    hx_row_move move;
    uint32_t staging_slots, bounce_slots; /* a bit for each */
    _Atomic job_state state;
    hx_wait_queue ended;
    hx_error result;
    bool gpu_failed;
};

/* Sets `move.packed` to a place for the move's rows. */
hx_status hx_row_job_take_staging(hx_row_job *job, int64_t deadline_ns);
/* Frees its slots, and ends it with this thread's error. It may be gone on return. */
void hx_row_job_end(hx_row_job *job, hx_status status);
/* The same for a result from the GPU. */
void hx_row_job_end_on_gpu(hx_row_job *job, hx_status status);

/* Leaves the copier without a reader if it cannot have one. */
void hx_direct_reader_open(hx_copier *copier);
/* As hx_copier_close. */
bool hx_direct_reader_close(hx_copier *copier);

#endif
