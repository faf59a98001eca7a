#include "kvstore/data_dirs.h"

#include "kvstore/format.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

static const char FORMAT_PREFIX[] = "helixkv-data ";

typedef struct claim {
    hx_data_dir dir;
    bool read_only;
    struct stat lock;
    /* From its STRIPE file. A store on one drive has none, and is drive 0 of 1; an unused directory is of 0. */
    uint64_t stripe_id, drive, drives;
} claim;

uint64_t hx_data_file_bytes(const char *dir, const char *name)
{
    hx_path path;
    struct stat file;
    return hx_path_format(&path, "%s/%s", dir, name) == HX_OK && stat(path.text, &file) == 0 ? (uint64_t)file.st_size
                                                                                             : 0;
}

static hx_status create_directory(const char *dir)
{
    hx_path parent;
    HX_TRY(hx_dir_create(dir, 0700));
    /* Whoever made it may not have synced it. A parent that may not be read cannot be synced. */
    HX_TRY(hx_path_format(&parent, "%s/..", dir));
    return !hx_data_file_bytes(dir, "FORMAT") && access(parent.text, R_OK) == 0 ? hx_file_sync_name(dir) : HX_OK;
}

static hx_status lock_directory(claim *claims, uint32_t index)
{
    claim *own = &claims[index];
    const char *dir = own->dir.path;
    hx_path path;
    if (!own->read_only)
        HX_TRY(create_directory(dir));
    HX_TRY(hx_path_format(&path, "%s/LOCK", dir));
    own->dir.lock_fd = open(path.text, (own->read_only ? O_RDONLY : O_RDWR | O_CREAT) | O_CLOEXEC, 0600);
    if (own->dir.lock_fd < 0 && errno == ENOENT && own->read_only) { /* a copy, which no process can be using */
        HX_TRY(hx_path_format(&path, "%s", dir));
        own->dir.lock_fd = open(dir, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    }
    if (own->dir.lock_fd < 0 || fstat(own->dir.lock_fd, &own->lock) != 0)
        return hx_file_fail("open", path.text);
    for (const claim *other = claims; other < own; other++)
        if (other->lock.st_dev == own->lock.st_dev && other->lock.st_ino == own->lock.st_ino)
            return HX_FAIL(HX_INVALID, "--data-dir %s and %s are one directory; give it once", other->dir.path, dir);
    /* The kernel lets go of it when the process dies, however that happens. */
    if (flock(own->dir.lock_fd, LOCK_EX | LOCK_NB) == 0)
        return HX_OK;
    if (errno != EWOULDBLOCK)
        return hx_file_fail("lock", path.text);
    return HX_FAIL(HX_BUSY, "%s is locked by another helixkv process; stop that or use another --data-dir", dir);
}

static hx_status check_format(const char *dir, bool read_only)
{
    hx_path path;
    char *text;
    size_t size, prefix = strlen(FORMAT_PREFIX);
    HX_TRY(hx_path_format(&path, "%s/FORMAT", dir));
    hx_status status = hx_file_read(path.text, HX_KIB, &text, &size);
    if (status == HX_NOT_FOUND) {
        if (hx_data_file_bytes(dir, HX_CATALOG_FILE) || hx_data_file_bytes(dir, HX_BLOCK_FILE))
            return HX_FAIL(HX_CORRUPT, "%s has data files but no FORMAT file; restore that, or use another --data-dir",
                           dir);
        if (read_only)
            return HX_FAIL(HX_NOT_FOUND, "%s is not a helixkv data directory: it has no FORMAT file", dir);
        char line[32];
        int length = snprintf(line, sizeof line, "%s%d\n", FORMAT_PREFIX, HX_FORMAT_VERSION);
        return hx_file_replace(path.text, line, (size_t)length);
    }
    HX_TRY(status);
    unsigned long version = strncmp(text, FORMAT_PREFIX, prefix) ? 0 : strtoul(text + prefix, NULL, 10);
    free(text);
    if (version > HX_FORMAT_VERSION)
        return HX_FAIL(HX_UNSUPPORTED,
                       "%s has format %lu, newer than this release's %d; upgrade helixkv or use "
                       "another --data-dir",
                       dir, version, HX_FORMAT_VERSION);
    if (version < 1)
        return HX_FAIL(HX_CORRUPT, "%s is damaged or not helixkv's; use another --data-dir", path.text);
    return HX_OK;
}

static hx_status read_stripe(claim *own)
{
    hx_path path;
    char *text, *next;
    size_t size;
    HX_TRY(hx_path_format(&path, "%s/STRIPE", own->dir.path));
    hx_status status = hx_file_read(path.text, HX_KIB, &text, &size);
    if (status == HX_NOT_FOUND) {
        own->drives = hx_data_file_bytes(own->dir.path, HX_CATALOG_FILE) > 0;
        return HX_OK;
    }
    HX_TRY(status);
    own->stripe_id = strtoull(text, &next, 16);
    own->drive = strtoull(next, &next, 10);
    own->drives = strtoull(next, &next, 10);
    free(text);
    if (!own->stripe_id || own->drive >= own->drives || own->drives > HX_MAX_DRIVES)
        return HX_FAIL(HX_CORRUPT, "%s is damaged; restore it, or empty the directory", path.text);
    return HX_OK;
}

static hx_status write_stripe(const claim *own, uint64_t stripe_id, uint32_t drive, uint32_t drives)
{
    if (drives == 1 || own->drives == drives || own->read_only)
        return HX_OK;
    hx_path path;
    char line[64];
    HX_TRY(hx_path_format(&path, "%s/STRIPE", own->dir.path));
    int length = snprintf(line, sizeof line, "%016" PRIx64 " %u %u\n", stripe_id, drive, drives);
    return hx_file_replace(path.text, line, (size_t)length);
}

/* Used directories keep their places, and unused ones fill the others. */
static hx_status arrange(claim *claims, uint32_t count, claim **by_drive)
{
    const claim *used = NULL;
    for (claim *own = claims; own < claims + count; own++) {
        if (!own->drives)
            continue;
        if (used && (own->stripe_id != used->stripe_id || by_drive[own->drive]))
            return HX_FAIL(HX_INVALID, "%s and %s belong to different stores; empty one of them, or leave it out",
                           (by_drive[own->drive] ? by_drive[own->drive] : used)->dir.path, own->dir.path);
        if (own->drives > count)
            return HX_FAIL(HX_INVALID,
                           "%s is one of %u striped directories; give a --data-dir for each, with an empty directory "
                           "in place of one that is lost",
                           own->dir.path, (unsigned)own->drives);
        used = by_drive[own->drive] = own;
    }
    if (used && !by_drive[0])
        return HX_FAIL(HX_INVALID,
                       "%s is striped with a directory that holds the catalog, and no --data-dir is that one; give it, "
                       "or empty them all to start again",
                       used->dir.path);
    uint32_t drive = 0;
    for (claim *own = claims; own < claims + count; own++) {
        if (own->drives)
            continue;
        while (by_drive[drive])
            drive++;
        own->dir.joined = true;
        by_drive[drive] = own;
    }
    return HX_OK;
}

static hx_status claim_all(claim *claims, uint32_t count, hx_data_dir *dirs_out)
{
    claim *by_drive[HX_MAX_DRIVES] = {0};
    for (uint32_t i = 0; i < count; i++) {
        HX_TRY(lock_directory(claims, i));
        HX_TRY(check_format(claims[i].dir.path, claims[i].read_only));
        HX_TRY(read_stripe(&claims[i]));
    }
    HX_TRY(arrange(claims, count, by_drive));
    uint64_t stripe_id = 0;
    /* The first drive first, so that a crash leaves at worst directories that are still unused. */
    for (uint32_t drive = 0; drive < count && by_drive[drive]; drive++) {
        stripe_id = stripe_id ? stripe_id : by_drive[drive]->stripe_id;
        if (!stripe_id && getrandom(&stripe_id, sizeof stripe_id, 0) < 0)
            return hx_file_fail("make an id for", by_drive[drive]->dir.path);
        HX_TRY(write_stripe(by_drive[drive], stripe_id, drive, count));
        dirs_out[drive] = by_drive[drive]->dir;
    }
    return HX_OK;
}

hx_status hx_data_dirs_claim(const char *const *paths, uint32_t count, bool read_only, hx_data_dir *dirs_out)
{
    claim claims[HX_MAX_DRIVES];
    for (uint32_t i = 0; i < count; i++)
        claims[i] = (claim){.dir = {paths[i], .lock_fd = -1}, .read_only = read_only};
    hx_status status = claim_all(claims, count, dirs_out);
    for (uint32_t i = 0; status != HX_OK && i < count; i++)
        if (claims[i].dir.lock_fd >= 0)
            close(claims[i].dir.lock_fd);
    return status;
}
