/* The copier's batches that come straight from drives, by GPUDirect Storage. A thread reads one into staging, where it
 * runs [layer][block][row]. Kernels then hash its rows and move them to the pages, and the host compares the hashes. */
#include "base/log.h"
#include "gpu/ipc/private.h"

#include <stdlib.h>
#include <string.h>

#define XXH_STATIC_LINKING_ONLY
#include <xxhash.h>

enum { MAX_READS = 8, MAX_FILES = 64, SMALLEST_ROW_BYTES = 4096, SLOT_ROWS = HX_SLOT_BYTES / SMALLEST_ROW_BYTES };
enum { CLOSE_MS = 5000 };
#define HASH_BYTES (sizeof(uint64_t) * HX_STAGING_SLOTS * SLOT_ROWS)

typedef struct known_file {
    char *path;
    hx_gpu_file *opened; /* NULL if it was refused */
} known_file;

typedef struct direct_reader {
    hx_worker *threads;
    uint64_t *hashes; /* pinned; SLOT_ROWS for each slot */
    uint8_t secret[HX_HASH_SECRET_BYTES];

    pthread_mutex_t files_mutex; /* held to add one; they are read without it */
    atomic_size_t file_count;
    known_file files[MAX_FILES];

    /* Under the copier's lock. Reads take at most half of the slots, so a drive that hangs stops no other load. */
    hx_link reading;
    size_t reading_count;
    hx_wait_queue read_ended;
} direct_reader;

typedef struct direct_job {
    hx_row_job base;
    hx_job work;
    hx_link link; /* among those that are reading */
    size_t row_count, read_count;
    uint64_t *hashes, *expected;
    hx_direct_read reads[];
} direct_job;

/* ---- Files */

static const known_file *find_file(const direct_reader *reader, const char *path)
{
    for (size_t i = reader->file_count; i--;)
        if (!strcmp(reader->files[i].path, path))
            return &reader->files[i];
    return NULL;
}

static void add_file(const hx_copier *copier, const char *path)
{
    direct_reader *reader = copier->reader;
    pthread_mutex_lock(&reader->files_mutex);
    known_file *added = &reader->files[reader->file_count];
    if (reader->file_count < MAX_FILES && !find_file(reader, path) && (added->path = strdup(path))) {
        if (hx_gpu_file_open(copier->gpu, path, &added->opened) != HX_OK)
            hx_log(HX_LOG_INFO, "%s, so its blocks reach GPUs through DRAM", hx_last_error());
        reader->file_count++;
    }
    pthread_mutex_unlock(&reader->files_mutex);
}

bool hx_copier_reads_files(hx_copier *copier)
{
    if (!copier->reader)
        return false;
    bool is_stuck = false;
    hx_lock_acquire(&copier->lock);
    HX_LIST_EACH (link, &copier->reader->reading)
        is_stuck = is_stuck || HX_CONTAINER(link, direct_job, link)->base.state == JOB_ABANDONED;
    hx_lock_release(&copier->lock);
    return !is_stuck;
}

bool hx_copier_reads_file(hx_copier *copier, const char *path)
{
    if (!find_file(copier->reader, path))
        add_file(copier, path);
    const known_file *file = find_file(copier->reader, path);
    return file && file->opened;
}

/* ---- A batch */

static hx_status begin_reading(direct_job *job, int64_t deadline_ns)
{
    hx_copier *copier = job->base.copier;
    direct_reader *reader = copier->reader;
    size_t most = HX_MIN(MAX_READS, copier->staging.count / 2);
    hx_lock_acquire(&copier->lock);
    while (reader->reading_count == most && hx_wait_queue_wait(&reader->read_ended, &copier->lock, deadline_ns))
        continue;
    bool admitted = reader->reading_count < most;
    if (admitted) {
        reader->reading_count++;
        hx_list_insert_before(&reader->reading, &job->link);
    }
    hx_lock_release(&copier->lock);
    return admitted ? HX_OK : HX_FAIL(HX_TIMEOUT, "the drives did not finish their earlier reads before the deadline");
}

/* False if its caller has gone. Otherwise that now waits for its end. */
static bool end_reading(direct_job *job)
{
    hx_copier *copier = job->base.copier;
    hx_lock_acquire(&copier->lock);
    hx_list_remove(&job->link);
    copier->reader->reading_count--;
    hx_wait_queue_wake_all(&copier->reader->read_ended);
    bool wanted = job->base.state == JOB_READING;
    if (wanted)
        job->base.state = JOB_QUEUED;
    hx_lock_release(&copier->lock);
    return wanted;
}

static void compare_hashes(void *context, hx_status status)
{
    direct_job *job = context;
    if (status == HX_OK && memcmp(job->hashes, job->expected, job->row_count * sizeof *job->hashes) != 0)
        hx_row_job_end(&job->base, HX_FAIL(HX_CORRUPT, "a row fails its checksum"));
    else
        hx_row_job_end_on_gpu(&job->base, status);
}

static hx_status queue_kernels(direct_job *job)
{
    const hx_row_move *move = &job->base.move;
    hx_stream *stream = job->base.lane->kernels;
    HX_TRY(hx_stream_hash_rows(stream, move->packed, move->layout->row_bytes, job->row_count,
                               job->base.copier->reader->secret, job->hashes));
    HX_TRY(hx_stream_move_rows(stream, move));
    return hx_stream_notify(stream, compare_hashes, job);
}

static void read_batch(hx_job *work)
{
    direct_job *job = HX_CONTAINER(work, direct_job, work);
    hx_copier *copier = job->base.copier;
    hx_status status = HX_OK;
    for (size_t i = 0; status == HX_OK && i < job->read_count && job->base.state == JOB_READING; i++) {
        status = hx_gpu_file_read(copier->gpu, copier->staging.memory, &job->reads[i]);
        copier->counters->direct_read_bytes += status == HX_OK ? job->reads[i].bytes : 0;
    }
    if (!end_reading(job) || status != HX_OK) {
        hx_row_job_end(&job->base, status);
        return;
    }
    hx_long_lock_acquire(&copier->loads.lock, INT64_MAX);
    status = queue_kernels(job);
    hx_long_lock_release(&copier->loads.lock);
    if (status != HX_OK)
        hx_row_job_end_on_gpu(&job->base, status);
}

static void add_read(direct_job *job, hx_direct_read next)
{
    hx_direct_read *last = job->read_count ? &job->reads[job->read_count - 1] : NULL;
    if (last && last->file == next.file && last->file_offset + last->bytes == next.file_offset)
        last->bytes += next.bytes;
    else
        job->reads[job->read_count++] = next;
}

static void describe(direct_job *job, const hx_file_batch *batch)
{
    const hx_copier *copier = job->base.copier;
    size_t row_bytes = job->base.move.layout->row_bytes, row = 0;
    size_t offset = (size_t)(job->base.move.packed - copier->staging.memory);
    job->hashes = copier->reader->hashes + offset / HX_SLOT_BYTES * SLOT_ROWS;
    for (uint32_t layer = 0; layer < batch->layers.count; layer++) {
        for (const hx_file_run *run = batch->runs; run < batch->runs + batch->run_count; run++) {
            add_read(job,
                     (hx_direct_read){find_file(copier->reader, run->path)->opened,
                                      run->offset + layer * run->layer_stride, offset, run->block_count * row_bytes});
            offset += run->block_count * row_bytes;
        }
        for (size_t block = 0; block < batch->block_count; block++, row++) {
            const hx_row_checksum *checksum = &batch->checksums[block * batch->layers.count + layer];
            job->hashes[row] = checksum->seed;
            job->expected[row] = checksum->value;
        }
    }
}

hx_status hx_copier_start_read(hx_copier *copier, const hx_page_layout *layout, const hx_file_batch *batch,
                               int64_t deadline_ns, hx_row_job **job_out)
{
    size_t rows = (size_t)batch->block_count * batch->layers.count;
    size_t reads = (size_t)batch->run_count * batch->layers.count;
    assert(layout->row_bytes % SMALLEST_ROW_BYTES == 0 && rows * layout->row_bytes <= HX_SLOT_BYTES);
    direct_job *job = malloc(sizeof *job + reads * sizeof *job->reads + rows * sizeof *job->expected);
    if (!job)
        return HX_OUT_OF_MEMORY();
    *job = (direct_job){.base = {.copier = copier,
                                 .lane = &copier->loads,
                                 .move = {layout, true, batch->layers, batch->blocks, batch->block_count, NULL,
                                          layout->row_bytes, batch->block_count * layout->row_bytes},
                                 .state = JOB_READING},
                        .work.run = read_batch,
                        .row_count = rows,
                        .expected = (uint64_t *)(job->reads + reads)};
    hx_status status = begin_reading(job, deadline_ns);
    if (status == HX_OK && (status = hx_row_job_take_staging(&job->base, deadline_ns)) != HX_OK)
        end_reading(job);
    if (status != HX_OK) {
        free(job);
        return status;
    }
    describe(job, batch);
    hx_worker_post(copier->reader->threads, &job->work);
    *job_out = &job->base;
    return HX_OK;
}

/* ---- Opening */

static hx_status acquire(hx_copier *copier)
{
    HX_TRY(hx_gpu_direct_register(copier->gpu, copier->staging.memory, (size_t)copier->staging.count * HX_SLOT_BYTES));
    direct_reader *reader = copier->reader = malloc(sizeof *reader);
    if (!reader) {
        hx_gpu_direct_deregister(copier->gpu, copier->staging.memory);
        return HX_OUT_OF_MEMORY();
    }
    *reader = (direct_reader){.files_mutex = PTHREAD_MUTEX_INITIALIZER};
    hx_list_init(&reader->reading);
    XXH3_generateSecret_fromSeed(reader->secret, 0);
    HX_TRY(hx_gpu_host_alloc(copier->gpu, HX_ANY_NODE, HASH_BYTES, (void **)&reader->hashes));
    return hx_worker_open_pool("direct read", MAX_READS, HX_SLICE_SHORT_US, &reader->threads);
}

void hx_direct_reader_open(hx_copier *copier)
{
    if (acquire(copier) == HX_OK)
        return;
    hx_log(HX_LOG_INFO, "blocks on disk reach GPUs through DRAM, without GPUDirect Storage: %s", hx_last_error());
    hx_direct_reader_close(copier);
}

bool hx_direct_reader_close(hx_copier *copier)
{
    direct_reader *reader = copier->reader;
    if (!reader)
        return true;
    if (!hx_worker_close(reader->threads, hx_deadline_in_ms(CLOSE_MS)))
        return false;
    for (const known_file *file = reader->files; file < reader->files + reader->file_count; file++) {
        if (file->opened)
            hx_gpu_file_close(copier->gpu, file->opened);
        free(file->path);
    }
    hx_gpu_host_free(copier->gpu, reader->hashes, HASH_BYTES);
    hx_gpu_direct_deregister(copier->gpu, copier->staging.memory);
    free(reader);
    copier->reader = NULL;
    return true;
}
