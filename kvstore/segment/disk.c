#include "kvstore/segment/disk.h"

#include "base/log.h"
#include "base/size.h"
#include "kvstore/context/context_thread.h"
#include "kvstore/index/pin.h"
#include "kvstore/segment/catalog.h"
#include "kvstore/segment/drive_health.h"
#include "kvstore/segment/key_db.h"
#include "kvstore/segment/probe.h"
#include "kvstore/segment/recovery.h"
#include "kvstore/segment/segment.h"
#include "kvstore/segment/shrink.h"
#include "kvstore/segment/watchdog.h"
#include "kvstore/transfer/reader.h"
#include "kvstore/transfer/writer.h"

#include <inttypes.h>
#include <libgen.h>
#include <stdlib.h>
#include <sys/statvfs.h>

/* These are for each drive. */
#define MIN_BUDGET_BYTES HX_MIB
#define MAX_DEFAULT_BYTES (16 * HX_GIB)
#define FIXED_METADATA_BYTES (256 * HX_KIB) /* RocksDB's own files, and slack in the catalog */

#define NAMES_METADATA_BYTES (4 * HX_MIB) /* below this, more slack would cost namespaces */
#define MAX_SLACK_BYTES (8 * HX_MIB)
enum { METADATA_SHARE = 32, SLACK_SHARE = 32, DEFAULT_SHARE_OF_FREE = 10 };

static uint32_t count_dirs(const char *const *data_dirs)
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

uint64_t hx_store_default_disk_bytes(const char *const *data_dirs)
{
    uint32_t count = count_dirs(data_dirs);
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

static hx_status open_drives(hx_disk *disk, const hx_store_options *options)
{
    for (uint32_t i = 0; i < disk->drive_count; i++) {
        hx_path path;
        HX_TRY(hx_path_format(&path, "%s/" HX_BLOCK_FILE, disk->dirs.items[i].path.text));
        /* A file that is too long is cut only once its segments have been moved. */
        uint64_t bytes = HX_MAX(disk->drive_bytes, disk->drives[i].intact_bytes);
        HX_TRY(options->inspector ? hx_arena_inspect_file(path.text, bytes, &disk->drives[i].arena)
                                  : hx_arena_open_file(path.text, bytes, options->no_io_uring, &disk->drives[i].arena));
    }
    return HX_OK;
}

static hx_status check_pins(const hx_store *store)
{
    uint64_t pinned = store->counters.tiers[HX_DISK].pinned_bytes, drives = store->disk->drive_count;
    if (pinned <= hx_pins_limit(store, HX_DISK))
        return HX_OK;
    uint64_t each = budget_for(hx_round_up(hx_div_up(pinned * 4, 3 * drives) + 4, HX_DISK_ALIGNMENT));
    return HX_FAIL(HX_NO_SPACE, "named contexts pin %s, so --disk must be at least %" PRIu64 "MiB, not %s",
                   hx_size_format(pinned).text, drives * hx_div_up(each, HX_MIB),
                   hx_size_format(store->options.disk_bytes).text);
}

/* Nothing changes on any drive until the catalog has shown that all is there. */
static hx_status recover(hx_store *store, hx_recovery *recovery)
{
    hx_disk *disk = store->disk;
    const hx_store_options *options = &store->options;
    if (!options->inspector && !options->drops_missing)
        HX_TRY(check_pins(store));
    HX_TRY(hx_data_dirs_create(&disk->dirs));
    HX_TRY(open_drives(disk, options));
    if (options->inspector)
        return hx_recovery_restore(recovery);
    HX_TRY(hx_watchdog_start(store));
    (void)hx_disk_sync(store); /* what a process that was killed left behind; a drive that fails is set aside */
    HX_TRY(hx_write_budget_open(&disk->write_budget, options->daily_write_bytes, disk->dirs.items[0].path.text));
    if (hx_key_db_open(disk->index_path.text, disk->metadata_budget_bytes, &disk->index) != HX_OK)
        hx_log(HX_LOG_WARNING, "%s; going on without the index, which only makes starts slower", hx_last_error());
    return hx_recovery_restore(recovery);
}

static hx_status open_records(hx_store *store)
{
    hx_disk *disk = store->disk;
    const char *dir = disk->dirs.items[0].path.text;
    hx_recovery *recovery;
    uint64_t last_sequence;
    HX_TRY(hx_path_format(&disk->index_path, "%s/index.rocksdb", dir));
    HX_TRY(hx_recovery_read(store, &recovery, &last_sequence));
    hx_status status = recover(store, recovery);
    hx_recovery_free(recovery);
    if (status != HX_OK || store->options.inspector)
        return status;
    disk->syncs++;
    HX_TRY(hx_catalog_open(store, dir, last_sequence));
    /* The catalog must have lost a drive's segments before its number is free for another. */
    if (store->options.drops_missing)
        HX_TRY(hx_error_restore(&disk->catalog_fault.cause));
    HX_TRY(hx_data_dirs_stamp(&disk->dirs));
    HX_TRY(hx_disk_shrink(store));
    hx_probe_all(store);
    return HX_OK;
}

hx_status hx_disk_open(hx_store *store)
{
    const hx_store_options *options = &store->options;
    uint32_t count = count_dirs(options->data_dirs);
    if (!count || !*options->data_dirs[0])
        return HX_FAIL(HX_INVALID, "a disk tier needs a --data-dir");
    if (options->disk_bytes < count * MIN_BUDGET_BYTES)
        return HX_FAIL(HX_INVALID, "--disk %s is below the minimum of %u MiB; raise it, or give 0 to turn the tier off",
                       hx_size_format(options->disk_bytes).text, count);
    hx_disk *disk = store->disk = calloc(1, sizeof *disk);
    if (!disk)
        return HX_OUT_OF_MEMORY();
    for (size_t i = 0; i < HX_SEGMENT_LISTS; i++)
        hx_list_init(&disk->segments[i]);
    share_budget(disk, options->disk_bytes, count);
    HX_TRY(hx_data_dirs_claim(options, &disk->dirs));
    if (disk->dirs.count != count || disk->dirs.items[0].number)
        return HX_FAIL(HX_BUSY, "the data directories changed meanwhile; try again");
    if (disk->dirs.items[0].joined) /* a new store */
        HX_TRY(hx_data_dirs_create(&disk->dirs));
    for (const hx_data_dir *dir = disk->dirs.items; disk->drive_count < count; dir++)
        disk->drives[disk->drive_count++] = (hx_drive){
            .store = store, .intact_bytes = dir->joined ? 0 : hx_data_file_bytes(dir->path.text, HX_BLOCK_FILE)};
    hx_store_lock(store);
    hx_status status = open_records(store);
    hx_store_unlock(store);
    if (status != HX_OK || options->inspector)
        return status;
    for (uint32_t i = 0; i < count; i++)
        HX_TRY(hx_reader_start(store, &disk->drives[i].reader));
    return hx_writer_start(store);
}

void hx_disk_close(hx_store *store)
{
    hx_disk *disk = store->disk;
    if (!disk)
        return;
    bool served = disk->writer != NULL;
    hx_writer_stop(store);
    for (uint32_t i = 0; i < disk->drive_count; i++)
        hx_reader_stop(disk->drives[i].reader);
    hx_store_lock(store);
    hx_probe_finish(store);
    hx_store_unlock(store);
    hx_watchdog_stop(store);
    hx_catalog_close(store);
    hx_contexts_close(store);
    hx_segments_destroy(store);
    hx_key_db_close(disk->index);
    for (uint32_t i = 0; i < disk->drive_count; i++)
        hx_arena_close(disk->drives[i].arena);
    if (served) /* so that a copy that was made meanwhile is an old one */
        (void)hx_data_dirs_stamp(&disk->dirs);
    hx_data_dirs_release(&disk->dirs);
    free(disk);
    store->disk = NULL;
}
