#include "engine/hub/hub_cache.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/hex.h"
#include "base/log.h"
#include "engine/model/checkpoint/file_digest.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

enum { LOCK_TIMEOUT_MS = 3600 * 1000, LOCK_POLL_MS = 50, POLLS_BEFORE_NOTICE = 20 };

hx_status hx_hub_cache_locate(const char *cache_root, const char *model, hx_hub_cache *cache_out)
{
    const char *slash = strchr(model, '/');
    hx_path name;
    HX_TRY(slash ? hx_path_format(&name, "models--%.*s--%s", (int)(slash - model), model, slash + 1)
                 : hx_path_format(&name, "models--%s", model));
    HX_TRY(hx_path_format(&cache_out->folder, "%s/%s", cache_root, name.text));
    return hx_path_format(&cache_out->locks, "%s/.locks/%s", cache_root, name.text);
}

hx_status hx_hub_cache_snapshot(const hx_hub_cache *cache, const char *commit, hx_path *snapshot_out)
{
    return hx_path_format(snapshot_out, "%s/snapshots/%s", cache->folder.text, commit);
}

/* Creates `parent`/`folder`, and gives the path of `name` in it. */
static hx_status prepare(const hx_path *parent, const char *folder, const char *name, hx_path *path_out)
{
    hx_path directory;
    HX_TRY(hx_path_format(&directory, "%s/%s", parent->text, folder));
    hx_status status = hx_dir_create(directory.text, 0777);
    if (status != HX_OK)
        return HX_FAIL(status, "%s; set HF_HOME to a directory that you can write to", hx_last_error());
    return hx_path_format(path_out, "%s/%s", directory.text, name);
}

bool hx_hub_cache_knows_absent(const hx_hub_cache *cache, const char *commit, const char *name)
{
    hx_path path;
    return hx_path_format(&path, "%s/.no_exist/%s/%s", cache->folder.text, commit, name) == HX_OK &&
           access(path.text, F_OK) == 0;
}

void hx_hub_cache_note_absent(const hx_hub_cache *cache, const char *commit, const char *name)
{
    hx_path folder, path;
    if (hx_path_format(&folder, ".no_exist/%s", commit) == HX_OK &&
        prepare(&cache->folder, folder.text, name, &path) == HX_OK)
        (void)hx_file_swap(path.text, "", 0);
}

/* Closing the descriptor releases the lock, and so does the death of the process. */
static hx_status lock(const hx_hub_cache *cache, const char *key, const char *what, int *fd_out)
{
    hx_path stem, path;
    HX_TRY(prepare(&cache->locks, ".", key, &stem));
    HX_TRY(hx_path_format(&path, "%s.lock", stem.text));
    int fd = open(path.text, O_RDWR | O_CREAT | O_CLOEXEC, 0664);
    if (fd < 0)
        return hx_file_fail("create", path.text);
    int64_t deadline_ns = hx_deadline_in_ms(LOCK_TIMEOUT_MS);
    /* Where the file system has no locks, two writers put the same bytes in the same places. */
    for (int polls = 0; flock(fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK; polls++) {
        if (hx_now_ns() > deadline_ns) {
            close(fd);
            return HX_FAIL(HX_TIMEOUT, "another process has held %s for an hour; stop it or try again", path.text);
        }
        if (polls == POLLS_BEFORE_NOTICE)
            hx_log(HX_LOG_INFO, "waiting for another process that is fetching %s", what);
        usleep(LOCK_POLL_MS * 1000);
    }
    *fd_out = fd;
    return HX_OK;
}

bool hx_hub_cache_get_main(const hx_hub_cache *cache, char commit_out[HX_COMMIT_DIGITS + 1])
{
    hx_path path;
    char *text = NULL;
    size_t size = 0;
    if (hx_path_format(&path, "%s/refs/main", cache->folder.text) != HX_OK ||
        hx_file_read(path.text, HX_KIB, &text, &size) != HX_OK)
        return false;
    text[strcspn(text, "\r\n")] = '\0';
    uint8_t commit[HX_COMMIT_DIGITS / 2];
    bool valid = hx_hex_parse(text, sizeof commit, commit);
    if (valid)
        hx_hex_format(commit, sizeof commit, commit_out);
    free(text);
    return valid;
}

hx_status hx_hub_cache_set_main(const hx_hub_cache *cache, const char *commit)
{
    hx_path path;
    int lock_fd = -1;
    HX_TRY(prepare(&cache->folder, "refs", "main", &path));
    HX_TRY(lock(cache, "main", "refs/main", &lock_fd));
    hx_status status = hx_file_replace(path.text, commit, strlen(commit));
    if (status == HX_OK)
        chmod(path.text, 0644); /* users may share a cache; a file system without modes may refuse */
    close(lock_fd);
    return status;
}

typedef struct blob {
    hx_hub_client *client;
    const char *name;
    const hx_hub_file *file;
    hx_path path, partial;
} blob;

/* Only large files have their SHA-256 as their etag. */
static hx_status verify(const blob *wanted, int fd)
{
    hx_key expected, actual;
    if (!hx_hex_parse(wanted->file->etag, HX_KEY_BYTES, expected.bytes))
        return HX_OK;
    HX_TRY(hx_file_digest(fd, wanted->name, wanted->file->size, &actual));
    if (memcmp(&expected, &actual, sizeof actual) != 0)
        return HX_FAIL(HX_CORRUPT, "%s arrived with the wrong SHA-256; run again, or check HF_ENDPOINT and any proxy",
                       wanted->name);
    return HX_OK;
}

static hx_status fill_from(const blob *wanted, int fd, uint64_t held_bytes)
{
    if (ftruncate(fd, (off_t)held_bytes) != 0)
        return hx_file_fail("truncate", wanted->partial.text);
    HX_TRY(hx_hub_client_download(wanted->client, wanted->name, wanted->file, fd, wanted->partial.text, held_bytes));
    return verify(wanted, fd);
}

static hx_status complete(const blob *wanted, int fd)
{
    struct stat info;
    if (fstat(fd, &info) != 0)
        return hx_file_fail("examine", wanted->partial.text);
    /* A small file starts afresh, since it may have no digest to show that the part left by a crash is sound. */
    bool resume =
        (uint64_t)info.st_size <= wanted->file->size && strlen(wanted->file->etag) == (size_t)2 * HX_KEY_BYTES;
    uint64_t held_bytes = resume ? (uint64_t)info.st_size : 0;
    hx_status status = fill_from(wanted, fd, held_bytes);
    if (status == HX_CORRUPT && held_bytes)
        status = fill_from(wanted, fd, 0);
    if (status == HX_CORRUPT)
        unlink(wanted->partial.text);
    HX_TRY(status);
    if (fdatasync(fd) != 0)
        return hx_file_fail("sync", wanted->partial.text);
    return rename(wanted->partial.text, wanted->path.text) == 0 ? HX_OK : hx_file_fail("create", wanted->path.text);
}

static hx_status ensure_blob(const blob *wanted)
{
    struct stat info;
    if (stat(wanted->path.text, &info) == 0 && (uint64_t)info.st_size == wanted->file->size)
        return HX_OK;
    int fd = open(wanted->partial.text, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (fd < 0)
        return hx_file_fail("create", wanted->partial.text);
    hx_status status = complete(wanted, fd);
    close(fd);
    return status;
}

static hx_status link_blob(const hx_hub_cache *cache, const blob *wanted)
{
    hx_path snapshot, path, target;
    HX_TRY(hx_hub_cache_snapshot(cache, wanted->file->commit, &snapshot));
    HX_TRY(prepare(&snapshot, ".", wanted->name, &path));
    HX_TRY(hx_path_format(&target, "../../blobs/%s", wanted->file->etag));
    if (access(path.text, F_OK) == 0)
        return HX_OK;
    unlink(path.text); /* a link that leads nowhere */
    return symlink(target.text, path.text) == 0 ? HX_OK : hx_file_fail("create the link", path.text);
}

hx_status hx_hub_cache_add(const hx_hub_cache *cache, hx_hub_client *client, const char *name, const hx_hub_file *file)
{
    blob wanted = {.client = client, .name = name, .file = file};
    HX_TRY(prepare(&cache->folder, "blobs", file->etag, &wanted.path));
    HX_TRY(hx_path_format(&wanted.partial, "%s.incomplete", wanted.path.text));
    int lock_fd = -1;
    HX_TRY(lock(cache, file->etag, name, &lock_fd));
    hx_status status = ensure_blob(&wanted);
    if (status == HX_OK)
        status = link_blob(cache, &wanted);
    close(lock_fd);
    return status;
}
