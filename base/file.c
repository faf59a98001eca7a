#include "base/file.h"

#include "base/arith.h"
#include "base/error.h"
#include "base/size.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <libgen.h>
#include <pwd.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

hx_status hx_path_format(hx_path *path_out, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(path_out->text, sizeof path_out->text, format, arguments);
    va_end(arguments);
    if (length < 0 || (size_t)length >= sizeof path_out->text)
        return HX_FAIL(HX_INVALID, "the path %.60s... is longer than %d bytes", path_out->text, PATH_MAX - 1);
    return HX_OK;
}

hx_status hx_path_in_cache(const char *name, hx_path *path_out)
{
    const char *cache = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    if (cache && *cache)
        return hx_path_format(path_out, "%s/%s", cache, name);
    if (!home || !*home) {
        const struct passwd *user = getpwuid(getuid());
        home = user ? user->pw_dir : NULL;
    }
    if (!home)
        return HX_FAIL(HX_NOT_FOUND, "this user has no home directory; set XDG_CACHE_HOME");
    return hx_path_format(path_out, "%s/.cache/%s", home, name);
}

static hx_status read_to_end(int fd, const char *path, size_t limit_bytes, char **bytes, size_t *size)
{
    for (size_t capacity = 0;;) {
        if (*size == capacity) {
            capacity = HX_MIN(HX_MAX(2 * capacity, 64 * HX_KIB), limit_bytes + 1);
            char *grown = realloc(*bytes, capacity + 1);
            if (!grown)
                return HX_OUT_OF_MEMORY();
            *bytes = grown;
        }
        ssize_t got = read(fd, *bytes + *size, capacity - *size);
        if (got == 0) {
            (*bytes)[*size] = '\0';
            return HX_OK;
        }
        if (got < 0 && errno != EINTR)
            return hx_file_fail("read", path);
        *size += got > 0 ? (size_t)got : 0;
        if (*size > limit_bytes)
            return HX_FAIL(HX_INVALID, "%s is larger than the limit of %s", path, hx_size_format(limit_bytes).text);
    }
}

hx_status hx_file_read(const char *path, size_t limit_bytes, char **bytes_out, size_t *size_out)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return hx_file_fail("open", path);
    char *bytes = NULL;
    size_t size = 0;
    hx_status status = read_to_end(fd, path, limit_bytes, &bytes, &size);
    close(fd);
    if (status != HX_OK) {
        free(bytes);
        return status;
    }
    *bytes_out = bytes;
    *size_out = size;
    return HX_OK;
}

hx_status hx_file_read_at(int fd, const char *path, void *bytes, size_t size, uint64_t offset)
{
    for (size_t done = 0; done < size;) {
        ssize_t got = pread(fd, (char *)bytes + done, size - done, (off_t)(offset + done));
        if (got == 0)
            return HX_FAIL(HX_CORRUPT, "%s is truncated", path);
        if (got < 0 && errno != EINTR)
            return hx_file_fail("read", path);
        done += got > 0 ? (size_t)got : 0;
    }
    return HX_OK;
}

hx_status hx_file_write_at(int fd, const char *path, const void *bytes, size_t size, uint64_t offset)
{
    for (size_t done = 0; done < size;) {
        ssize_t put = pwrite(fd, (const char *)bytes + done, size - done, (off_t)(offset + done));
        if (put < 0 && errno != EINTR)
            return hx_file_fail("write", path);
        done += put > 0 ? (size_t)put : 0;
    }
    return HX_OK;
}

hx_status hx_file_sync_name(const char *path)
{
    hx_path copy;
    HX_TRY(hx_path_format(&copy, "%s", path));
    const char *parent = dirname(copy.text);
    int fd = open(parent, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0)
        return hx_file_fail("open", parent);
    hx_status status = fsync(fd) == 0 || errno == EINVAL ? HX_OK : hx_file_fail("sync", parent);
    close(fd);
    return status;
}

hx_status hx_file_write_zeros(int fd, const char *path, uint64_t offset, uint64_t size)
{
    static _Alignas(4096) char zeros[1 << 20]; /* not const, which would put it in the binary */
    for (uint64_t done = 0; done < size; done += sizeof zeros)
        HX_TRY(hx_file_write_at(fd, path, zeros, HX_MIN(size - done, sizeof zeros), offset + done));
    return HX_OK;
}

hx_status hx_file_remove(const char *path)
{
    return unlink(path) == 0 || errno == ENOENT ? hx_file_sync_name(path) : hx_file_fail("remove", path);
}

hx_status hx_file_swap(const char *path, const void *bytes, size_t size)
{
    hx_path draft;
    HX_TRY(hx_path_format(&draft, "%s.new", path));
    int fd = open(draft.text, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    if (fd < 0)
        return hx_file_fail("create", draft.text);
    hx_status status = hx_file_write_at(fd, draft.text, bytes, size, 0);
    if (status == HX_OK && fdatasync(fd) != 0)
        status = hx_file_fail("sync", draft.text);
    close(fd);
    if (status == HX_OK && rename(draft.text, path) != 0)
        status = hx_file_fail("replace", path);
    if (status != HX_OK)
        unlink(draft.text);
    return status;
}

hx_status hx_file_replace(const char *path, const void *bytes, size_t size)
{
    HX_TRY(hx_file_swap(path, bytes, size));
    return hx_file_sync_name(path);
}

hx_status hx_dir_create(const char *path, unsigned mode)
{
    hx_path part;
    for (size_t end = 1, length = strlen(path); end <= length; end++) {
        if (end < length && path[end] != '/')
            continue;
        HX_TRY(hx_path_format(&part, "%.*s", (int)end, path));
        if (mkdir(part.text, mode) == 0)
            HX_TRY(hx_file_sync_name(part.text));
        else if (errno != EEXIST)
            return hx_file_fail("create the directory", part.text);
    }
    struct stat info;
    if (stat(path, &info) != 0 || !S_ISDIR(info.st_mode))
        return HX_FAIL(HX_INVALID, "'%s' is not a directory", path);
    return HX_OK;
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *walk)
{
    (void)info, (void)kind, (void)walk;
    return remove(path);
}

hx_status hx_dir_remove(const char *path)
{
    if (nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS) != 0 && errno != ENOENT)
        return hx_file_fail("remove", path);
    return HX_OK;
}
