/* A request gets its time of ending as it begins. One thread sleeps until the first of those, and moves its bytes. */
#include "tiers/simulated/simulated_drive.h"

#include "base/arith.h"
#include "base/clock.h"
#include "base/thread.h"
#include "base/time_slice.h"
#include "tiers/simulated/sparse_bytes.h"

#include <stdatomic.h>
#include <stdlib.h>

typedef struct timed_request {
    hx_link link;
    int64_t ends_ns;
    hx_io_request request;
} timed_request;

typedef struct simulated_drive {
    hx_drive_backend backend;
    pthread_mutex_t mutex; /* guards the model and the rest of the thread's work; taken before the arena's */
    pthread_cond_t changed;
    hx_drive_model model;
    bool closing;
    pthread_t thread;
    int64_t busy_until_ns;
    hx_link idle, begun; /* of requests; those begun in order of ending */
    timed_request requests[HX_DRIVE_QUEUE_DEPTH];
    _Atomic uint64_t counts[HX_SYNC + 1];
    pthread_mutex_t contents_mutex;
    hx_sparse_bytes contents;
    hx_drive_arena arena; /* while it is open */
} simulated_drive;

static simulated_drive *drive_of(hx_drive_arena *arena)
{
    return HX_CONTAINER(arena, simulated_drive, arena);
}

static timed_request *request_at(hx_link *link)
{
    return HX_CONTAINER(link, timed_request, link);
}

static int64_t time_of_ending(simulated_drive *self, const hx_io_request *request, int64_t now_ns)
{
    hx_operation operation = request->transfer->operation;
    if (operation == HX_SYNC)
        return now_ns + (self->model.latency_us + self->model.sync_us) * 1000;
    uint64_t speed = operation == HX_READ ? self->model.read_bytes_per_second : self->model.write_bytes_per_second;
    self->busy_until_ns = HX_MAX(self->busy_until_ns, now_ns);
    self->busy_until_ns += speed ? (int64_t)(request->bytes * 1000000000 / speed) : 0;
    return self->busy_until_ns + self->model.latency_us * 1000;
}

static void begin_requests(simulated_drive *self)
{
    int64_t now_ns = hx_now_ns();
    pthread_mutex_lock(&self->arena.mutex);
    while (!hx_list_empty(&self->idle) &&
           hx_io_queue_next(&self->arena.queue, now_ns, &request_at(self->idle.next)->request)) {
        timed_request *timed = request_at(self->idle.next);
        timed->ends_ns = time_of_ending(self, &timed->request, now_ns);
        hx_link *next = &self->begun;
        while (next->prev != &self->begun && request_at(next->prev)->ends_ns > timed->ends_ns)
            next = next->prev;
        hx_list_remove(&timed->link);
        hx_list_insert_before(next, &timed->link);
    }
    pthread_mutex_unlock(&self->arena.mutex);
}

static hx_status perform(simulated_drive *self, const hx_io_request *request, uint64_t memory_bytes)
{
    hx_operation operation = request->transfer->operation;
    hx_status status = HX_OK;
    uint64_t offset = request->offset;
    pthread_mutex_lock(&self->contents_mutex);
    for (unsigned i = 0; i < request->count && status == HX_OK; offset += request->vectors[i++].iov_len) {
        hx_piece piece = {request->vectors[i].iov_base, offset, request->vectors[i].iov_len};
        if (((uintptr_t)piece.host | piece.offset | piece.bytes) % HX_DISK_ALIGNMENT) /* as O_DIRECT would */
            status = HX_FAIL(HX_IO, "cannot reach %s: the transfer is not aligned", self->arena.path.text);
        else if (operation == HX_READ)
            hx_sparse_read(&self->contents, piece);
        else
            status = hx_sparse_write(&self->contents, piece, memory_bytes);
    }
    pthread_mutex_unlock(&self->contents_mutex);
    self->counts[operation] += operation == HX_SYNC ? 1 : request->bytes;
    return status;
}

static void *serve(void *argument)
{
    simulated_drive *self = argument;
    hx_time_slice_set(HX_SLICE_SHORT_US);
    pthread_mutex_lock(&self->mutex);
    while (!self->closing) {
        begin_requests(self);
        timed_request *first = hx_list_empty(&self->begun) || self->model.stalled ? NULL : request_at(self->begun.next);
        if (hx_wait_until(&self->changed, &self->mutex, first ? first->ends_ns : INT64_MAX) || !first)
            continue;
        uint64_t memory_bytes = self->model.memory_bytes;
        pthread_mutex_unlock(&self->mutex);
        hx_drive_arena_end(&self->arena, &first->request, perform(self, &first->request, memory_bytes));
        pthread_mutex_lock(&self->mutex);
        hx_list_remove(&first->link);
        hx_list_insert_before(self->idle.next, &first->link);
    }
    pthread_mutex_unlock(&self->mutex);
    return NULL;
}

static void wake(hx_drive_arena *arena)
{
    simulated_drive *self = drive_of(arena);
    pthread_mutex_lock(&self->mutex);
    pthread_cond_signal(&self->changed);
    pthread_mutex_unlock(&self->mutex);
}

static hx_status erase(hx_drive_arena *arena, uint64_t offset, uint64_t bytes, bool overwrite)
{
    (void)overwrite;
    simulated_drive *self = drive_of(arena);
    pthread_mutex_lock(&self->contents_mutex);
    hx_sparse_erase(&self->contents, offset, bytes);
    pthread_mutex_unlock(&self->contents_mutex);
    return HX_OK;
}

static hx_status resize(hx_drive_arena *arena)
{
    uint64_t bytes = drive_of(arena)->backend.bytes = arena->base.extents.capacity_bytes;
    return erase(arena, bytes, UINT64_MAX - bytes, false);
}

static void stop(hx_arena *arena)
{
    simulated_drive *self = drive_of((hx_drive_arena *)arena);
    pthread_mutex_lock(&self->mutex);
    self->closing = true;
    pthread_cond_signal(&self->changed);
    pthread_mutex_unlock(&self->mutex);
    pthread_join(self->thread, NULL);
    self->closing = false;
}

static hx_status start(hx_drive_backend *backend, const char *path, uint64_t bytes, hx_arena **arena_out)
{
    simulated_drive *self = (simulated_drive *)backend;
    self->arena = (hx_drive_arena){
        .base = {.close = stop, .method = "simulated"}, .wake = wake, .erase = erase, .truncate = resize};
    hx_status status = hx_drive_arena_init(&self->arena, path, bytes);
    if (status == HX_OK)
        status = resize(&self->arena);
    if (status == HX_OK)
        status = hx_thread_start("simulated drive", serve, self, &self->thread);
    if (status == HX_OK)
        *arena_out = &self->arena.base;
    else
        hx_extents_destroy(&self->arena.base.extents);
    return status;
}

hx_status hx_simulated_drive_create(const hx_drive_model *model, hx_drive_backend **drive_out)
{
    simulated_drive *self = calloc(1, sizeof *self);
    if (!self)
        return HX_OUT_OF_MEMORY();
    self->backend.open = start;
    self->model = *model;
    pthread_mutex_init(&self->mutex, NULL);
    pthread_mutex_init(&self->contents_mutex, NULL);
    pthread_cond_init(&self->changed, NULL);
    hx_list_init(&self->idle);
    hx_list_init(&self->begun);
    for (size_t i = 0; i < HX_COUNT(self->requests); i++)
        hx_list_insert_before(&self->idle, &self->requests[i].link);
    *drive_out = &self->backend;
    return HX_OK;
}

void hx_simulated_drive_change(hx_drive_backend *drive, const hx_drive_model *model)
{
    simulated_drive *self = (simulated_drive *)drive;
    pthread_mutex_lock(&self->mutex);
    self->model = *model;
    pthread_cond_signal(&self->changed);
    pthread_mutex_unlock(&self->mutex);
}

uint64_t hx_simulated_drive_count(hx_drive_backend *drive, hx_operation operation)
{
    return ((simulated_drive *)drive)->counts[operation];
}

void hx_simulated_drive_free(hx_drive_backend *drive)
{
    if (drive)
        hx_sparse_destroy(&((simulated_drive *)drive)->contents);
    free(drive);
}
