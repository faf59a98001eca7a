/* One step: a token for every request that decodes, and a chunk of prefill for the oldest of the others. */
#include "engine/sched/batch.h"

#include "base/clock.h"

/* A step that overlaps a load waits for the disk, so only a request that is alone may try. */
static bool is_ready(const hx_batch *batch, const hx_sched_job *job)
{
    bool alone = batch->jobs.next == batch->jobs.prev;
    if (job->state == HX_JOB_RUNNING)
        return hx_now_ns() >= job->retry_ns;
    return job->state == HX_JOB_LOADING && alone && job->may_overlap_load && !job->sequence.streaming;
}

static size_t choose_items(hx_batch *batch)
{
    size_t count = 0, prefill_rows = batch->prefill_chunk;
    HX_LIST_EACH (link, &batch->jobs) {
        hx_sched_job *job = HX_JOB_OF(link);
        bool decodes = job->length - job->done == 1;
        if (!is_ready(batch, job) || (!decodes && !prefill_rows))
            continue;
        hx_step_item item = hx_sched_job_next_item(job, decodes ? 1 : prefill_rows);
        hx_status status = hx_batch_make_room(batch, job, &item);
        if (status != HX_OK && status != HX_BUSY)
            hx_sched_job_end(job, status);
        if (status != HX_OK)
            continue;
        prefill_rows -= decodes ? 0 : item.tokens.count;
        batch->items[count] = item;
        batch->item_jobs[count++] = job;
    }
    return count;
}

/* A streamed step has to wait for its reads. One that overlaps a load stops waiting when another request comes. */
static int64_t step_timeout_ms(const hx_batch *batch, size_t count)
{
    int64_t most = 0;
    for (size_t i = 0; i < count; i++) {
        const hx_sched_job *job = batch->item_jobs[i];
        most = HX_MAX(most, job->state == HX_JOB_LOADING ? batch->options.store_timeout_ms : job->read_wait_ms);
    }
    return HX_MIN(most, batch->options.store_timeout_ms);
}

/* It sits out until the read has ended. A disk that ends it is slow rather than hung, so the next step waits longer. */
static void await_late_read(const hx_batch *batch, hx_sched_job *job)
{
    job->state = HX_JOB_LOADING;
    job->may_overlap_load = false;
    job->load_due_ns = hx_deadline_in_ms(batch->options.store_timeout_ms);
    job->read_wait_ms *= 2;
}

/* The others lose only the step: it wrote nothing that they will not write again. */
static void recover(hx_batch *batch, size_t count, hx_status status)
{
    size_t failed = 0;
    while (failed < count && !batch->items[failed].lacks_blocks)
        failed++;
    for (size_t i = 0; failed == count && i < count; i++)
        hx_sched_job_end(batch->item_jobs[i], status);
    if (failed == count)
        return;
    hx_sched_job *job = batch->item_jobs[failed];
    if (status == HX_BUSY && !job->dram_due_ns)
        job->dram_due_ns = hx_deadline_in_ms(batch->options.store_timeout_ms);
    if (job->state == HX_JOB_LOADING)
        job->may_overlap_load = false;
    else if (status == HX_TIMEOUT && job->read_wait_ms < batch->options.store_timeout_ms)
        await_late_read(batch, job);
    else if (status == HX_BUSY && hx_now_ns() < job->dram_due_ns)
        job->retry_ns = hx_deadline_in_ms(HX_RETRY_MS);
    else if ((status != HX_CORRUPT && status != HX_TIMEOUT) || (status = hx_sched_job_rewind(job)) != HX_OK)
        hx_sched_job_end(job, status);
}

static bool is_sampled(const hx_sched_job *job, const hx_step_item *item)
{
    return item->output != HX_NO_OUTPUT && hx_sched_job_is_sampled(job);
}

static hx_status sample(void *context, hx_stream *stream, const hx_step_item *items, size_t count)
{
    hx_batch *batch = context;
    uint32_t sampled = 0;
    for (size_t i = 0; i < count; i++)
        if (is_sampled(batch->item_jobs[i], &items[i]))
            batch->sampler_requests[sampled++] = hx_sched_job_sampler_request(batch->item_jobs[i], &items[i]);
    return hx_sampler_queue(batch->sampler, stream, batch->sampler_requests, sampled);
}

static void advance(hx_batch *batch, hx_sched_job *job, const hx_step_item *item, const hx_choice *sampled)
{
    hx_batch_counters *counters = &batch->counters;
    size_t end = item->tokens.first + item->tokens.count, generated = job->outcome.generated_tokens;
    counters->computed_tokens += item->tokens.count;
    if (!job->most_done)
        counters->cached_tokens += job->outcome.cached_tokens;
    else if (job->most_done > item->tokens.first)
        counters->recomputed_tokens += HX_MIN(job->most_done, end) - item->tokens.first;
    if (batch->options.shows_progress && !generated) {
        hx_progress_update(&batch->progress, end, job->length);
        if (end == job->length)
            hx_progress_end(&batch->progress);
    }
    job->dram_due_ns = 0;
    hx_sched_job_advance(job, item, sampled);
    if (job->state == HX_JOB_ENDED && job->result.status == HX_OK && job->request.keeps_whole)
        hx_dist_sequence_start_gather(&job->sequence);
    if (job->sequence.resharding.whole) {
        job->state = HX_JOB_GATHERING;
        job->load_due_ns = 0;
    }
    counters->generated_tokens += job->outcome.generated_tokens - generated;
    if (job->outcome.generated_tokens && !generated)
        hx_histogram_observe(&counters->first_token_seconds, hx_now_ns() - job->start_ns);
}

bool hx_batch_step(hx_batch *batch)
{
    size_t count = choose_items(batch);
    if (!count)
        return false;
    int64_t start_ns = hx_now_ns();
    for (size_t i = 0; i < count; i++) {
        hx_dist_sequence_add_to_step(&batch->item_jobs[i]->sequence, &batch->items[i]);
        batch->items[i].interrupt = &batch->has_wakeup;
    }
    hx_forward_on_logits(batch->options.forward, sample, batch);
    hx_status status = hx_control_channel_step(&batch->channel, batch->items, count, step_timeout_ms(batch, count));
    if (status != HX_OK) {
        recover(batch, count, status);
        return true;
    }
    batch->counters.steps++;
    hx_histogram_observe(&batch->counters.step_seconds, hx_now_ns() - start_ns);
    const hx_choice *sampled = hx_sampler_choices(batch->sampler);
    for (size_t i = 0; i < count; i++) {
        hx_sched_job *job = batch->item_jobs[i];
        advance(batch, job, &batch->items[i], is_sampled(job, &batch->items[i]) ? sampled++ : NULL);
    }
    return true;
}
