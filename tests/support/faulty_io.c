#include "tests/support/faulty_io.h"

#include "base/arith.h"
#include "base/file.h"
#include "tests/support/check.h"
#include "tests/support/io_record.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

enum { PAGE = 4096, MAX_DELAY_US = 300 };

_Atomic io_fault block_reads, block_writes, block_syncs, catalog_writes, directory_syncs;
atomic_size_t spared_read_bytes;
const char *_Atomic spared_dir;
atomic_uint io_chances[IO_MISHAPS];
atomic_size_t io_mishaps[IO_MISHAPS];
_Atomic uint64_t io_seed;

/* The linker's names for the real call and for its stand-in. */
#define WRAP(type, name, ...)                                                                                          \
    type real_##name(__VA_ARGS__) __asm__("__real_" #name);                                                            \
    type faulty_##name(__VA_ARGS__) __asm__("__wrap_" #name)

WRAP(ssize_t, preadv, int fd, const struct iovec *vectors, int count, off_t offset);
WRAP(ssize_t, pwritev, int fd, const struct iovec *vectors, int count, off_t offset);
WRAP(ssize_t, pwrite, int fd, const void *bytes, size_t size, off_t offset);
WRAP(int, fsync, int fd);
WRAP(int, fdatasync, int fd);
WRAP(int, fallocate, int fd, int mode, off_t offset, off_t size);
WRAP(int, ftruncate, int fd, off_t size);
WRAP(int, open, const char *path, int flags, ...);
WRAP(int, mkdir, const char *path, mode_t mode);
WRAP(int, rename, const char *from, const char *to);
WRAP(int, unlink, const char *path);

static hx_path path_of(int fd)
{
    char link[32];
    hx_path path;
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    ssize_t length = readlink(link, path.text, sizeof path.text - 1);
    path.text[HX_MAX(length, 0)] = '\0';
    return path;
}

static bool is_blocks(const hx_path *path)
{
    return strstr(path->text, "/blocks.dat");
}

/* NULL if the file is spared. */
static _Atomic io_fault *unless_spared(const hx_path *path, _Atomic io_fault *fault)
{
    const char *spared = spared_dir;
    return spared && strstr(path->text, spared) ? NULL : fault;
}

static uint64_t draw(uint64_t below)
{
    return test_random(&(uint64_t){io_seed++}) % below;
}

static bool strikes(io_mishap mishap)
{
    bool struck = io_chances[mishap] && draw(1000) < io_chances[mishap];
    io_mishaps[mishap] += struck;
    return struck;
}

static bool write_fails(void)
{
    if (!strikes(IO_WRITE_ERROR))
        return false;
    errno = draw(2) ? EIO : ENOSPC;
    return true;
}

/* In whole pages if it was, as O_DIRECT needs. */
static size_t part_of(size_t size)
{
    size_t unit = size % PAGE ? 1 : PAGE;
    return size ? (1 + draw(size / unit)) * unit : 0;
}

/* False if the call must fail. `fault` may be NULL. */
static bool suffer(_Atomic io_fault *fault, int error, size_t *size)
{
    while (fault && *fault == IO_STALLS)
        usleep(1000);
    if (strikes(IO_DELAY))
        usleep((useconds_t)draw(MAX_DELAY_US));
    if (fault && *fault == IO_IS_SHORT)
        *size = HX_MIN(*size, PAGE);
    if (*size && strikes(IO_SHORT))
        *size = part_of(*size);
    errno = error;
    return !fault || *fault != IO_FAILS;
}

static void flip_bit(void *bytes, size_t size)
{
    ((uint8_t *)bytes)[draw(size)] ^= (uint8_t)(1 << draw(8));
}

/* Only the disk tier calls it. */
ssize_t faulty_preadv(int fd, const struct iovec *vectors, int count, off_t offset)
{
    struct iovec first = count ? vectors[0] : (struct iovec){0};
    _Atomic io_fault *fault = NULL;
    if (block_reads && (size_t)offset + first.iov_len > spared_read_bytes) {
        hx_path path = path_of(fd);
        fault = unless_spared(&path, &block_reads);
    }
    if (!suffer(fault, EIO, &first.iov_len) || strikes(IO_READ_ERROR))
        return -1;
    bool whole = !count || ((!fault || *fault != IO_IS_SHORT) && first.iov_len == vectors[0].iov_len);
    ssize_t got = whole ? real_preadv(fd, vectors, count, offset) : real_preadv(fd, &first, 1, offset);
    if (got > 0 && first.iov_len && strikes(IO_READ_FLIP))
        flip_bit(first.iov_base, first.iov_len);
    return got;
}

static ssize_t write_to(int fd, const hx_path *path, const void *bytes, size_t size, off_t offset)
{
    _Atomic io_fault *fault = is_blocks(path)                      ? &block_writes
                              : strstr(path->text, "/catalog.log") ? &catalog_writes
                                                                   : NULL;
    if (!suffer(unless_spared(path, fault), ENOSPC, &size))
        return -1;
    bool fails = write_fails();
    int error = errno;
    if (fails)
        size = draw(2) ? part_of(size) : 0;
    void *flipped = size && is_blocks(path) && strikes(IO_WRITE_FLIP) ? aligned_alloc(PAGE, size) : NULL;
    if (flipped) {
        bytes = memcpy(flipped, bytes, size);
        flip_bit(flipped, size);
    }
    ssize_t written = real_pwrite(fd, bytes, size, offset);
    error = fails ? error : errno;
    if (written > 0)
        io_note_write(path->text, (size_t)offset, bytes, (size_t)written);
    free(flipped);
    errno = error;
    return fails ? -1 : written;
}

ssize_t faulty_pwrite(int fd, const void *bytes, size_t size, off_t offset)
{
    hx_path path = path_of(fd);
    return write_to(fd, &path, bytes, size, offset);
}

ssize_t faulty_pwritev(int fd, const struct iovec *vectors, int count, off_t offset)
{
    hx_path path = path_of(fd);
    ssize_t total = 0;
    for (const struct iovec *next = vectors; next < vectors + count; next++) {
        ssize_t written = write_to(fd, &path, next->iov_base, next->iov_len, offset + total);
        if (written < 0)
            return written;
        total += written;
        if ((size_t)written < next->iov_len)
            break;
    }
    return total;
}

/* The recording decides what is durable, so the real call would only cost time. */
int faulty_fsync(int fd)
{
    hx_path path = path_of(fd);
    struct stat file;
    bool directory = fstat(fd, &file) == 0 && S_ISDIR(file.st_mode);
    size_t covers = io_record_length();
    _Atomic io_fault *fault = is_blocks(&path) ? &block_syncs : directory ? &directory_syncs : NULL;
    bool works = suffer(unless_spared(&path, fault), EIO, &(size_t){0}) && !strikes(IO_SYNC_ERROR);
    io_note_sync(path.text, covers, works);
    errno = EIO;
    return works ? 0 : -1;
}

int faulty_fdatasync(int fd)
{
    return faulty_fsync(fd);
}

int faulty_fallocate(int fd, int mode, off_t offset, off_t size)
{
    if (write_fails() || real_fallocate(fd, mode, offset, size) != 0)
        return -1;
    hx_path path = path_of(fd);
    if (mode)
        io_note_write(path.text, (size_t)offset, NULL, (size_t)size);
    else
        io_note_resize(path.text, (size_t)(offset + size));
    return 0;
}

int faulty_ftruncate(int fd, off_t size)
{
    if (real_ftruncate(fd, size) != 0)
        return -1;
    hx_path path = path_of(fd);
    io_note_resize(path.text, (size_t)size);
    return 0;
}

int faulty_open(const char *path, int flags, ...)
{
    va_list arguments;
    va_start(arguments, flags);
    mode_t mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(arguments, mode_t) : 0;
    va_end(arguments);
    int fd = real_open(path, flags, mode);
    if (fd >= 0 && flags & O_CREAT)
        io_note_create(path, false);
    if (fd >= 0 && flags & O_TRUNC)
        io_note_resize(path, 0);
    return fd;
}

int faulty_mkdir(const char *path, mode_t mode)
{
    if (real_mkdir(path, mode) != 0)
        return -1;
    io_note_create(path, true);
    return 0;
}

int faulty_rename(const char *from, const char *to)
{
    if (write_fails() || real_rename(from, to) != 0)
        return -1;
    io_note_rename(from, to);
    return 0;
}

int faulty_unlink(const char *path)
{
    if (write_fails() || real_unlink(path) != 0)
        return -1;
    io_note_rename(path, NULL);
    return 0;
}
