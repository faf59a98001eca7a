#include "base/list.h"
#include "gpu/ipc/dma_list.h"
#include "gpu/ipc/private.h"

#include <stdlib.h>
#include <string.h>

enum { LARGEST_BATCH_SLOTS = HX_MAX_ROW_BYTES / HX_SLOT_BYTES };

typedef struct memory_job {
    hx_row_job base;
    char *bounce;       /* or NULL */
    hx_row_batch batch; /* with its own list of rows, which only a save through `bounce` needs */
    hx_scatter rows[];
} memory_job;

/* ---- Slots */

static size_t bytes_of(const hx_row_move *move)
{
    return (size_t)move->block_count * move->layers.count * move->layout->row_bytes;
}

/* Adjacent ones, or none. */
static uint32_t find_slots(const slot_pool *pool, uint32_t count)
{
    for (uint32_t first = 0, wanted = (1U << count) - 1; first + count <= pool->count; first++)
        if (!(pool->taken & wanted << first))
            return wanted << first;
    return 0;
}

static hx_status take_slots(hx_row_job *job, slot_pool *pool, int64_t deadline_ns, uint32_t *slots_out,
                            char **memory_out)
{
    hx_copier *copier = job->copier;
    uint32_t count = (uint32_t)hx_div_up(bytes_of(&job->move), HX_SLOT_BYTES), slots;
    assert(count && count <= LARGEST_BATCH_SLOTS);
    hx_link place;
    hx_lock_acquire(&copier->lock);
    hx_list_insert_before(&pool->waiters, &place);
    while (!(slots = pool->waiters.next == &place ? find_slots(pool, count) : 0) &&
           hx_wait_queue_wait(&copier->slot_freed, &copier->lock, deadline_ns))
        continue;
    hx_list_remove(&place);
    pool->taken |= *slots_out = slots;
    if (!hx_list_empty(&pool->waiters))
        hx_wait_queue_wake_all(&copier->slot_freed);
    hx_lock_release(&copier->lock);
    if (!slots)
        return HX_FAIL(HX_TIMEOUT, "the GPU did not finish its earlier copies before the deadline");
    *memory_out = pool->memory + (size_t)__builtin_ctz(slots) * HX_SLOT_BYTES;
    return HX_OK;
}

hx_status hx_row_job_take_staging(hx_row_job *job, int64_t deadline_ns)
{
    return take_slots(job, &job->copier->staging, deadline_ns, &job->staging_slots, &job->move.packed);
}

/* ---- A job's end */

void hx_row_job_end(hx_row_job *job, hx_status status)
{
    hx_copier *copier = job->copier;
    hx_error_save(&job->result, status);
    hx_lock_acquire(&copier->lock);
    copier->staging.taken &= ~job->staging_slots;
    copier->bounce.taken &= ~job->bounce_slots;
    hx_wait_queue_wake_all(&copier->slot_freed);
    hx_wait_queue_wake_all(&job->ended);
    if (atomic_exchange(&job->state, JOB_DONE) == JOB_ABANDONED)
        free(job);
    hx_lock_release(&copier->lock);
}

void hx_row_job_end_on_gpu(hx_row_job *job, hx_status status)
{
    job->gpu_failed = status != HX_OK;
    if (job->gpu_failed)
        job->copier->failed = true; /* first, as its work may still use the slots */
    hx_row_job_end(job, status);
}

bool hx_row_job_is_done(const hx_row_job *job)
{
    return job->state == JOB_DONE;
}

hx_status hx_row_job_finish(hx_row_job *job, int64_t deadline_ns, bool *hung_out)
{
    hx_lock *lock = &job->copier->lock;
    hx_lock_acquire(lock);
    while (job->state == JOB_READING && hx_wait_queue_wait(&job->ended, lock, deadline_ns))
        continue;
    if (job->state == JOB_READING) {
        job->state = JOB_ABANDONED;
        hx_lock_release(lock);
        return HX_FAIL(HX_TIMEOUT, "the blocks did not load before the deadline");
    }
    while (job->state != JOB_DONE) /* the back end's own waits have a deadline */
        hx_wait_queue_wait_uninterrupted(&job->ended, lock, INT64_MAX);
    hx_lock_release(lock);
    if (job->gpu_failed && !(hx_stream_drain(job->lane->dma) && hx_stream_drain(job->lane->kernels)))
        *hung_out = true;
    hx_status status = hx_error_restore(&job->result);
    free(job);
    return status;
}

/* ---- Batches in host memory */

static void copy_bounce(const memory_job *job, const hx_row_batch *batch)
{
    const hx_page_layout *layout = job->base.move.layout;
    char *packed = job->bounce;
    for (uint32_t block = 0; block < batch->block_count; block++) {
        for (uint32_t layer = 0; layer < batch->layers.count; layer++, packed += layout->row_bytes) {
            if (batch->to_pages)
                hx_scatter_read(hx_batch_row(layout, batch, block, layer), packed);
            else
                hx_scatter_write(hx_batch_row(layout, batch, block, layer), packed);
        }
    }
}

static void end_memory_job(void *context, hx_status status)
{
    memory_job *job = context;
    if (status == HX_OK && job->bounce && !job->batch.to_pages)
        copy_bounce(job, &job->batch);
    hx_row_job_end_on_gpu(&job->base, status);
}

static hx_status queue_work(memory_job *job, const hx_dma *copies, size_t count)
{
    const lane *on = job->base.lane;
    const hx_row_move *move = &job->base.move;
    hx_stream *first = move->to_pages ? on->dma : on->kernels, *second = move->to_pages ? on->kernels : on->dma;
    HX_TRY(move->to_pages ? hx_stream_dma(first, copies, count, true) : hx_stream_move_rows(first, move));
    HX_TRY(hx_stream_record(first, on->handover));
    HX_TRY(hx_stream_wait(second, on->handover));
    HX_TRY(move->to_pages ? hx_stream_move_rows(second, move) : hx_stream_dma(second, copies, count, false));
    return hx_stream_notify(second, end_memory_job, job);
}

static void submit(memory_job *job, const hx_dma *copies, size_t count)
{
    lane *on = job->base.lane;
    job->base.copier->counters->copies += count;
    hx_long_lock_acquire(&on->lock, INT64_MAX);
    hx_status status = job->base.copier->failed ? HX_FAIL(HX_IO, "an earlier copy on this GPU failed")
                                                : queue_work(job, copies, count);
    hx_long_lock_release(&on->lock);
    if (status != HX_OK)
        hx_row_job_end_on_gpu(&job->base, status);
}

static hx_status submit_through_bounce(memory_job *job, const hx_row_batch *batch, int64_t deadline_ns)
{
    hx_copier *copier = job->base.copier;
    size_t bytes = bytes_of(&job->base.move);
    HX_TRY(take_slots(&job->base, &copier->bounce, deadline_ns, &job->base.bounce_slots, &job->bounce));
    copier->counters->bounced_bytes += bytes;
    if (batch->to_pages)
        copy_bounce(job, batch);
    else
        job->batch.rows = memcpy(job->rows, batch->rows, batch->block_count * sizeof *batch->rows);
    submit(job, &(hx_dma){job->bounce, job->base.move.packed, bytes, .height = 1}, 1);
    return HX_OK;
}

hx_status hx_copier_start(hx_copier *copier, const hx_page_layout *layout, const hx_row_batch *batch,
                          int64_t deadline_ns, hx_row_job **job_out)
{
    memory_job *job = malloc(sizeof *job + (batch->to_pages ? 0 : batch->block_count * sizeof *job->rows));
    if (!job)
        return HX_OUT_OF_MEMORY();
    *job = (memory_job){.base = {.copier = copier,
                                 .lane = batch->to_pages ? &copier->loads : &copier->saves,
                                 .move = {layout, batch->to_pages, batch->layers, batch->blocks, batch->block_count,
                                          NULL, batch->layers.count * layout->row_bytes, layout->row_bytes},
                                 .state = JOB_QUEUED},
                        .batch = *batch};
    hx_dma_list list = {0};
    hx_status status = hx_row_job_take_staging(&job->base, deadline_ns);
    if (status == HX_OK && hx_dma_list_make(&list, copier->pinner, layout, batch, job->base.move.packed))
        submit(job, list.copies, list.count);
    else if (status == HX_OK)
        status = submit_through_bounce(job, batch, deadline_ns);
    free(list.copies);
    if (status == HX_OK) {
        *job_out = &job->base;
        return HX_OK;
    }
    job->base.state = JOB_ABANDONED;
    hx_row_job_end(&job->base, status);
    return status;
}

/* ---- Opening */

static hx_status open_lane(hx_gpu *gpu, lane *opened)
{
    HX_TRY(hx_stream_open(gpu, 0, HX_TRANSFER_STREAM, &opened->dma));
    HX_TRY(hx_stream_open(gpu, 0, HX_TRANSFER_STREAM, &opened->kernels));
    return hx_event_open(gpu, 0, &opened->handover);
}

static void close_lane(const lane *opened)
{
    hx_stream_close(opened->dma);
    hx_stream_close(opened->kernels);
    hx_event_close(opened->handover);
}

/* Less will do, though not at full speed beside a busy engine. */
static hx_status allocate_staging(hx_copier *copier)
{
    slot_pool *pool = &copier->staging;
    for (pool->count = HX_STAGING_SLOTS; pool->count >= LARGEST_BATCH_SLOTS; pool->count /= 2) {
        hx_status status = hx_gpu_alloc(copier->gpu, 0, (size_t)pool->count * HX_SLOT_BYTES, (void **)&pool->memory);
        if (status != HX_NO_MEMORY)
            return status;
    }
    return HX_FAIL(HX_NO_MEMORY,
                   "the GPU has no room for a staging buffer of %d MiB; leave the server more of its memory",
                   HX_MAX_ROW_BYTES >> 20);
}

static hx_status acquire(hx_copier *copier, bool reads_files)
{
    HX_TRY(open_lane(copier->gpu, &copier->loads));
    HX_TRY(open_lane(copier->gpu, &copier->saves));
    HX_TRY(allocate_staging(copier));
    HX_TRY(hx_gpu_host_alloc(copier->gpu, HX_ANY_NODE, HX_MAX_ROW_BYTES, (void **)&copier->bounce.memory));
    if (reads_files)
        hx_direct_reader_open(copier);
    return HX_OK;
}

hx_status hx_copier_open(hx_gpu *gpu, const hx_pinner *pinner, hx_copier_counters *counters, bool reads_files,
                         hx_copier **copier_out)
{
    hx_copier *copier = malloc(sizeof *copier);
    if (!copier)
        return HX_OUT_OF_MEMORY();
    *copier = (hx_copier){.gpu = gpu,
                          .pinner = pinner,
                          .counters = counters,
                          .loads.lock.lock = HX_LOCK_INIT,
                          .saves.lock.lock = HX_LOCK_INIT,
                          .lock = HX_LOCK_INIT,
                          .bounce.count = LARGEST_BATCH_SLOTS};
    hx_list_init(&copier->staging.waiters);
    hx_list_init(&copier->bounce.waiters);
    hx_error outcome;
    hx_error_save(&outcome, acquire(copier, reads_files));
    if (outcome.status == HX_OK)
        *copier_out = copier;
    else
        hx_copier_close(copier);
    return hx_error_restore(&outcome);
}

bool hx_copier_close(hx_copier *copier)
{
    if (!copier)
        return true;
    if (!hx_direct_reader_close(copier))
        return false;
    close_lane(&copier->loads);
    close_lane(&copier->saves);
    hx_gpu_free(copier->gpu, 0, copier->staging.memory, (size_t)copier->staging.count * HX_SLOT_BYTES);
    hx_gpu_host_free(copier->gpu, copier->bounce.memory, HX_MAX_ROW_BYTES);
    free(copier);
    return true;
}

bool hx_copier_has_failed(const hx_copier *copier)
{
    return copier->failed;
}
