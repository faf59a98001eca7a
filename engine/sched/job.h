/* One request's progress through the scheduler. All but its creation is for the scheduler's thread. */
#ifndef HX_ENGINE_SCHED_JOB_H
#define HX_ENGINE_SCHED_JOB_H

#include "base/list.h"
#include "engine/dist/dist_sequence.h"
#include "engine/sample/sampler.h"
#include "engine/sched/request.h"

#include <stdatomic.h>

typedef enum hx_sched_job_state {
    HX_JOB_WAITING, /* new or preempted: it holds no device memory */
    HX_JOB_LOADING,
    HX_JOB_RUNNING,
    HX_JOB_GATHERING, /* it has finished, and its shards are being copied into the whole context */
    HX_JOB_ENDED
} hx_sched_job_state;

typedef struct hx_sched_job {
    hx_link link;
    uint64_t id;
    atomic_bool cancelled;
    hx_sched_job_state state;
    const hx_model_config *config;
    hx_request request; /* without its borrowed pointers */
    size_t kv_tokens;   /* the most that it will hold */
    hx_dist_sequence sequence;
    hx_matcher *matcher; /* NULL without a constraint */
    size_t length;       /* its tokens so far */
    size_t done;         /* of those, with K and V */
    size_t most_done;    /* ever: what it computes before this is computed again */
    int64_t start_ns;
    int64_t load_due_ns;      /* when a load that gets no further is given up */
    bool may_overlap_load;    /* with its first step */
    int64_t starved_since_ns; /* 0 while it gets the room that it needs */
    int64_t room_since_ns;    /* when it began to wait for room that the store's loads and writes hold, or 0 */
    int64_t offload_since_ns; /* when it began to wait for its own blocks to move down, or 0 */
    int64_t read_wait_ms;     /* how long the scheduler's thread waits for one of its reads */
    int64_t backoff_until_ns; /* after such a wait for its reshard came to nothing */
    int64_t retry_ns;         /* after finding no room, it is passed over until then */
    bool at_quota;            /* that room was its tenant's, so only that tenant's jobs are in its way */
    int64_t dram_due_ns;      /* when a streamed job that finds DRAM all leased fails; 0 while it does not */
    uint32_t losses;          /* of cached blocks, since it last got further */
    size_t last_loss;
    hx_outcome outcome;
    hx_error result;
} hx_sched_job;

static inline bool hx_sched_job_holds_memory(const hx_sched_job *job)
{
    return job->state == HX_JOB_LOADING || job->state == HX_JOB_RUNNING || job->state == HX_JOB_GATHERING;
}

/* Any thread. */
hx_status hx_sched_job_create(hx_control_channel *channel, hx_store *store, const hx_request *request,
                              hx_sched_job **job_out);
void hx_sched_job_free(hx_sched_job *job);
/* Keeps this thread's error text. The first call counts. */
void hx_sched_job_end(hx_sched_job *job, hx_status status);
/* Frees an ended job, and then tells its owner. */
void hx_sched_job_report(hx_sched_job *job);

/* After a load or a rewind: goes on from what the sequence has. */
void hx_sched_job_resume(hx_sched_job *job);
/* Gives up the blocks that did not load. Fails if that keeps happening at the same place. */
hx_status hx_sched_job_rewind(hx_sched_job *job);
/* Its next tokens, at most `rows`, for a step. */
hx_step_item hx_sched_job_next_item(const hx_sched_job *job, size_t rows);
/* Whether its tokens come from the sampler. */
bool hx_sched_job_is_sampled(const hx_sched_job *job);
/* For an item that has its logits on the device. It works out the mask, so call it while the step runs. */
hx_sampler_request hx_sched_job_sampler_request(const hx_sched_job *job, const hx_step_item *item);
/* After a step that had that item: hands out its token, if it has one, which is the best unless `sampled` is given. It
 * may end. */
void hx_sched_job_advance(hx_sched_job *job, const hx_step_item *item, const hx_choice *sampled);

#endif
