/* The disk arena: one preallocated file, reached with O_DIRECT where the filesystem allows it. Requests wait in one
 * queue, served by a thread that drives an io_uring or, where that is blocked, by a pool of threads. */
#include "base/arith.h"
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
#include <stdlib.h>
#include <string.h>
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
static bool settle(file_arena *disk, hx_io_request *request, ssize_t result)
{
    static const char *const verbs[] = {[HX_READ] = "read", [HX_WRITE] = "write", [HX_SYNC] = "sync"};
    hx_io_transfer *transfer = request->transfer;
    if (result == -EINTR || result == -EAGAIN || (result > 0 && !hx_io_request_advance(request, (size_t)result)))
        return false;
    hx_status status = HX_OK;
    if (result < 0) {
        errno = (int)-result;
        status = hx_file_fail(verbs[transfer->operation], disk->path.text);
    } else if (request->count) {
        status = HX_FAIL(HX_IO, "cannot %s %s: it has been truncated", verbs[transfer->operation], disk->path.text);
    }
    pthread_mutex_lock(&disk->mutex);
    bool last = hx_io_queue_end(&disk->queue, request, status);
    disk->heard_ns[transfer->operation] = hx_now_ns();
    disk->open_transfers[transfer->operation] -= last;
    pthread_mutex_unlock(&disk->mutex);
    if (last) {
        transfer->done(transfer->context, hx_error_restore(&transfer->error));
        free(transfer);
    }
    return true;
}

/* False when nothing may go; with `wait`, only once the arena is closing. */
static bool pop(file_arena *disk, bool wait, hx_io_request *request_out, bool *closing_out)
{
    bool found;
    pthread_mutex_lock(&disk->mutex);
    while (!(found = hx_io_queue_next(&disk->queue, hx_now_ns(), request_out)) && wait && !disk->closing)
        pthread_cond_wait(&disk->queued, &disk->mutex);
    *closing_out = disk->closing;
    pthread_mutex_unlock(&disk->mutex);
    if (found && wait)
        pthread_cond_signal(&disk->queued); /* there may be more */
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
    file_arena *disk = argument;
    bool closing;
    hx_time_slice_set(HX_SLICE_SHORT_US);
    for (hx_io_request request; pop(disk, true, &request, &closing);)
        while (!settle(disk, &request, perform(disk->fd, &request)))
            continue;
    return NULL;
}

/* A NULL request is the read of `wake_fd`. */
static void prepare(file_arena *disk, hx_io_request *request)
{
    struct io_uring_sqe *entry = io_uring_get_sqe(&disk->ring);
    if (!request)
        io_uring_prep_read(entry, disk->wake_fd, &disk->wake_count, sizeof disk->wake_count, 0);
    else if (request->transfer->operation == HX_READ)
        io_uring_prep_readv(entry, disk->fd, request->vectors + request->first, request->count, request->offset);
    else if (request->transfer->operation == HX_WRITE)
        io_uring_prep_writev(entry, disk->fd, request->vectors + request->first, request->count, request->offset);
    else
        io_uring_prep_fsync(entry, disk->fd, IORING_FSYNC_DATASYNC);
    io_uring_sqe_set_data(entry, request);
}

static void *serve_ring(void *argument)
{
    file_arena *disk = argument;
    hx_io_request *idle[HX_COUNT(disk->requests)];
    size_t idle_count = 0;
    hx_time_slice_set(HX_SLICE_SHORT_US);
    for (; idle_count < HX_COUNT(idle); idle_count++)
        idle[idle_count] = &disk->requests[idle_count];
    for (bool closing = false, listening = false;;) {
        while (idle_count && pop(disk, false, idle[idle_count - 1], &closing))
            prepare(disk, idle[--idle_count]);
        if (closing && !listening && idle_count == HX_COUNT(idle))
            return NULL;
        if (!listening && !closing)
            prepare(disk, NULL);
        listening = listening || !closing;
        io_uring_submit_and_wait(&disk->ring, 1); /* if interrupted, the next call submits what is left */
        for (struct io_uring_cqe *completion; io_uring_peek_cqe(&disk->ring, &completion) == 0;) {
            hx_io_request *request = io_uring_cqe_get_data(completion);
            int result = completion->res;
            io_uring_cqe_seen(&disk->ring, completion);
            if (!request)
                listening = false;
            else if (settle(disk, request, result))
                idle[idle_count++] = request;
            else
                prepare(disk, request);
        }
    }
}

static void wake(file_arena *disk)
{
    if (disk->has_ring)
        eventfd_write(disk->wake_fd, 1);
    else
        pthread_cond_broadcast(&disk->queued);
}

static void disk_submit(hx_arena *base, hx_operation operation, const hx_piece *pieces, size_t count, hx_done *done,
                        void *context)
{
    file_arena *disk = (file_arena *)base;
    hx_io_transfer *transfer = hx_io_transfer_create(operation, pieces, count, done, context);
    if (!transfer) {
        done(context, HX_OUT_OF_MEMORY());
        return;
    }
    pthread_mutex_lock(&disk->mutex);
    if (disk->open_transfers[transfer->operation]++ == 0)
        disk->heard_ns[transfer->operation] = hx_now_ns();
    hx_io_queue_add(&disk->queue, transfer);
    pthread_mutex_unlock(&disk->mutex);
    wake(disk);
}

int64_t hx_arena_silence_ns(hx_arena *arena, hx_operation operation)
{
    file_arena *disk = (file_arena *)arena;
    pthread_mutex_lock(&disk->mutex);
    int64_t silence_ns = disk->open_transfers[operation] ? hx_now_ns() - disk->heard_ns[operation] + 1 : 0;
    pthread_mutex_unlock(&disk->mutex);
    return silence_ns;
}

const char *hx_arena_path(const hx_arena *arena)
{
    return ((const file_arena *)arena)->path.text;
}

static void disk_close(hx_arena *base)
{
    file_arena *disk = (file_arena *)base;
    pthread_mutex_lock(&disk->mutex);
    disk->closing = true;
    pthread_mutex_unlock(&disk->mutex);
    wake(disk);
    for (size_t i = 0; i < disk->thread_count; i++)
        pthread_join(disk->threads[i], NULL);
    if (disk->has_ring) {
        io_uring_queue_exit(&disk->ring);
        close(disk->wake_fd);
    }
    if (disk->fd >= 0)
        close(disk->fd);
    free(disk);
}

static hx_status size_file(file_arena *disk, uint64_t bytes)
{
    const char *path = disk->path.text;
    struct stat file;
    struct statvfs volume;
    if (fstat(disk->fd, &file) != 0 || fstatvfs(disk->fd, &volume) != 0)
        return hx_file_fail("inspect", path);
    uint64_t room = (uint64_t)volume.f_bavail * volume.f_frsize + (uint64_t)file.st_blocks * 512;
    if (bytes > (uint64_t)file.st_size && bytes > room)
        return HX_FAIL(HX_NO_SPACE, "the drive has room for %s at %s, which is less than --disk; lower it",
                       hx_size_format(room).text, path);
    if (bytes > (uint64_t)file.st_size && fallocate(disk->fd, 0, 0, (off_t)bytes) != 0 && errno != EOPNOTSUPP) {
        hx_status status = hx_file_fail("preallocate", path);
        if (ftruncate(disk->fd, file.st_size) != 0)
            hx_log(HX_LOG_WARNING, "%s keeps the space that it took", path);
        return status;
    }
    if (bytes != (uint64_t)file.st_size && (ftruncate(disk->fd, (off_t)bytes) != 0 || fsync(disk->fd) != 0))
        return hx_file_fail("resize", path);
    return HX_OK;
}

hx_status hx_arena_truncate(hx_arena *arena)
{
    return size_file((file_arena *)arena, arena->extents.capacity_bytes);
}

hx_status hx_arena_erase(hx_arena *arena, uint64_t offset, uint64_t bytes, bool overwrite)
{
    const file_arena *disk = (file_arena *)arena;
    if (!overwrite &&
        (fallocate(disk->fd, FALLOC_FL_ZERO_RANGE, (off_t)offset, (off_t)bytes) == 0 ||
         fallocate(disk->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)offset, (off_t)bytes) == 0))
        return HX_OK;
    return hx_file_write_zeros(disk->fd, disk->path.text, offset, bytes);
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

static bool try_ring(file_arena *disk)
{
    if (io_uring_queue_init(RING_DEPTH, &disk->ring, 0) != 0)
        return false;
    /* This feature came with the plain read and write operations, in Linux 5.6. */
    disk->wake_fd = disk->ring.features & IORING_FEAT_RW_CUR_POS ? eventfd(0, EFD_CLOEXEC) : -1;
    if (disk->wake_fd < 0)
        io_uring_queue_exit(&disk->ring);
    return disk->wake_fd >= 0;
}

static hx_status start(file_arena *disk, const char *path, uint64_t bytes, bool no_io_uring)
{
    static const char *const methods[2][2] = {{"threads, buffered", "threads, O_DIRECT"},
                                              {"io_uring, buffered", "io_uring, O_DIRECT"}};
    HX_TRY(hx_extents_init(&disk->base.extents, bytes, HX_DISK_ALIGNMENT));
    HX_TRY(hx_path_format(&disk->path, "%s", path));
    disk->fd = open(path, (disk->read_only ? O_RDONLY : O_RDWR | O_CREAT) | O_CLOEXEC, 0600);
    if (disk->fd < 0 && !(disk->read_only && errno == ENOENT))
        return hx_file_fail("open", path);
    if (!disk->read_only) {
        HX_TRY(size_file(disk, disk->base.extents.capacity_bytes));
        HX_TRY(hx_file_sync_name(path));
    }
    disk->has_ring = !no_io_uring && try_ring(disk);
    disk->base.method = methods[disk->has_ring][try_direct(disk->fd)];
    for (; disk->thread_count < (disk->has_ring ? 1 : POOL_THREADS); disk->thread_count++)
        HX_TRY(hx_thread_start("disk io", disk->has_ring ? serve_ring : serve_pool, disk,
                               &disk->threads[disk->thread_count]));
    return HX_OK;
}

static hx_status open_disk(const char *path, uint64_t bytes, bool no_io_uring, bool read_only, hx_arena **arena_out)
{
    file_arena *disk = malloc(sizeof *disk);
    if (!disk)
        return HX_OUT_OF_MEMORY();
    *disk = (file_arena){.base = {.submit = disk_submit, .close = disk_close},
                         .fd = -1,
                         .read_only = read_only,
                         .mutex = PTHREAD_MUTEX_INITIALIZER,
                         .queued = PTHREAD_COND_INITIALIZER};
    hx_io_queue_init(&disk->queue);
    hx_status status = start(disk, path, bytes, no_io_uring);
    if (status != HX_OK) {
        hx_arena_close(&disk->base);
        return status;
    }
    *arena_out = &disk->base;
    return HX_OK;
}

hx_status hx_arena_open_file(const char *path, uint64_t bytes, bool no_io_uring, hx_arena **arena_out)
{
    return open_disk(path, bytes, no_io_uring, false, arena_out);
}

hx_status hx_arena_inspect_file(const char *path, uint64_t bytes, hx_arena **arena_out)
{
    return open_disk(path, bytes, true, true, arena_out);
}
