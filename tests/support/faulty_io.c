#include "tests/support/faulty_io.h"

#include "base/arith.h"
#include "base/file.h"
#include "tests/support/check.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/uio.h>
#include <unistd.h>

enum { SECTOR = 512, MAX_STEPS = 1 << 16, OTHER_FILE = -2, DIRECTORY = -1, BLOCK_FILE = 0 };

/* Each catalog that replaces another is a new file, numbered from 1. */
typedef struct step {
    enum { WROTE, SYNCED, RENAMED } kind;
    int file;
    size_t offset, size;
    char *bytes;
    size_t covers; /* a sync makes durable only the steps that had ended when it began */
} step;

_Atomic io_fault block_reads, block_writes, block_syncs, catalog_writes;

atomic_size_t spared_read_bytes;
const char *_Atomic spared_dir;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static step steps[MAX_STEPS];
static atomic_size_t step_count;
static atomic_bool recording;
static atomic_int catalog;

/* The linker's names for the real calls and for their stand-ins. */
ssize_t real_preadv(int fd, const struct iovec *vectors, int count, off_t offset) __asm__("__real_preadv");
ssize_t real_pwrite(int fd, const void *bytes, size_t size, off_t offset) __asm__("__real_pwrite");
int real_rename(const char *from, const char *to) __asm__("__real_rename");
ssize_t faulty_preadv(int fd, const struct iovec *vectors, int count, off_t offset) __asm__("__wrap_preadv");
ssize_t faulty_pwritev(int fd, const struct iovec *vectors, int count, off_t offset) __asm__("__wrap_pwritev");
ssize_t faulty_pwrite(int fd, const void *bytes, size_t size, off_t offset) __asm__("__wrap_pwrite");
int faulty_rename(const char *from, const char *to) __asm__("__wrap_rename");
int faulty_fsync(int fd) __asm__("__wrap_fsync");
int faulty_fdatasync(int fd) __asm__("__wrap_fdatasync");

static int file_named(const char *path)
{
    const char *name = strrchr(path, '/') ? strrchr(path, '/') + 1 : path;
    if (!strcmp(name, "blocks.dat"))
        return BLOCK_FILE;
    if (!strncmp(name, "catalog.log", strlen("catalog.log")))
        return catalog + (strcmp(name, "catalog.log") != 0);
    return strcmp(name, "data") == 0 ? DIRECTORY : OTHER_FILE;
}

static int file_of(int fd)
{
    char link[32], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    const char *spared = spared_dir;
    return readlink(link, path, sizeof path - 1) > 0 && !(spared && strstr(path, spared)) ? file_named(path)
                                                                                          : OTHER_FILE;
}

static void record(step done, const void *bytes)
{
    if (!recording || done.file == OTHER_FILE)
        return;
    if (bytes)
        done.bytes = memcpy(test_alloc(done.size), bytes, done.size);
    pthread_mutex_lock(&mutex);
    require(step_count < MAX_STEPS, "too many steps to record");
    steps[step_count] = done;
    step_count++;
    pthread_mutex_unlock(&mutex);
}

/* False if the call must fail. */
static bool suffer(_Atomic io_fault *fault, int error, size_t *size)
{
    while (*fault == IO_STALLS)
        usleep(1000);
    if (*fault == IO_IS_SHORT)
        *size = HX_MIN(*size, 4096);
    errno = error;
    return *fault != IO_FAILS;
}

ssize_t faulty_preadv(int fd, const struct iovec *vectors, int count, off_t offset)
{
    if (!block_reads || !count || (size_t)offset + vectors->iov_len <= spared_read_bytes || file_of(fd) != BLOCK_FILE)
        return real_preadv(fd, vectors, count, offset);
    struct iovec first = vectors[0];
    return suffer(&block_reads, EIO, &first.iov_len) ? real_preadv(fd, &first, 1, offset) : -1;
}

ssize_t faulty_pwrite(int fd, const void *bytes, size_t size, off_t offset)
{
    int file = file_of(fd);
    if (file >= BLOCK_FILE && !suffer(file == BLOCK_FILE ? &block_writes : &catalog_writes, ENOSPC, &size))
        return -1;
    ssize_t written = real_pwrite(fd, bytes, size, offset);
    if (written > 0)
        record((step){.kind = WROTE, .file = file, .offset = (size_t)offset, .size = (size_t)written}, bytes);
    return written;
}

ssize_t faulty_pwritev(int fd, const struct iovec *vectors, int count, off_t offset)
{
    ssize_t total = 0;
    for (const struct iovec *next = vectors; next < vectors + count; next++) {
        ssize_t written = faulty_pwrite(fd, next->iov_base, next->iov_len, offset + total);
        if (written < 0)
            return total ? total : written;
        total += written;
        if ((size_t)written < next->iov_len)
            break;
    }
    return total;
}

/* The recording decides what is durable, so the real call would only cost time. */
int faulty_fsync(int fd)
{
    if (file_of(fd) == BLOCK_FILE && !suffer(&block_syncs, EIO, &(size_t){0}))
        return -1;
    record((step){.kind = SYNCED, .file = file_of(fd), .covers = step_count}, NULL);
    return 0;
}

int faulty_fdatasync(int fd)
{
    return faulty_fsync(fd);
}

int faulty_rename(const char *from, const char *to)
{
    if (file_named(from) > BLOCK_FILE)
        record((step){.kind = RENAMED, .file = ++catalog}, NULL);
    return real_rename(from, to);
}

void io_record_start(void)
{
    catalog = 0;
    recording = true;
}

void io_record_stop(void)
{
    recording = false;
}

size_t io_record_length(void)
{
    return step_count;
}

void io_record_free(void)
{
    while (step_count)
        free(steps[--step_count].bytes);
}

static size_t durable_steps(size_t count, int file)
{
    size_t durable = 0;
    for (size_t i = 0; i < count; i++)
        if (steps[i].kind == SYNCED && steps[i].file == file)
            durable = HX_MAX(durable, steps[i].covers);
    return durable;
}

/* With no `seed`, every write is kept. */
static void leave_file(size_t count, uint64_t *seed, int file, const char *dir, const char *name, size_t least_bytes)
{
    size_t size = least_bytes, durable = durable_steps(count, file);
    for (const step *done = steps; done < steps + count; done++)
        if (done->kind == WROTE && done->file == file)
            size = HX_MAX(size, done->offset + done->size);
    char *bytes = test_alloc(size);
    uint64_t kept_in_four = seed ? test_random(seed) % 5 : 4;
    for (const step *done = steps; done < steps + count; done++) {
        for (size_t at = 0, length; done->kind == WROTE && done->file == file && at < done->size; at += length) {
            length = HX_MIN(done->size - at, SECTOR - (done->offset + at) % SECTOR);
            if (done < steps + durable || !seed || test_random(seed) % 4 < kept_in_four)
                memcpy(bytes + done->offset + at, done->bytes + at, length);
        }
    }
    hx_path path;
    assert_ok(hx_path_format(&path, "%s/%s", dir, name));
    assert_ok(hx_file_replace(path.text, bytes, size));
    free(bytes);
}

void io_record_cut_power(size_t count, uint64_t seed, const char *dir, size_t block_file_bytes)
{
    int survivor = 0;
    uint64_t *chance = seed == IO_KEEP_ALL ? NULL : &seed;
    for (size_t i = 0, durable = durable_steps(count, DIRECTORY); i < count; i++)
        if (steps[i].kind == RENAMED && (i < durable || !chance || test_random(chance) % 2))
            survivor = steps[i].file;
    leave_file(count, chance, BLOCK_FILE, dir, "blocks.dat", block_file_bytes);
    leave_file(count, chance, survivor ? survivor : OTHER_FILE, dir, "catalog.log", 0);
}
