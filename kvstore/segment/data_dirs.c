#include "kvstore/segment/data_dirs.h"

#include "base/clock.h"
#include "kvstore/segment/metadata/format.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

static const char FORMAT_PREFIX[] = "helixkv-data ";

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

bool hx_data_file_exists(const char *dir, const char *name)
{
    hx_path path;
    return hx_path_format(&path, "%s/%s", dir, name) != HX_OK || access(path.text, F_OK) == 0 ||
           (errno != ENOENT && errno != ENOTDIR);
}

static bool is_same_file(int fd, int other_fd)
{
    struct stat file, other;
    return fstat(fd, &file) == 0 && fstat(other_fd, &other) == 0 && file.st_dev == other.st_dev &&
           file.st_ino == other.st_ino;
}

static hx_status lock_directory(const hx_data_dirs *dirs, hx_data_dir *own, bool read_only)
{
    const char *dir = own->path.text;
    hx_path path;
    HX_TRY(hx_path_format(&path, "%s/LOCK", dir));
    own->lock_fd = open(path.text, (read_only ? O_RDONLY : O_RDWR | O_CREAT) | O_CLOEXEC, 0600);
    if (own->lock_fd < 0 && errno == ENOENT && read_only) { /* a copy, which no process can be using */
        HX_TRY(hx_path_format(&path, "%s", dir));
        own->lock_fd = open(dir, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    }
    if (own->lock_fd < 0)
        return hx_file_fail("open", path.text);
    for (const hx_data_dir *other = dirs->items; other < dirs->items + dirs->count; other++)
        if (other != own && other->lock_fd >= 0 && is_same_file(own->lock_fd, other->lock_fd))
            return HX_FAIL(HX_INVALID, "--data-dir %s and %s are one directory; give it once", other->path.text, dir);
    /* The kernel lets go of it when the process dies, however that happens. */
    if (flock(own->lock_fd, LOCK_EX | LOCK_NB) == 0)
        return HX_OK;
    if (errno != EWOULDBLOCK)
        return hx_file_fail("lock", path.text);
    return HX_FAIL(HX_BUSY, "%s is locked by another helixkv process; stop that or use another --data-dir", dir);
}

static hx_status write_format(const char *path, int version)
{
    char line[32];
    int length = snprintf(line, sizeof line, "%s%d\n", FORMAT_PREFIX, version);
    return hx_file_replace(path, line, (size_t)length);
}

hx_status hx_data_dir_raise_format(const char *dir)
{
    hx_path path;
    HX_TRY(hx_path_format(&path, "%s/FORMAT", dir));
    return write_format(path.text, HX_FORMAT_VERSION);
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
        return write_format(path.text, HX_FIRST_FORMAT_VERSION);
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

/* `drives` is 0 for a directory that no store uses. */
static hx_status identify(const char *dir, hx_stripe_record *record_out)
{
    hx_status status = hx_stripe_record_read(dir, record_out);
    if (status != HX_NOT_FOUND)
        return status;
    *record_out = (hx_stripe_record){.drives = hx_data_file_bytes(dir, HX_CATALOG_FILE) ||
                                               hx_data_file_exists(dir, HX_CONTEXT_DIR),
                                     .generation = HX_FIRST_GENERATION,
                                     .reached = {HX_FIRST_GENERATION}};
    return HX_OK;
}

/* A path with nothing of ours in it may be a slip, or a drive that is not mounted, so it is left alone for now. */
static hx_status add_directory(const hx_store_options *options, const char *path, hx_data_dirs *dirs,
                               hx_stripe_record *record_out)
{
    hx_data_dir *own = &dirs->items[dirs->count++];
    *own = (hx_data_dir){.lock_fd = -1, .joined = true};
    *record_out = (hx_stripe_record){0};
    HX_TRY(hx_path_format(&own->path, "%s", path));
    bool must_exist = options->inspector != NULL;
    bool is_ours = hx_data_file_exists(path, "FORMAT") || hx_data_file_bytes(path, HX_CATALOG_FILE) ||
                   hx_data_file_bytes(path, HX_BLOCK_FILE);
    if (!is_ours && options->drops_missing) /* or a slip would give up a sound drive */
        return HX_FAIL(HX_NOT_FOUND, "%s holds no drive; correct the path or mount it, or leave it out to give it up",
                       path);
    if (!is_ours && !must_exist)
        return HX_OK;
    HX_TRY(lock_directory(dirs, own, options->inspector));
    HX_TRY(check_format(path, options->inspector));
    HX_TRY(identify(path, record_out));
    own->joined = !record_out->drives;
    own->number = record_out->drive;
    own->generation = record_out->generation;
    return HX_OK;
}

static const hx_data_dir *find_drive(const hx_data_dirs *dirs, uint32_t number)
{
    for (const hx_data_dir *own = dirs->items; own < dirs->items + dirs->count; own++)
        if (!own->joined && own->number == number)
            return own;
    return NULL;
}

/* Takes drive 0's record, or without that drive any other's. */
static hx_status add_directories(const hx_store_options *options, hx_data_dirs *dirs)
{
    const hx_data_dir *used = NULL;
    for (size_t i = 0; i < HX_MAX_DRIVES && options->data_dirs[i]; i++) {
        hx_stripe_record record;
        HX_TRY(add_directory(options, options->data_dirs[i], dirs, &record));
        const hx_data_dir *own = &dirs->items[i], *first = find_drive(dirs, own->number);
        if (own->joined)
            continue;
        if (used && (record.store_id != dirs->stripe.store_id || !record.store_id))
            return HX_FAIL(
                HX_INVALID,
                "%s and %s belong to different stores, or one has lost its STRIPE file; leave one out, or empty it",
                used->path.text, own->path.text);
        if (first != own)
            return HX_FAIL(HX_INVALID, "%s and %s are copies of one drive; leave one out", first->path.text,
                           own->path.text);
        if (!used || !record.drive)
            dirs->stripe = record;
        used = own;
    }
    return HX_OK;
}

static hx_status refuse_old_copy(const hx_data_dir *older, const hx_data_dir *newer)
{
    return HX_FAIL(HX_INVALID,
                   "%s is an older copy of a drive than %s was last used with; give the current one, or if that is "
                   "lost, run `helixkv drive drop` on the other directories",
                   older->path.text, newer->path.text);
}

static hx_status check_generations(hx_data_dirs *dirs, const hx_data_dir *first)
{
    const hx_stripe_record *stripe = &dirs->stripe;
    for (hx_data_dir *own = dirs->items; own < dirs->items + dirs->count; own++) {
        if (own->joined)
            continue;
        if (own->generation > stripe->generation || own->number >= stripe->drives)
            return refuse_old_copy(first, own);
        if (own->generation < stripe->reached[own->number])
            return refuse_old_copy(own, first);
        own->joined = stripe->reached[own->number] == HX_VACANT; /* it was dropped, or its joining was cut short */
    }
    return HX_OK;
}

static hx_status refuse_missing(const hx_data_dirs *dirs, uint32_t present)
{
    const hx_data_dir *used = NULL, *unused = NULL;
    for (const hx_data_dir *own = dirs->items + dirs->count; own-- > dirs->items;)
        *(own->joined ? &unused : &used) = own;
    return HX_FAIL(HX_INVALID,
                   "%.120s is one of %u striped directories, and %s is missing%s%.120s%s; mount it and give its "
                   "--data-dir, or if it is lost for good, run `helixkv drive drop` on the others",
                   used->path.text, present + dirs->missing,
                   !find_drive(dirs, 0) ? "the one that holds the catalog"
                   : dirs->missing == 1 ? "another"
                                        : "more than one",
                   unused ? " (" : "", unused ? unused->path.text : "", unused ? " has no STRIPE file of it)" : "");
}

static int by_number(const void *first, const void *second)
{
    return (int)((const hx_data_dir *)first)->number - (int)((const hx_data_dir *)second)->number;
}

/* Used directories keep their numbers, and the others take the lowest that are free, or are left out. */
static void arrange(hx_data_dirs *dirs, bool without_unused)
{
    uint32_t next = 0, used = 0;
    for (hx_data_dir *own = dirs->items; own < dirs->items + dirs->count; own++) {
        used += !own->joined;
        while (own->joined && find_drive(dirs, next))
            next++;
        if (own->joined)
            own->number = without_unused ? HX_MAX_DRIVES : next++;
    }
    qsort(dirs->items, dirs->count, sizeof *dirs->items, by_number);
    while (without_unused && dirs->count > used)
        if (dirs->items[--dirs->count].lock_fd >= 0)
            close(dirs->items[dirs->count].lock_fd);
}

hx_status hx_data_dirs_claim(const hx_store_options *options, hx_data_dirs *dirs)
{
    HX_TRY(add_directories(options, dirs));
    const hx_data_dir *first = find_drive(dirs, 0);
    if (first)
        HX_TRY(check_generations(dirs, first));
    uint32_t present = 0;
    for (uint32_t number = 0; number < HX_MAX_DRIVES; number++) {
        bool expected = number < dirs->stripe.drives && (!first || dirs->stripe.reached[number] != HX_VACANT);
        present += find_drive(dirs, number) != NULL;
        dirs->missing += expected && !find_drive(dirs, number);
    }
    if (dirs->missing && !options->drops_missing)
        return refuse_missing(dirs, present);
    if (!present && options->drops_missing)
        return HX_FAIL(HX_NOT_FOUND, "no --data-dir holds a drive of a store, so there is nothing to drop");
    arrange(dirs, options->drops_missing);
    return HX_OK;
}

hx_status hx_data_dirs_create(hx_data_dirs *dirs)
{
    for (hx_data_dir *own = dirs->items; own < dirs->items + dirs->count; own++) {
        if (own->lock_fd >= 0)
            continue;
        hx_stripe_record record;
        HX_TRY(create_directory(own->path.text));
        HX_TRY(lock_directory(dirs, own, false));
        HX_TRY(check_format(own->path.text, false));
        HX_TRY(identify(own->path.text, &record));
        if (record.drives)
            return HX_FAIL(HX_BUSY, "%s came into use during the start; start again", own->path.text);
    }
    return HX_OK;
}

/* Drive 0 announces the generation, the others take it, and only then does drive 0 ask for it. So after a crash at any
 * point each drive is between the two, and a drive that joins counts only once it is ready. */
static hx_status write_generation(hx_data_dirs *dirs, bool all_or_fail)
{
    hx_stripe_record *stripe = &dirs->stripe, next = *stripe;
    HX_TRY(hx_stripe_record_write(dirs->items[0].path.text, stripe));
    memset(next.reached, 0, sizeof next.reached);
    next.reached[0] = stripe->generation;
    for (const hx_data_dir *own = dirs->items + 1; own < dirs->items + dirs->count; own++) {
        hx_stripe_record record = {.store_id = stripe->store_id,
                                   .drive = own->number,
                                   .drives = stripe->drives,
                                   .generation = stripe->generation};
        hx_status status = hx_stripe_record_write(own->path.text, &record);
        if (all_or_fail)
            HX_TRY(status);
        next.reached[own->number] = status == HX_OK ? stripe->generation : stripe->reached[own->number];
    }
    HX_TRY(hx_stripe_record_write(dirs->items[0].path.text, &next));
    *stripe = next;
    return HX_OK;
}

hx_status hx_data_dirs_stamp(hx_data_dirs *dirs)
{
    hx_stripe_record *stripe = &dirs->stripe;
    if (dirs->count == 1 && !dirs->missing)
        return HX_OK;
    if (!stripe->store_id && getrandom(&stripe->store_id, sizeof stripe->store_id, 0) < 0)
        return hx_file_fail("make an id for", dirs->items[0].path.text);
    bool changes = dirs->missing > 0;
    for (uint32_t i = 1; i < dirs->count; i++)
        changes = changes || stripe->reached[dirs->items[i].number] == HX_VACANT;
    stripe->drives = HX_MAX(stripe->drives, dirs->items[dirs->count - 1].number + 1);
    /* By the clock where it can, so that the drives of two clones of a store do not pass for each other's. */
    stripe->generation = HX_MAX(stripe->generation + 1, (uint64_t)HX_MAX(hx_unix_ms(), 0));
    stripe->reached[0] = stripe->generation;
    hx_status status = write_generation(dirs, changes);
    dirs->missing = status == HX_OK ? 0 : dirs->missing;
    return changes ? status : HX_OK;
}

hx_status hx_data_dirs_erase(const hx_data_dirs *dirs)
{
    static const char *const names[] = {HX_BLOCK_FILE, HX_STRIPE_FILE};
    for (const hx_data_dir *own = dirs->items; own < dirs->items + dirs->count; own++) {
        for (size_t i = 0; i < HX_COUNT(names); i++) {
            hx_path path;
            HX_TRY(hx_path_format(&path, "%s/%s", own->path.text, names[i]));
            HX_TRY(hx_file_remove(path.text));
        }
    }
    return HX_OK;
}

void hx_data_dirs_release(hx_data_dirs *dirs)
{
    for (; dirs->count; dirs->count--)
        if (dirs->items[dirs->count - 1].lock_fd >= 0)
            close(dirs->items[dirs->count - 1].lock_fd);
}

const char *hx_data_dir_next_file(DIR *dir)
{
    const struct dirent *file;
    do {
        errno = 0;
        file = readdir(dir);
    } while (file && file->d_name[0] == '.');
    return file ? file->d_name : NULL;
}

bool hx_data_dir_has_contexts(const char *data_dir)
{
    hx_path path;
    DIR *dir = hx_path_format(&path, "%s/" HX_CONTEXT_DIR, data_dir) == HX_OK ? opendir(path.text) : NULL;
    if (!dir)
        return false;
    bool found = hx_data_dir_next_file(dir) != NULL;
    closedir(dir);
    return found;
}
