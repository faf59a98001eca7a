#include "kvstore/segment/disk.h"

#include "base/log.h"
#include "base/size.h"
#include "kvstore/segment/catalog.h"
#include "kvstore/segment/data_dirs.h"
#include "kvstore/segment/drive_health.h"
#include "kvstore/segment/loader.h"
#include "kvstore/segment/metadata/key_db.h"
#include "kvstore/segment/private.h"
#include "kvstore/segment/probe.h"
#include "kvstore/segment/recovery.h"
#include "kvstore/segment/shrink.h"
#include "kvstore/segment/space.h"
#include "kvstore/segment/sync.h"
#include "kvstore/segment/watchdog.h"
#include "tiers/file/file_arena.h"

#include <inttypes.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>

/* These are for each drive. */
#define MIN_BUDGET_BYTES HX_MIB
#define MAX_DEFAULT_BYTES (16 * HX_GIB)
#define FIXED_METADATA_BYTES (256 * HX_KIB) /* RocksDB's own files, and slack in the catalog */

#define NAMES_METADATA_BYTES (4 * HX_MIB) /* below this, more slack would cost namespaces */
#define MAX_SLACK_BYTES (8 * HX_MIB)
enum { METADATA_SHARE = 32, SLACK_SHARE = 32, DEFAULT_SHARE_OF_FREE = 10 };

uint32_t hx_disk_drive_count(const char *const *data_dirs)
{
    uint32_t count = 0;
    while (count < HX_MAX_DRIVES && data_dirs[count])
        count++;
    return count;
}

static uint64_t block_file_bytes(uint64_t budget_bytes)
{
    return hx_round_down((budget_bytes - FIXED_METADATA_BYTES) / METADATA_SHARE * (METADATA_SHARE - 1),
                         HX_DISK_ALIGNMENT);
}

/* A budget that gives the file this size, and a round one if there is one. */
static uint64_t budget_for(uint64_t file_bytes)
{
    uint64_t least = hx_div_up(file_bytes, METADATA_SHARE - 1) * METADATA_SHARE + FIXED_METADATA_BYTES;
    uint64_t round = hx_round_up(least, HX_MIB);
    return block_file_bytes(round) == file_bytes ? round : least;
}

static uint64_t share_of_free_space(const char *data_dir)
{
    hx_path path;
    struct statvfs volume = {0};
    if (hx_path_format(&path, "%s/.", data_dir) != HX_OK)
        return 0; /* opening it reports the cause */
    /* The directory may not exist yet, so ask about its nearest ancestor that does. */
    char *dir = dirname(path.text);
    while (statvfs(dir, &volume) != 0 && strlen(dir) > 1)
        dir = dirname(dir);
    return hx_round_down((uint64_t)volume.f_bavail * volume.f_frsize / DEFAULT_SHARE_OF_FREE, HX_MIB);
}

uint64_t hx_disk_default_bytes(const char *const *data_dirs)
{
    uint32_t count = hx_disk_drive_count(data_dirs);
    uint64_t before = 0, share = MAX_DEFAULT_BYTES;
    for (uint32_t i = 0; i < count; i++) {
        uint64_t file_bytes = hx_data_file_bytes(data_dirs[i], HX_BLOCK_FILE);
        uint64_t free_bytes = share_of_free_space(data_dirs[i]);
        before = HX_MAX(before, file_bytes);
        share = HX_MIN(share, free_bytes);
    }
    uint64_t each = before ? budget_for(before) : share;
    return count * HX_MAX(each, MIN_BUDGET_BYTES);
}

static void share_budget(hx_disk *disk, uint64_t budget_bytes, uint32_t drives)
{
    disk->drive_bytes = block_file_bytes(budget_bytes / drives);
    uint64_t metadata = budget_bytes - drives * disk->drive_bytes - FIXED_METADATA_BYTES / 2;
    disk->catalog_slack_bytes = metadata > NAMES_METADATA_BYTES ? HX_MIN(metadata / SLACK_SHARE, MAX_SLACK_BYTES) : 0;
    disk->metadata_budget_bytes = metadata - disk->catalog_slack_bytes;
}

/* NULL for a drive that is a file. */
static hx_drive_backend *backend_of(const hx_store_options *options, const hx_data_dir *dir)
{
    for (uint32_t i = 0; options->drives && i < hx_disk_drive_count(options->data_dirs); i++)
        if (strcmp(options->data_dirs[i], dir->path.text) == 0)
            return options->drives[i];
    return NULL;
}

static uint64_t intact_bytes(const hx_store_options *options, const hx_data_dir *dir)
{
    const hx_drive_backend *backend = backend_of(options, dir);
    return dir->joined ? 0 : backend ? backend->bytes : hx_data_file_bytes(dir->path.text, HX_BLOCK_FILE);
}

static hx_status open_drives(hx_disk *disk, const hx_store_options *options)
{
    for (uint32_t i = 0; i < disk->drive_count; i++) {
        hx_path path;
        HX_TRY(hx_path_format(&path, "%s/" HX_BLOCK_FILE, disk->dirs.items[i].path.text));
        /* A file that is too long is cut only once its segments have been moved. */
        uint64_t bytes = HX_MAX(disk->drive_bytes, disk->drives[i].intact_bytes);
        hx_drive_backend *backend = backend_of(options, &disk->dirs.items[i]);
        hx_arena **arena = &disk->drives[i].arena;
        HX_TRY(backend              ? backend->open(backend, path.text, bytes, arena)
               : options->inspector ? hx_arena_inspect_file(path.text, bytes, arena)
                                    : hx_arena_open_file(path.text, bytes, options->no_io_uring, arena));
    }
    return HX_OK;
}

static hx_status start_threads(hx_disk *disk)
{
    for (hx_drive *drive = disk->drives; drive < disk->drives + disk->drive_count; drive++) {
        HX_TRY(hx_worker_open_pool("drive owner", 1, HX_SLICE_SHORT_US, &drive->owner));
        HX_TRY(hx_worker_open_pool("maintenance", 1, HX_SLICE_LONG_US, &drive->maintenance));
    }
    return hx_watchdog_start(disk);
}

/* In the order in which they wait for each other. */
static void stop_threads(hx_disk *disk)
{
    for (uint32_t i = 0; i < disk->drive_count; i++)
        hx_worker_close(disk->drives[i].maintenance, INT64_MAX);
    hx_lock_acquire(disk->lock);
    hx_disk_await_syncs(disk);
    hx_lock_release(disk->lock);
    hx_committer_stop(disk);
    hx_watchdog_stop(disk);
    for (uint32_t i = 0; i < disk->drive_count; i++)
        hx_worker_close(disk->drives[i].owner, INT64_MAX);
}

static hx_status check_pins(const hx_disk *disk, uint64_t pinned, uint64_t limit)
{
    uint64_t drives = disk->drive_count;
    if (pinned <= limit)
        return HX_OK;
    uint64_t each = budget_for(hx_round_up(hx_div_up(pinned * 4, 3 * drives) + 4, HX_DISK_ALIGNMENT));
    return HX_FAIL(HX_NO_SPACE, "named contexts pin %s, so --disk must be at least %" PRIu64 "MiB, not %s",
                   hx_size_format(pinned).text, drives * hx_div_up(each, HX_MIB),
                   hx_size_format(disk->options->disk_bytes).text);
}

/* Without the lock. */
static hx_status open_files(hx_disk *disk, uint64_t pinned_bytes, uint64_t pin_limit_bytes)
{
    const hx_store_options *options = disk->options;
    HX_TRY(hx_recovery_check_files(disk->recovery));
    if (!options->inspector && !options->drops_missing)
        HX_TRY(check_pins(disk, pinned_bytes, pin_limit_bytes));
    HX_TRY(hx_data_dirs_create(&disk->dirs));
    HX_TRY(open_drives(disk, options));
    if (options->inspector)
        return HX_OK;
    if (hx_key_db_open(disk->key_db_path.text, disk->metadata_budget_bytes, disk->last_segment_id, &disk->key_db) !=
        HX_OK)
        hx_log(HX_LOG_WARNING, "%s; going on without the index, which only makes starts slower", hx_last_error());
    return hx_catalog_create(disk, hx_disk_first_dir(disk), hx_recovery_catalog_end(disk->recovery));
}

static bool may_serve_while_loading(const hx_disk *disk)
{
    const hx_store_options *options = disk->options;
    return disk->counters->unloaded_blocks > options->most_blocks_before_serving && !options->inspector &&
           !options->drops_missing && !hx_disk_must_shrink(disk);
}

/* Nothing changes on any drive until the catalog has shown that all is there. */
static hx_status recover(hx_disk *disk)
{
    const hx_store_options *options = disk->options;
    if (!options->inspector) {
        HX_TRY(start_threads(disk));
        (void)hx_disk_sync(disk); /* what a process that was killed left behind; a drive that fails is set aside */
    }
    HX_TRY(hx_recovery_place(disk->recovery));
    hx_lock_release(disk->lock);
    hx_recovery_free(disk->recovery);
    disk->recovery = NULL;
    hx_lock_acquire(disk->lock);
    HX_TRY(hx_loader_open(disk));
    bool is_large = may_serve_while_loading(disk);
    if (!is_large)
        HX_TRY(hx_loader_finish(disk));
    if (options->inspector)
        return HX_OK;
    hx_catalog_open(disk, is_large);
    HX_TRY(hx_committer_start(disk));
    /* The catalog must have lost a drive's segments before its number is free for another. */
    if (options->drops_missing)
        HX_TRY(hx_error_restore(&disk->catalog_fault.cause));
    hx_lock_release(disk->lock);
    hx_status stamped = hx_data_dirs_stamp(&disk->dirs);
    hx_lock_acquire(disk->lock);
    HX_TRY(stamped);
    HX_TRY(hx_disk_shrink(disk));
    hx_probe_all(disk);
    return HX_OK;
}

hx_status hx_disk_recover(hx_disk *disk, uint64_t pinned_bytes, uint64_t pin_limit_bytes)
{
    HX_TRY(open_files(disk, pinned_bytes, pin_limit_bytes));
    hx_lock_acquire(disk->lock);
    hx_status status = recover(disk);
    hx_lock_release(disk->lock);
    return status;
}

static hx_status read_directories(hx_disk *disk, uint32_t count)
{
    HX_TRY(hx_data_dirs_claim(disk->options, &disk->dirs));
    if (disk->dirs.count != count || disk->dirs.items[0].number)
        return HX_FAIL(HX_BUSY, "the data directories changed meanwhile; try again");
    if (disk->dirs.items[0].joined) /* a new store */
        HX_TRY(hx_data_dirs_create(&disk->dirs));
    for (const hx_data_dir *dir = disk->dirs.items; disk->drive_count < count; dir++) {
        hx_drive *drive = &disk->drives[disk->drive_count++];
        *drive = (hx_drive){.disk = disk, .intact_bytes = intact_bytes(disk->options, dir)};
        hx_drive_syncs *syncs = &drive->syncs;
        syncs->asked = syncs->begun = syncs->ended = syncs->flushed = syncs->durable = HX_FIRST_SYNCS;
        hx_list_init(&drive->freed);
        for (size_t i = 0; i < HX_SPARSE_LISTS; i++)
            hx_list_init(&drive->sparse[i]);
    }
    HX_TRY(hx_path_format(&disk->key_db_path, "%s/index.rocksdb", hx_disk_first_dir(disk)));
    return hx_recovery_read(disk, &disk->recovery);
}

hx_status hx_disk_open(const hx_store_options *options, hx_lock *lock, hx_names *names, hx_disk_counters *counters,
                       hx_disk **disk_out)
{
    uint32_t count = hx_disk_drive_count(options->data_dirs);
    if (!count || !*options->data_dirs[0])
        return HX_FAIL(HX_INVALID, "a disk tier needs a --data-dir");
    if (options->disk_bytes < count * MIN_BUDGET_BYTES)
        return HX_FAIL(HX_INVALID, "--disk %s is below the minimum of %u MiB; raise it, or give 0 to turn the tier off",
                       hx_size_format(options->disk_bytes).text, count);
    hx_disk *disk = calloc(1, sizeof *disk);
    if (!disk)
        return HX_OUT_OF_MEMORY();
    disk->lock = lock;
    disk->options = options;
    disk->names = names;
    disk->counters = counters;
    disk->exclusive = true;
    hx_list_init(&disk->segments);
    hx_list_init(&disk->cursors);
    share_budget(disk, options->disk_bytes, count);
    hx_status status = read_directories(disk, count);
    if (status == HX_OK)
        *disk_out = disk;
    else
        hx_disk_close(disk, false);
    return status;
}

void hx_disk_set_owner(hx_disk *disk, const hx_disk_owner *owner)
{
    disk->owner = *owner;
}

void hx_disk_set_exclusive(hx_disk *disk, bool exclusive)
{
    disk->exclusive = exclusive;
    hx_watchdog_wake(disk);
    if (exclusive)
        hx_disk_reclaim_all(disk);
}

static void mark_clean_stop(void *context, hx_status status)
{
    if (status == HX_OK && hx_disk_check_all(context) == HX_OK)
        hx_catalog_mark_clean_stop(context);
}

void hx_disk_finish(hx_disk *disk)
{
    hx_lock_release(disk->lock);
    for (uint32_t i = 0; i < disk->drive_count; i++)
        hx_worker_finish(disk->drives[i].maintenance, INT64_MAX);
    hx_lock_acquire(disk->lock);
    (void)hx_drives_flush(disk, HX_ALL_DRIVES, INT64_MAX); /* a drive that fails is quarantined */
    (void)hx_disk_commit_between(disk, NULL, mark_clean_stop, disk);
}

void hx_disk_close(hx_disk *disk, bool served)
{
    if (!disk)
        return;
    hx_recovery_free(disk->recovery);
    stop_threads(disk);
    hx_lock_acquire(disk->lock);
    hx_disk_set_exclusive(disk, true);
    hx_lock_release(disk->lock);
    hx_loader_close(disk);
    hx_catalog_close(disk);
    hx_segments_destroy(disk);
    hx_key_db_close(disk->key_db);
    for (uint32_t i = 0; i < disk->drive_count; i++)
        hx_arena_close(disk->drives[i].arena);
    if (served) /* so that a copy that was made meanwhile is an old one */
        (void)hx_data_dirs_stamp(&disk->dirs);
    hx_data_dirs_release(&disk->dirs);
    free(disk);
}

hx_disk_sizes hx_disk_sizes_of(const hx_disk *disk)
{
    return (hx_disk_sizes){disk->drive_count, disk->drive_bytes, disk->metadata_budget_bytes};
}

hx_worker *hx_drive_owner(const hx_disk *disk, uint32_t drive)
{
    return disk->drives[drive].owner;
}

hx_worker *hx_drive_maintenance(const hx_disk *disk, uint32_t drive)
{
    return disk->drives[drive].maintenance;
}

hx_disk_counters *hx_disk_counters_of(const hx_disk *disk)
{
    return disk->counters;
}

const char *hx_disk_first_dir(const hx_disk *disk)
{
    return disk->dirs.items[0].path.text;
}

const char *hx_disk_io_method(const hx_disk *disk)
{
    return disk->drives[0].arena->method;
}
