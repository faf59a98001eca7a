#include "kvstore/disk.h"

#include "base/size.h"
#include "kvstore/format.h"
#include "kvstore/journal.h"
#include "kvstore/reader.h"
#include "kvstore/recovery.h"
#include "kvstore/run.h"
#include "kvstore/run_index.h"
#include "kvstore/writer.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define MIN_BUDGET_BYTES HX_MIB
#define MAX_DEFAULT_BYTES (16 * HX_GIB)
#define FIXED_METADATA_BYTES (256 * HX_KIB) /* RocksDB's own files, and slack in the catalog */
enum { METADATA_SHARE = 32, DEFAULT_SHARE_OF_FREE = 10 };

static const char FORMAT_PREFIX[] = "helixkv-data ";

typedef struct paths {
    hx_path lock, format, catalog, blocks, index;
} paths;

static hx_status name_files(const char *dir, paths *files)
{
    HX_TRY(hx_path_format(&files->lock, "%s/LOCK", dir));
    HX_TRY(hx_path_format(&files->format, "%s/FORMAT", dir));
    HX_TRY(hx_path_format(&files->catalog, "%s/catalog.log", dir));
    HX_TRY(hx_path_format(&files->blocks, "%s/blocks.dat", dir));
    return hx_path_format(&files->index, "%s/index.rocksdb", dir);
}

static uint64_t file_bytes(const char *path)
{
    struct stat file;
    return stat(path, &file) == 0 ? (uint64_t)file.st_size : 0;
}

static uint64_t block_file_bytes(uint64_t budget_bytes)
{
    return hx_round_down((budget_bytes - FIXED_METADATA_BYTES) / METADATA_SHARE * (METADATA_SHARE - 1),
                         HX_DISK_ALIGNMENT);
}

uint64_t hx_store_default_disk_bytes(const char *data_dir)
{
    paths files;
    if (name_files(data_dir, &files) != HX_OK)
        return MIN_BUDGET_BYTES; /* opening it reports the cause */
    uint64_t before = file_bytes(files.blocks.text);
    if (before) { /* a budget that gives the file its present size, and a round one if there is one */
        uint64_t least = hx_div_up(before, METADATA_SHARE - 1) * METADATA_SHARE + FIXED_METADATA_BYTES;
        uint64_t round = hx_round_up(least, HX_MIB);
        return block_file_bytes(round) == before ? round : HX_MAX(least, MIN_BUDGET_BYTES);
    }
    /* The directory may not exist yet, so ask about its nearest ancestor that does. */
    struct statvfs volume = {0};
    char *dir = dirname(files.lock.text);
    while (statvfs(dir, &volume) != 0 && strlen(dir) > 1)
        dir = dirname(dir);
    uint64_t share = (uint64_t)volume.f_bavail * volume.f_frsize / DEFAULT_SHARE_OF_FREE;
    return HX_MAX(hx_round_down(HX_MIN(share, MAX_DEFAULT_BYTES), HX_MIB), MIN_BUDGET_BYTES);
}

/* HX_NOT_FOUND means that the directory is new. */
static hx_status check_format(const char *dir, const paths *files)
{
    char *text;
    size_t size, prefix = strlen(FORMAT_PREFIX);
    hx_status status = hx_file_read(files->format.text, HX_KIB, &text, &size);
    if (status == HX_NOT_FOUND && (file_bytes(files->catalog.text) || file_bytes(files->blocks.text)))
        return HX_FAIL(HX_CORRUPT, "%s has data files but no FORMAT file; restore that, or use another --data-dir",
                       dir);
    HX_TRY(status);
    unsigned long version = strncmp(text, FORMAT_PREFIX, prefix) ? 0 : strtoul(text + prefix, NULL, 10);
    free(text);
    if (version > HX_FORMAT_VERSION)
        return HX_FAIL(HX_UNSUPPORTED,
                       "%s has format %lu, newer than this release's %d; upgrade helixkv or use "
                       "another --data-dir",
                       dir, version, HX_FORMAT_VERSION);
    if (version < 1)
        return HX_FAIL(HX_CORRUPT, "%s is damaged or not helixkv's; use another --data-dir", files->format.text);
    return HX_OK;
}

static hx_status claim_directory(hx_disk *disk, const char *dir, const paths *files)
{
    HX_TRY(hx_dir_create(dir, 0700));
    disk->lock_fd = open(files->lock.text, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (disk->lock_fd < 0)
        return hx_file_fail("open", files->lock.text);
    /* The kernel lets go of it when the process dies, however that happens. */
    if (flock(disk->lock_fd, LOCK_EX | LOCK_NB) != 0) {
        if (errno != EWOULDBLOCK)
            return hx_file_fail("lock", files->lock.text);
        return HX_FAIL(HX_BUSY, "%s is locked by another helixkv process; stop that or use another --data-dir", dir);
    }
    hx_status status = check_format(dir, files);
    if (status != HX_NOT_FOUND)
        return status;
    char text[32];
    int length = snprintf(text, sizeof text, "%s%d\n", FORMAT_PREFIX, HX_FORMAT_VERSION);
    return hx_file_replace(files->format.text, text, (size_t)length);
}

hx_status hx_disk_open(hx_store *store)
{
    const hx_store_options *options = &store->options;
    if (options->disk_bytes < MIN_BUDGET_BYTES)
        return HX_FAIL(HX_INVALID, "--disk %s is below the minimum of 1 MiB; raise it, or give 0 to turn the tier off",
                       hx_size_format(options->disk_bytes).text);
    if (!options->data_dir || !*options->data_dir)
        return HX_FAIL(HX_INVALID, "a disk tier needs a --data-dir");
    paths files;
    HX_TRY(name_files(options->data_dir, &files));
    hx_disk *disk = store->disk = calloc(1, sizeof *disk);
    if (!disk)
        return HX_OUT_OF_MEMORY();
    uint64_t capacity = block_file_bytes(options->disk_bytes);
    disk->lock_fd = -1;
    disk->metadata_budget_bytes = options->disk_bytes - capacity - FIXED_METADATA_BYTES / 2;
    hx_list_init(&disk->runs);
    HX_TRY(claim_directory(disk, options->data_dir, &files));
    /* The file may have lost its end, or be about to: the runs there are gone. */
    uint64_t intact_bytes = HX_MIN(file_bytes(files.blocks.text), capacity), last_sequence;
    HX_TRY(hx_tier_open_disk(files.blocks.text, capacity, options->no_io_uring, &disk->tier));
    HX_TRY(hx_run_index_open(files.index.text, disk->metadata_budget_bytes, &disk->index));
    HX_TRY(hx_recover(store, files.catalog.text, intact_bytes, &last_sequence));
    HX_TRY(hx_journal_open(store, files.catalog.text, last_sequence));
    HX_TRY(hx_reader_start(store));
    return hx_writer_start(store);
}

void hx_disk_close(hx_store *store)
{
    hx_disk *disk = store->disk;
    if (!disk)
        return;
    hx_writer_stop(store);
    hx_reader_stop(store);
    hx_journal_close(store);
    hx_runs_destroy(store);
    hx_run_index_close(disk->index);
    hx_tier_close(disk->tier);
    if (disk->lock_fd >= 0)
        close(disk->lock_fd);
    free(disk);
    store->disk = NULL;
}
