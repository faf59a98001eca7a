/* One preallocated file, reached with O_DIRECT where the filesystem allows it. Requests wait in one queue, served by a
 * thread that drives an io_uring or, where that is blocked, by a pool of threads. */
#include "tiers/file/file_arena.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "base/size.h"
#include "base/thread.h"
#include "base/time_slice.h"
#include "tiers/file/io_queue.h"

#include <errno.h>
#include <fcntl.h>
#include <liburing.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

enum { RING_DEPTH = 128, POOL_THREADS = 8 };

typedef struct file_arena {
    hx_arena base;
    hx_path path;
    int fd;
    bool has_ring, read_only;
    struct io_uring ring;
    int wake_fd;         /* the ring's thread always has a read of this in flight */
    uint64_t wake_count; /* where that read lands */
    pthread_mutex_t mutex;
    pthread_cond_t queued;
    hx_io_queue queue;
    size_t open_transfers[HX_SYNC + 1];
    int64_t heard_ns[HX_SYNC + 1]; /* when one last got further, or the first was submitted */
    bool closing;
    size_t thread_count;
    pthread_t threads[POOL_THREADS];
    hx_io_request requests[RING_DEPTH - 1]; /* the ring's */
} file_arena;

/* `result` is a byte count or -errno. False if the request must be issued again. */
static bool settle(file_arena *arena, hx_io_request *request, ssize_t result)
{
    static const char *const verbs[] = {[HX_READ] = "read", [HX_WRITE] = "write", [HX_SYNC] = "sync"};
    hx_io_transfer *transfer = request->transfer;
    if (result == -EINTR || result == -EAGAIN || (result > 0 && !hx_io_request_advance(request, (size_t)result)))
        return false;
    hx_status status = HX_OK;
    if (result < 0) {
        errno = (int)-result;
        status = hx_file_fail(verbs[transfer->operation], arena->path.text);
    } else if (request->count) {
        status = HX_FAIL(HX_IO, "cannot %s %s: it has been truncated", verbs[transfer->operation], arena->path.text);
    }
    pthread_mutex_lock(&arena->mutex);
    bool last = hx_io_queue_end(&arena->queue, request, status);
    arena->heard_ns[transfer->operation] = hx_now_ns();
    arena->open_transfers[transfer->operation] -= last;
    pthread_mutex_unlock(&arena->mutex);
    if (last) {
        transfer->done(transfer->context, hx_error_restore(&transfer->error));
        free(transfer);
    }
    return true;
}

/* False when nothing may go; with `wait`, only once the arena is closing. */
static bool pop(file_arena *arena, bool wait, hx_io_request *request_out, bool *closing_out)
{
    bool found;
    pthread_mutex_lock(&arena->mutex);
    while (!(found = hx_io_queue_next(&arena->queue, hx_now_ns(), request_out)) && wait && !arena->closing)
        pthread_cond_wait(&arena->queued, &arena->mutex);
    *closing_out = arena->closing;
    pthread_mutex_unlock(&arena->mutex);
    if (found && wait)
        pthread_cond_signal(&arena->queued); /* there may be more */
    return found;
}

static ssize_t perform(int fd, const hx_io_request *request)
{
    const struct iovec *vectors = request->vectors + request->first;
    hx_operation operation = request->transfer->operation;
    ssize_t result = operation == HX_READ    ? preadv(fd, vectors, (int)request->count, (off_t)request->offset)
                     : operation == HX_WRITE ? pwritev(fd, vectors, (int)request->count, (off_t)request->offset)
                                             : fdatasync(fd);
    return result < 0 ? -errno : result;
}

static void *serve_pool(void *argument)
{
    file_arena *arena = argument;
    bool closing;
    hx_time_slice_set(HX_SLICE_SHORT_US);
    for (hx_io_request request; pop(arena, true, &request, &closing);)
        while (!settle(arena, &request, perform(arena->fd, &request)))
            continue;
    return NULL;
}

/* A NULL request is the read of `wake_fd`. */
static void prepare(file_arena *arena, hx_io_request *request)
{
    struct io_uring_sqe *entry = io_uring_get_sqe(&arena->ring);
    if (!request)
        io_uring_prep_read(entry, arena->wake_fd, &arena->wake_count, sizeof arena->wake_count, 0);
    else if (request->transfer->operation == HX_READ)
        io_uring_prep_readv(entry, arena->fd, request->vectors + request->first, request->count, request->offset);
    else if (request->transfer->operation == HX_WRITE)
        io_uring_prep_writev(entry, arena->fd, request->vectors + request->first, request->count, request->offset);
    else
        io_uring_prep_fsync(entry, arena->fd, IORING_FSYNC_DATASYNC);
    io_uring_sqe_set_data(entry, request);
}

static void *serve_ring(void *argument)
{
    file_arena *arena = argument;
    hx_io_request *idle[HX_COUNT(arena->requests)];
    size_t idle_count = 0;
    hx_time_slice_set(HX_SLICE_SHORT_US);
    for (; idle_count < HX_COUNT(idle); idle_count++)
        idle[idle_count] = &arena->requests[idle_count];
    for (bool closing = false, listening = false;;) {
        while (idle_count && pop(arena, false, idle[idle_count - 1], &closing))
            prepare(arena, idle[--idle_count]);
        if (closing && !listening && idle_count == HX_COUNT(idle))
            return NULL;
        if (!listening && !closing)
            prepare(arena, NULL);
        listening = listening || !closing;
        io_uring_submit_and_wait(&arena->ring, 1); /* if interrupted, the next call submits what is left */
        for (struct io_uring_cqe *completion; io_uring_peek_cqe(&arena->ring, &completion) == 0;) {
            hx_io_request *request = io_uring_cqe_get_data(completion);
            int result = completion->res;
            io_uring_cqe_seen(&arena->ring, completion);
            if (!request)
                listening = false;
            else if (settle(arena, request, result))
                idle[idle_count++] = request;
            else
                prepare(arena, request);
        }
    }
}

static void wake(file_arena *arena)
{
    if (arena->has_ring)
        eventfd_write(arena->wake_fd, 1);
    else
        pthread_cond_broadcast(&arena->queued);
}

static void file_submit(hx_arena *base, hx_operation operation, const hx_piece *pieces, size_t count, hx_done *done,
                        void *context)
{
    file_arena *arena = (file_arena *)base;
    hx_io_transfer *transfer = hx_io_transfer_create(operation, pieces, count, done, context);
    if (!transfer) {
        done(context, HX_OUT_OF_MEMORY());
        return;
    }
    pthread_mutex_lock(&arena->mutex);
    if (arena->open_transfers[transfer->operation]++ == 0)
        arena->heard_ns[transfer->operation] = hx_now_ns();
    hx_io_queue_add(&arena->queue, transfer);
    pthread_mutex_unlock(&arena->mutex);
    wake(arena);
}

int64_t hx_arena_silence_ns(hx_arena *base, hx_operation operation)
{
    file_arena *arena = (file_arena *)base;
    pthread_mutex_lock(&arena->mutex);
    int64_t silence_ns = arena->open_transfers[operation] ? hx_now_ns() - arena->heard_ns[operation] + 1 : 0;
    pthread_mutex_unlock(&arena->mutex);
    return silence_ns;
}

const char *hx_arena_path(const hx_arena *base)
{
    return ((const file_arena *)base)->path.text;
}

static void file_close(hx_arena *base)
{
    file_arena *arena = (file_arena *)base;
    pthread_mutex_lock(&arena->mutex);
    arena->closing = true;
    pthread_mutex_unlock(&arena->mutex);
    wake(arena);
    for (size_t i = 0; i < arena->thread_count; i++)
        pthread_join(arena->threads[i], NULL);
    if (arena->has_ring) {
        io_uring_queue_exit(&arena->ring);
        close(arena->wake_fd);
    }
    if (arena->fd >= 0)
        close(arena->fd);
    free(arena);
}

static hx_status size_file(file_arena *arena, uint64_t bytes)
{
    const char *path = arena->path.text;
    struct stat file;
    struct statvfs volume;
    if (fstat(arena->fd, &file) != 0 || fstatvfs(arena->fd, &volume) != 0)
        return hx_file_fail("inspect", path);
    uint64_t room = (uint64_t)volume.f_bavail * volume.f_frsize + (uint64_t)file.st_blocks * 512;
    if (bytes > (uint64_t)file.st_size && bytes > room)
        return HX_FAIL(HX_NO_SPACE, "the drive has room for %s at %s, which is less than --disk; lower it",
                       hx_size_format(room).text, path);
    if (bytes > (uint64_t)file.st_size && fallocate(arena->fd, 0, 0, (off_t)bytes) != 0 && errno != EOPNOTSUPP) {
        hx_status status = hx_file_fail("preallocate", path);
        if (ftruncate(arena->fd, file.st_size) != 0)
            hx_log(HX_LOG_WARNING, "%s keeps the space that it took", path);
        return status;
    }
    if (bytes != (uint64_t)file.st_size && (ftruncate(arena->fd, (off_t)bytes) != 0 || fsync(arena->fd) != 0))
        return hx_file_fail("resize", path);
    return HX_OK;
}

hx_status hx_arena_truncate(hx_arena *base)
{
    return size_file((file_arena *)base, base->extents.capacity_bytes);
}

hx_status hx_arena_erase(hx_arena *base, uint64_t offset, uint64_t bytes, bool overwrite)
{
    const file_arena *arena = (file_arena *)base;
    if (!overwrite &&
        (fallocate(arena->fd, FALLOC_FL_ZERO_RANGE, (off_t)offset, (off_t)bytes) == 0 ||
         fallocate(arena->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)offset, (off_t)bytes) == 0))
        return HX_OK;
    return hx_file_write_zeros(arena->fd, arena->path.text, offset, bytes);
}

/* Some filesystems take the flag and then refuse the I/O, so try a read. */
static bool try_direct(int fd)
{
    void *probe = aligned_alloc(HX_DISK_ALIGNMENT, HX_DISK_ALIGNMENT);
    bool direct = probe && fcntl(fd, F_SETFL, O_DIRECT) == 0 && pread(fd, probe, HX_DISK_ALIGNMENT, 0) >= 0;
    if (!direct)
        fcntl(fd, F_SETFL, 0);
    free(probe);
    return direct;
}

static bool try_ring(file_arena *arena)
{
    if (io_uring_queue_init(RING_DEPTH, &arena->ring, 0) != 0)
        return false;
    /* This feature came with the plain read and write operations, in Linux 5.6. */
    arena->wake_fd = arena->ring.features & IORING_FEAT_RW_CUR_POS ? eventfd(0, EFD_CLOEXEC) : -1;
    if (arena->wake_fd < 0)
        io_uring_queue_exit(&arena->ring);
    return arena->wake_fd >= 0;
}

static hx_status start(file_arena *arena, const char *path, uint64_t bytes, bool no_io_uring)
{
    static const char *const methods[2][2] = {{"threads, buffered", "threads, O_DIRECT"},
                                              {"io_uring, buffered", "io_uring, O_DIRECT"}};
    HX_TRY(hx_extents_init(&arena->base.extents, bytes, HX_DISK_ALIGNMENT));
    HX_TRY(hx_path_format(&arena->path, "%s", path));
    arena->fd = open(path, (arena->read_only ? O_RDONLY : O_RDWR | O_CREAT) | O_CLOEXEC, 0600);
    if (arena->fd < 0 && !(arena->read_only && errno == ENOENT))
        return hx_file_fail("open", path);
    if (!arena->read_only) {
        HX_TRY(size_file(arena, arena->base.extents.capacity_bytes));
        HX_TRY(hx_file_sync_name(path));
    }
    arena->has_ring = !no_io_uring && try_ring(arena);
    arena->base.method = methods[arena->has_ring][try_direct(arena->fd)];
    for (; arena->thread_count < (arena->has_ring ? 1 : POOL_THREADS); arena->thread_count++)
        HX_TRY(hx_thread_start("disk io", arena->has_ring ? serve_ring : serve_pool, arena,
                               &arena->threads[arena->thread_count]));
    return HX_OK;
}

static hx_status open_file(const char *path, uint64_t bytes, bool no_io_uring, bool read_only, hx_arena **arena_out)
{
    file_arena *arena = malloc(sizeof *arena);
    if (!arena)
        return HX_OUT_OF_MEMORY();
    *arena = (file_arena){.base = {.submit = file_submit, .close = file_close},
                          .fd = -1,
                          .read_only = read_only,
                          .mutex = PTHREAD_MUTEX_INITIALIZER,
                          .queued = PTHREAD_COND_INITIALIZER};
    hx_io_queue_init(&arena->queue);
    hx_status status = start(arena, path, bytes, no_io_uring);
    if (status != HX_OK) {
        hx_arena_close(&arena->base);
        return status;
    }
    *arena_out = &arena->base;
    return HX_OK;
}

hx_status hx_arena_open_file(const char *path, uint64_t bytes, bool no_io_uring, hx_arena **arena_out)
{
    return open_file(path, bytes, no_io_uring, false, arena_out);
}

hx_status hx_arena_inspect_file(const char *path, uint64_t bytes, hx_arena **arena_out)
{
    return open_file(path, bytes, true, true, arena_out);
}
