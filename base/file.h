/* Whole reads and writes of files, with short results handled. `path` arguments beside a descriptor only name the
 * file in errors. */
#ifndef HX_BASE_FILE_H
#define HX_BASE_FILE_H

#include "base/error.h"

#include <errno.h>
#include <limits.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

typedef struct hx_path {
    char text[PATH_MAX];
} hx_path;

hx_status hx_path_format(hx_path *path_out, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* $XDG_CACHE_HOME/`name`, or ~/.cache/`name`. */
hx_status hx_path_in_cache(const char *name, hx_path *path_out);

/* Reports errno as "cannot `verb` `path`: cause", with the status that fits the cause. Inline, so that static analysis
 * sees that it is never HX_OK. */
static inline hx_status hx_file_fail(const char *verb, const char *path)
{
    int cause = errno;
    hx_error_set("cannot %s %s: %s", verb, path, strerror(cause));
    return cause == ENOENT ? HX_NOT_FOUND : cause == ENOSPC || cause == EDQUOT ? HX_NO_SPACE : HX_IO;
}

/* Reads a file or pipe of at most `limit_bytes`. The caller frees the bytes, which a NUL follows. */
hx_status hx_file_read(const char *path, size_t limit_bytes, char **bytes_out, size_t *size_out);
/* An early end of file is HX_CORRUPT. */
hx_status hx_file_read_at(int fd, const char *path, void *bytes, size_t size, uint64_t offset);
hx_status hx_file_write_at(int fd, const char *path, const void *bytes, size_t size, uint64_t offset);
/* Its buffer suits O_DIRECT. */
hx_status hx_file_write_zeros(int fd, const char *path, uint64_t offset, uint64_t size);
/* Syncs the directory that holds it, without which its making, renaming or removal may not survive a power cut. */
hx_status hx_file_sync_name(const char *path);
/* Durably. A missing file is no error. */
hx_status hx_file_remove(const char *path);
/* After a crash or power cut the file holds all of the old bytes or all of the new. Private to the user. */
hx_status hx_file_replace(const char *path, const void *bytes, size_t size);
/* The same, less hx_file_sync_name. After a failure the file is as it was. */
hx_status hx_file_swap(const char *path, const void *bytes, size_t size);

/* mkdir -p, durably. */
hx_status hx_dir_create(const char *path, unsigned mode);
/* rm -r. A missing path is no error. */
hx_status hx_dir_remove(const char *path);

#endif
