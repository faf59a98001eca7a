/* One preallocated file, reached with O_DIRECT where the filesystem allows it. Requests wait in one queue, served by a
 * thread that drives an io_uring or, where that is blocked, by a pool of threads. */
#include "tiers/file/file_arena.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "base/size.h"
#include "base/thread.h"
#include "base/time_slice.h"

#include <errno.h>
#include <fcntl.h>
#include <liburing.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

enum { RING_DEPTH = HX_DRIVE_QUEUE_DEPTH + 1, BLOCKING_THREADS = 8 };
/* The drive sees none of a batch until the pages of all its requests are pinned, which for large ones takes long. */
#define UNBATCHED_BYTES HX_MIB

typedef struct file_arena {
    hx_drive_arena drive;
    int fd;
    bool has_ring, read_only;
    struct io_uring ring;
    int wake_fd;         /* the ring's thread always has a read of this in flight */
    uint64_t wake_count; /* where that read lands */
    pthread_cond_t queued;
    bool closing;
    size_t thread_count;
    pthread_t threads[BLOCKING_THREADS];
    hx_io_request requests[HX_DRIVE_QUEUE_DEPTH]; /* the ring's */
} file_arena;

/* `result` is a byte count or -errno. False if the request must be issued again. */
static bool settle(file_arena *self, hx_io_request *request, ssize_t result)
{
    static const char *const verbs[] = {[HX_READ] = "read", [HX_WRITE] = "write", [HX_SYNC] = "sync"};
    hx_io_transfer *transfer = request->transfer;
    if (result == -EINTR || result == -EAGAIN || (result > 0 && !hx_io_request_advance(request, (size_t)result)))
        return false;
    hx_status status = HX_OK;
    if (result < 0) {
        errno = (int)-result;
        status = hx_file_fail(verbs[transfer->operation], self->drive.path.text);
    } else if (request->count) {
        status =
            HX_FAIL(HX_IO, "cannot %s %s: it has been truncated", verbs[transfer->operation], self->drive.path.text);
    }
    hx_drive_arena_end(&self->drive, request, status);
    return true;
}

/* False when nothing may go; with `wait`, only once the arena is closing. */
static bool pop(file_arena *self, bool wait, hx_io_request *request_out, bool *closing_out)
{
    bool found;
    pthread_mutex_lock(&self->drive.mutex);
    while (!(found = hx_io_queue_next(&self->drive.queue, hx_now_ns(), request_out)) && wait && !self->closing)
        pthread_cond_wait(&self->queued, &self->drive.mutex);
    *closing_out = self->closing;
    bool more = found && wait && !hx_io_queue_is_empty(&self->drive.queue);
    pthread_mutex_unlock(&self->drive.mutex);
    if (more)
        pthread_cond_signal(&self->queued);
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

static void *serve_blocking(void *argument)
{
    file_arena *self = argument;
    bool closing;
    hx_time_slice_set(HX_SLICE_SHORT_US);
    for (hx_io_request request; pop(self, true, &request, &closing);)
        while (!settle(self, &request, perform(self->fd, &request)))
            continue;
    return NULL;
}

/* A NULL request is the read of `wake_fd`. */
static void prepare(file_arena *self, hx_io_request *request)
{
    struct io_uring_sqe *entry = io_uring_get_sqe(&self->ring);
    if (!request)
        io_uring_prep_read(entry, self->wake_fd, &self->wake_count, sizeof self->wake_count, 0);
    else if (request->transfer->operation == HX_READ)
        io_uring_prep_readv(entry, self->fd, request->vectors + request->first, request->count, request->offset);
    else if (request->transfer->operation == HX_WRITE)
        io_uring_prep_writev(entry, self->fd, request->vectors + request->first, request->count, request->offset);
    else
        io_uring_prep_fsync(entry, self->fd, IORING_FSYNC_DATASYNC);
    io_uring_sqe_set_data(entry, request);
}

static void *serve_ring(void *argument)
{
    file_arena *self = argument;
    hx_io_request *idle[HX_COUNT(self->requests)];
    size_t idle_count = 0;
    hx_time_slice_set(HX_SLICE_SHORT_US);
    for (; idle_count < HX_COUNT(idle); idle_count++)
        idle[idle_count] = &self->requests[idle_count];
    for (bool closing = false, listening = false;;) {
        while (idle_count && pop(self, false, idle[idle_count - 1], &closing)) {
            prepare(self, idle[--idle_count]);
            if (idle[idle_count]->bytes >= UNBATCHED_BYTES)
                io_uring_submit(&self->ring);
        }
        if (closing && !listening && idle_count == HX_COUNT(idle))
            return NULL;
        if (!listening && !closing)
            prepare(self, NULL);
        listening = listening || !closing;
        io_uring_submit_and_wait(&self->ring, 1); /* if interrupted, the next call submits what is left */
        for (struct io_uring_cqe *completion; io_uring_peek_cqe(&self->ring, &completion) == 0;) {
            hx_io_request *request = io_uring_cqe_get_data(completion);
            int result = completion->res;
            io_uring_cqe_seen(&self->ring, completion);
            if (!request)
                listening = false;
            else if (settle(self, request, result))
                idle[idle_count++] = request;
            else
                prepare(self, request);
        }
    }
}

static void wake(hx_drive_arena *drive)
{
    file_arena *self = (file_arena *)drive;
    if (self->has_ring)
        eventfd_write(self->wake_fd, 1);
    else
        pthread_cond_signal(&self->queued);
}

static void file_close(hx_arena *arena)
{
    file_arena *self = (file_arena *)arena;
    pthread_mutex_lock(&self->drive.mutex);
    self->closing = true;
    pthread_mutex_unlock(&self->drive.mutex);
    wake(&self->drive);
    pthread_cond_broadcast(&self->queued);
    for (size_t i = 0; i < self->thread_count; i++)
        pthread_join(self->threads[i], NULL);
    if (self->has_ring) {
        io_uring_queue_exit(&self->ring);
        close(self->wake_fd);
    }
    if (self->fd >= 0)
        close(self->fd);
    free(self);
}

static hx_status size_file(file_arena *self, uint64_t bytes)
{
    const char *path = self->drive.path.text;
    struct stat file;
    struct statvfs volume;
    if (fstat(self->fd, &file) != 0 || fstatvfs(self->fd, &volume) != 0)
        return hx_file_fail("inspect", path);
    uint64_t room = (uint64_t)volume.f_bavail * volume.f_frsize + (uint64_t)file.st_blocks * 512;
    if (bytes > (uint64_t)file.st_size && bytes > room)
        return HX_FAIL(HX_NO_SPACE, "the drive has room for %s at %s, which is less than --disk; lower it",
                       hx_size_format(room).text, path);
    if (bytes > (uint64_t)file.st_size && fallocate(self->fd, 0, 0, (off_t)bytes) != 0 && errno != EOPNOTSUPP) {
        hx_status status = hx_file_fail("preallocate", path);
        if (ftruncate(self->fd, file.st_size) != 0)
            hx_log(HX_LOG_WARNING, "%s keeps the space that it took", path);
        return status;
    }
    if (bytes != (uint64_t)file.st_size && (ftruncate(self->fd, (off_t)bytes) != 0 || fsync(self->fd) != 0))
        return hx_file_fail("resize", path);
    return HX_OK;
}

static hx_status file_truncate(hx_drive_arena *drive)
{
    return size_file((file_arena *)drive, drive->base.extents.capacity_bytes);
}

static hx_status file_erase(hx_drive_arena *drive, uint64_t offset, uint64_t bytes, bool overwrite)
{
    const file_arena *self = (file_arena *)drive;
    if (!overwrite &&
        (fallocate(self->fd, FALLOC_FL_ZERO_RANGE, (off_t)offset, (off_t)bytes) == 0 ||
         fallocate(self->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)offset, (off_t)bytes) == 0))
        return HX_OK;
    return hx_file_write_zeros(self->fd, self->drive.path.text, offset, bytes);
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

static bool try_ring(file_arena *self)
{
    if (io_uring_queue_init(RING_DEPTH, &self->ring, 0) != 0)
        return false;
    /* This feature came with the plain read and write operations, in Linux 5.6. */
    self->wake_fd = self->ring.features & IORING_FEAT_RW_CUR_POS ? eventfd(0, EFD_CLOEXEC) : -1;
    if (self->wake_fd < 0)
        io_uring_queue_exit(&self->ring);
    return self->wake_fd >= 0;
}

static hx_status start(file_arena *self, const char *path, uint64_t bytes, bool no_io_uring)
{
    static const char *const methods[2][2] = {{"threads, buffered", "threads, O_DIRECT"},
                                              {"io_uring, buffered", "io_uring, O_DIRECT"}};
    HX_TRY(hx_drive_arena_init(&self->drive, path, bytes));
    self->fd = open(path, (self->read_only ? O_RDONLY : O_RDWR | O_CREAT) | O_CLOEXEC, 0600);
    if (self->fd < 0 && !(self->read_only && errno == ENOENT))
        return hx_file_fail("open", path);
    if (!self->read_only) {
        HX_TRY(size_file(self, self->drive.base.extents.capacity_bytes));
        HX_TRY(hx_file_sync_name(path));
    }
    self->has_ring = !no_io_uring && try_ring(self);
    self->drive.base.method = methods[self->has_ring][try_direct(self->fd)];
    for (; self->thread_count < (self->has_ring ? 1 : BLOCKING_THREADS); self->thread_count++)
        HX_TRY(hx_thread_start("disk io", self->has_ring ? serve_ring : serve_blocking, self,
                               &self->threads[self->thread_count]));
    return HX_OK;
}

static hx_status open_file(const char *path, uint64_t bytes, bool no_io_uring, bool read_only, hx_arena **arena_out)
{
    file_arena *self = malloc(sizeof *self);
    if (!self)
        return HX_OUT_OF_MEMORY();
    *self =
        (file_arena){.drive = {.base.close = file_close, .wake = wake, .erase = file_erase, .truncate = file_truncate},
                     .fd = -1,
                     .read_only = read_only,
                     .queued = PTHREAD_COND_INITIALIZER};
    hx_status status = start(self, path, bytes, no_io_uring);
    if (status != HX_OK) {
        hx_arena_close(&self->drive.base);
        return status;
    }
    *arena_out = &self->drive.base;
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
