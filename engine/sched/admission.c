/* Shares device memory among requests, the oldest first. When it runs short, sequences that stream give up more of
 * their blocks, and then the youngest is preempted. Nothing here waits for the store's room: a request that lacks some
 * sits out, and asks again. */
#include "base/clock.h"
#include "engine/sched/batch.h"

#include <string.h>

enum { STARVE_MS = 20 };                       /* room that writes behind hold comes back sooner than this */
enum { SPILL_MS = HX_WRITE_STALL_MS * 3 / 2 }; /* and than this even from a disk that has stalled */

static int64_t store_timeout(const hx_batch *batch)
{
    return batch->options.store_timeout_ms;
}

/* Of this process's shard, which stands for the others'. */
static const hx_chain *chain_of(const hx_sched_job *job)
{
    return hx_sequence_chain(job->sequence.own.sequence);
}

/* Whether they want the same room, after `short_job` found none. */
static bool competes(const hx_sched_job *short_job, const hx_sched_job *other)
{
    const hx_chain *own = chain_of(short_job), *others = chain_of(other);
    return (!short_job->at_quota && !hx_chain_has_own_devices(own) && !hx_chain_has_own_devices(others)) ||
           !strcmp(hx_chain_spec(own)->tenant, hx_chain_spec(others)->tenant);
}

static bool has_competitor(const hx_batch *batch, const hx_sched_job *job)
{
    HX_LIST_EACH (link, &batch->jobs)
        if (HX_JOB_OF(link) != job && hx_sched_job_holds_memory(HX_JOB_OF(link)) && competes(job, HX_JOB_OF(link)))
            return true;
    return false;
}

/* Whether another job is about to compute, or load from a pool, the next block that this one lacks. */
static bool follows_another(const hx_batch *batch, const hx_sched_job *job)
{
    const hx_chain *chain = chain_of(job);
    size_t coming = 0;
    HX_LIST_EACH (link, &batch->jobs) {
        const hx_sched_job *other = HX_JOB_OF(link);
        if (!hx_sched_job_holds_memory(other) || other->done >= other->request.prompt_tokens)
            continue;
        size_t common = hx_chain_common_blocks(chain, chain_of(other));
        if (hx_sequence_keyed_blocks(other->sequence.own.sequence) < common)
            coming = HX_MAX(coming, common);
    }
    return coming && hx_chain_lookup(chain).blocks < coming;
}

/* Starts the clock if it is not running. */
static bool has_waited(int64_t *since_ns, int64_t ms)
{
    if (!*since_ns)
        *since_ns = hx_now_ns();
    return hx_ms_since(*since_ns) >= (double)ms;
}

static bool awaits_room(hx_sched_job *job, int64_t most_ms)
{
    return job->sequence.expects_room && !has_waited(&job->room_since_ns, most_ms);
}

/* HX_TIMEOUT if blocks are on their way down, and HX_BUSY if none can go. */
static hx_status offload_from_a_streamed_job(hx_batch *batch, const hx_sched_job *short_job)
{
    HX_LIST_EACH (link, &batch->jobs) {
        hx_sched_job *job = HX_JOB_OF(link);
        if (!hx_sched_job_holds_memory(job) || !competes(short_job, job) || !job->sequence.streaming)
            continue;
        hx_status status = hx_dist_sequence_offload(&job->sequence, 1);
        if (status == HX_OK || status == HX_TIMEOUT)
            return status;
    }
    return HX_BUSY;
}

/* With all the room that its tokens need, so that it cannot push an older job out; or if it has no competitor, with
 * what it gets. */
static hx_status start(hx_batch *batch, hx_sched_job *job)
{
    hx_status status = hx_dist_sequence_load(&job->sequence);
    if (status == HX_BUSY && !has_competitor(batch, job) && awaits_room(job, SPILL_MS))
        status = HX_TIMEOUT; /* rather than stream a prefix that is about to fit */
    if (status == HX_OK)
        status = hx_dist_sequence_reserve(&job->sequence, job->length);
    job->at_quota = job->sequence.at_quota;
    if ((status == HX_BUSY || status == HX_NO_SPACE) && !has_competitor(batch, job))
        status = HX_OK;
    if (status != HX_OK) {
        hx_dist_sequence_preempt(&job->sequence);
        return status;
    }
    batch->admitted++;
    job->state = HX_JOB_LOADING;
    job->load_due_ns = hx_deadline_in_ms(store_timeout(batch));
    job->retry_ns = job->room_since_ns = job->offload_since_ns = 0;
    job->may_overlap_load = !batch->channel.world; /* one late process would hold up the others' step */
    hx_sched_job_resume(job);
    return HX_OK;
}

static void check_load(hx_batch *batch, hx_sched_job *job)
{
    uint32_t before = job->sequence.loaded_layers;
    hx_status status = hx_dist_sequence_poll(&job->sequence);
    if (job->sequence.loaded_layers > before)
        job->load_due_ns = hx_deadline_in_ms(store_timeout(batch));
    if (status == HX_BUSY && hx_now_ns() < job->load_due_ns)
        return;
    if (status == HX_OK)
        job->state = HX_JOB_RUNNING;
    else if ((status = hx_sched_job_rewind(job)) != HX_OK)
        hx_sched_job_end(job, status);
}

/* Moves a few blocks between the whole context and the shards, so that the others get a step in between. After a wait
 * that came to nothing they get most of the time. True once the reshard is over. */
static bool advance_reshard(hx_batch *batch, hx_sched_job *job)
{
    enum { BACKOFF_PER_WAIT = 4 };
    if (!job->sequence.resharding.whole)
        return true;
    hx_status status = hx_dist_sequence_reshard_some(&job->sequence, job->read_wait_ms);
    if (status != HX_TIMEOUT)
        job->load_due_ns = 0;
    else if (!job->load_due_ns)
        job->load_due_ns = hx_deadline_in_ms(store_timeout(batch));
    else if (hx_now_ns() >= job->load_due_ns)
        hx_dist_sequence_end_reshard(&job->sequence);
    job->backoff_until_ns = status == HX_TIMEOUT ? hx_deadline_in_ms(BACKOFF_PER_WAIT * job->read_wait_ms) : 0;
    return !job->sequence.resharding.whole;
}

static void try_start(hx_batch *batch, hx_sched_job *job)
{
    hx_status status = hx_dist_sequence_announce(&job->sequence);
    if (status != HX_OK) {
        hx_sched_job_end(job, status);
        return;
    }
    if (!advance_reshard(batch, job))
        return;
    status = start(batch, job);
    if (status == HX_BUSY)
        status = offload_from_a_streamed_job(batch, job);
    if (job->state != HX_JOB_WAITING)
        return;
    if (status == HX_OK || status == HX_TIMEOUT)
        job->retry_ns = hx_deadline_in_ms(status == HX_OK ? 0 : STARVE_MS);
    else if (status == HX_BUSY || status == HX_NO_SPACE) /* the latter starts once its competitors have left */
        job->retry_ns = hx_deadline_in_ms(HX_RETRY_MS);
    else
        hx_sched_job_end(job, status);
}

static bool is_behind(const hx_sched_job *job, const hx_sched_job *const *stuck, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (competes(stuck[i], job))
            return true;
    return false;
}

void hx_batch_admit(hx_batch *batch)
{
    /* Jobs that found no room, at most one a tenant. Their younger competitors wait too, or a large one would never
     * start.
     */
    const hx_sched_job *stuck[HX_MAX_TENANTS + 1];
    size_t count = 0;
    HX_LIST_EACH (link, &batch->jobs) {
        hx_sched_job *job = HX_JOB_OF(link);
        if (hx_now_ns() < job->backoff_until_ns)
            continue;
        if (job->state == HX_JOB_GATHERING && advance_reshard(batch, job))
            hx_sched_job_end(job, HX_OK);
        if (job->state == HX_JOB_WAITING && batch->admitted < batch->max_running && !is_behind(job, stuck, count)) {
            if (batch->has_new_room || hx_now_ns() >= job->retry_ns)
                job->retry_ns = 0;
            if (!job->retry_ns && !follows_another(batch, job))
                try_start(batch, job);
            if (job->retry_ns && count < HX_COUNT(stuck))
                stuck[count++] = job;
        }
        if (job->state == HX_JOB_LOADING)
            check_load(batch, job);
    }
    batch->has_new_room = false;
}

/* It comes after `starved` in the list, so it is in no step yet, or it is that job. */
static void preempt_youngest(hx_batch *batch, hx_sched_job *starved)
{
    hx_sched_job *job = HX_JOB_OF(batch->jobs.prev);
    while (job != starved &&
           !(hx_sched_job_holds_memory(job) && job->state != HX_JOB_GATHERING && competes(starved, job)))
        job = HX_JOB_OF(job->link.prev);
    hx_dist_sequence_preempt(&job->sequence);
    job->state = HX_JOB_WAITING;
    batch->admitted--;
    job->at_quota = starved->at_quota;
    job->retry_ns = hx_deadline_in_ms(HX_RETRY_MS);
    batch->counters.preemptions++;
}

static hx_status starve(hx_batch *batch, hx_sched_job *job)
{
    if (!has_waited(&job->starved_since_ns, STARVE_MS))
        return HX_BUSY;
    job->at_quota = job->sequence.at_quota;
    hx_status status = offload_from_a_streamed_job(batch, job);
    if (status == HX_TIMEOUT && !has_waited(&job->starved_since_ns, SPILL_MS))
        return HX_BUSY;
    job->starved_since_ns = 0;
    if (status != HX_OK)
        preempt_youngest(batch, job);
    return HX_BUSY;
}

static bool holds_another_up(const hx_batch *batch, const hx_sched_job *job)
{
    HX_LIST_EACH (link, &batch->jobs) {
        const hx_sched_job *other = HX_JOB_OF(link);
        if (other != job && (other->state == HX_JOB_WAITING || other->starved_since_ns) && competes(other, job))
            return true;
    }
    return false;
}

/* Its blocks have not moved down yet. It fails in the end, but as a request that may be sent again. A stalled disk may
 * recover, so it waits for that while nobody else needs its room. */
static hx_status await_offload(const hx_batch *batch, hx_sched_job *job, hx_status status)
{
    bool may_wait = status == HX_TIMEOUT || (status == HX_IO && !holds_another_up(batch, job));
    if (has_waited(&job->offload_since_ns, may_wait ? store_timeout(batch) : SPILL_MS))
        hx_sched_job_end(job, HX_BUSY);
    else if (status != HX_TIMEOUT)
        job->retry_ns = hx_deadline_in_ms(HX_RETRY_MS);
    return HX_BUSY;
}

hx_status hx_batch_make_room(hx_batch *batch, hx_sched_job *job, hx_step_item *item)
{
    bool alone = batch->admitted == 1;
    for (;;) {
        hx_status status = hx_dist_sequence_reserve(&job->sequence, item->tokens.first + item->tokens.count);
        if (status != HX_BUSY && status != HX_NO_SPACE) {
            job->starved_since_ns = job->room_since_ns = job->offload_since_ns = 0;
            return status;
        }
        if (job->state == HX_JOB_LOADING) {
            job->may_overlap_load = false;
            return HX_BUSY;
        }
        if (status == HX_BUSY && !alone && !job->sequence.streaming)
            return starve(batch, job);
        if (status == HX_BUSY && alone && !job->offload_since_ns && awaits_room(job, store_timeout(batch)))
            return HX_BUSY;
        status = hx_dist_sequence_offload(&job->sequence, hx_div_up(item->tokens.count, HX_KERNEL_BLOCK_TOKENS));
        if (status == HX_TIMEOUT || status == HX_IO || status == HX_UNAVAILABLE)
            return await_offload(batch, job, status);
        job->offload_since_ns = 0;
        if (status == HX_BUSY && item->tokens.count > 1) {
            *item = hx_sched_job_next_item(job, item->tokens.count / 2);
        } else if (status == HX_BUSY && !alone) {
            return starve(batch, job);
        } else if (status != HX_OK) {
            hx_sched_job_end(job, status);
            return status;
        }
    }
}
