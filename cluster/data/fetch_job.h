/* One thread's part of a fetch: some blocks of one shard, or the opaque blocks that one member is asked for first. It
 * goes from member to member until it has them all, or nobody has the next. A job borrows nothing of its chain, and
 * belongs to one thread at a time. */
#ifndef HX_CLUSTER_DATA_FETCH_JOB_H
#define HX_CLUSTER_DATA_FETCH_JOB_H

#include "cluster/data/holders.h"

typedef struct hx_fetch_job {
    hx_link link;
    hx_member_read read;
    uint32_t missing_slot; /* after the run: the first that it has not filled, or UINT32_MAX */
    hx_error failure;      /* of a member that may have had more */
} hx_fetch_job;

/* Adds the jobs for `blocks` to a list, also if it then fails. Those are within one shard, unless they are opaque, and
 * the first goes to slot 0. `read` has all but the shard and the blocks. `holders` may be NULL. */
hx_status hx_fetch_jobs_make(const hx_member_read *read, const hx_chain *chain, hx_range blocks,
                             const hx_holders *holders, hx_link *jobs);
/* On a thread that may wait. */
void hx_fetch_job_run(hx_fetch_job *job);
void hx_fetch_job_free(hx_fetch_job *job);

#endif
