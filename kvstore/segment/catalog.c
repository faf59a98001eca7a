#include "kvstore/segment/catalog.h"

#include "kvstore/segment/data_dirs.h"
#include "kvstore/segment/drive_health.h"
#include "kvstore/segment/format.h"
#include "kvstore/segment/key_db.h"
#include "kvstore/segment/name_records.h"
#include "kvstore/segment/private.h"
#include "kvstore/segment/watchdog.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SYNCED_FILE "SYNCED"
enum { MAX_QUEUED = 65536, SLACK_BYTES = 32 * 1024 };

typedef struct synced_note {
    uint64_t sequence, checksum;
} synced_note;

typedef struct records {
    hx_record *items;
    size_t count, capacity;
} records;

struct hx_catalog {
    hx_path path;
    records queued;
    bool must_rewrite; /* the file and the queue do not add up to the state in memory */
    uint64_t last_sequence;
    /* The flushing thread's own: */
    int fd, synced_fd;
    bool unsynced;
    uint64_t file_bytes, rewritten_bytes;
};

static hx_record segment_record(const hx_disk *disk, const hx_segment *segment)
{
    uint16_t drive = (uint16_t)disk->dirs.items[segment->drive].number;
    return (hx_record){.type = HX_RECORD_SEGMENT,
                       .segment = {segment->id, segment->offset, segment->slots, drive, segment->first_depth,
                                   segment->live, segment->header_checksum, segment->space->digest}};
}

static void queue(hx_disk *disk, hx_record record)
{
    hx_catalog *catalog = disk ? disk->catalog : NULL;
    if (!catalog)
        return;
    records *queued = &catalog->queued;
    const hx_record *last = queued->items && queued->count ? &queued->items[queued->count - 1] : NULL;
    if (last && last->type == HX_RECORD_SEGMENT && record.type == HX_RECORD_SEGMENT &&
        last->segment.id == record.segment.id)
        queued->count--; /* superseded: eviction takes a segment slot by slot */
    if (queued->count == queued->capacity && queued->capacity < MAX_QUEUED) {
        hx_record *items = realloc(queued->items, (2 * queued->capacity + 16) * sizeof *items);
        if (items)
            *queued = (records){items, queued->count, 2 * queued->capacity + 16};
    }
    if (queued->items && queued->count < queued->capacity)
        queued->items[queued->count++] = record;
    else
        catalog->must_rewrite = true;
    hx_commit_soon(disk, false);
}

void hx_catalog_name(hx_disk *disk, const hx_name *name, bool exists)
{
    hx_record own[HX_MAX_NAME_RECORDS];
    for (size_t i = 0, count = hx_name_records(name, exists, own); i < count; i++)
        queue(disk, own[i]);
}

void hx_catalog_segment(hx_disk *disk, const hx_segment *segment)
{
    queue(disk, segment_record(disk, segment));
}

static size_t encode(hx_catalog *catalog, hx_record record, char *bytes_out)
{
    record.sequence = ++catalog->last_sequence;
    return hx_record_encode(&record, bytes_out);
}

/* NULL when out of memory. */
static char *encode_state(hx_disk *disk, size_t *size_out)
{
    hx_catalog *catalog = disk->catalog;
    size_t count = disk->names->count * HX_MAX_NAME_RECORDS + disk->segment_count + 1, size = 0;
    char *bytes = malloc(count * HX_MAX_ENCODED_RECORD);
    if (!bytes)
        return NULL;
    HX_LIST_EACH (link, &disk->names->list) {
        hx_record own[HX_MAX_NAME_RECORDS];
        for (size_t i = 0, end = hx_name_records(HX_CONTAINER(link, hx_name, link), true, own); i < end; i++)
            size += encode(catalog, own[i], bytes + size);
    }
    HX_LIST_EACH (link, &disk->segments)
        if (HX_CONTAINER(link, hx_segment, link)->live)
            size += encode(catalog, segment_record(disk, HX_CONTAINER(link, hx_segment, link)), bytes + size);
    *size_out = size;
    return bytes;
}

static char *encode_changes(hx_catalog *catalog, const records *changes, size_t *size_out)
{
    char *bytes = malloc(changes->count * HX_MAX_ENCODED_RECORD + 1);
    *size_out = 0;
    for (size_t i = 0; bytes && i < changes->count; i++)
        *size_out += encode(catalog, changes->items[i], bytes + *size_out);
    return bytes;
}

static hx_status rewrite(hx_catalog *catalog, const char *bytes, size_t size)
{
    if (catalog->fd >= 0)
        close(catalog->fd);
    catalog->fd = -1;
    HX_TRY(hx_file_replace(catalog->path.text, bytes, size));
    catalog->fd = open(catalog->path.text, O_WRONLY | O_CLOEXEC);
    catalog->file_bytes = catalog->rewritten_bytes = size;
    catalog->unsynced = false;
    return catalog->fd >= 0 ? HX_OK : hx_file_fail("open", catalog->path.text);
}

static hx_status append(hx_catalog *catalog, const char *bytes, size_t size, bool durably)
{
    HX_TRY(hx_file_write_at(catalog->fd, catalog->path.text, bytes, size, catalog->file_bytes));
    catalog->file_bytes += size;
    catalog->unsynced = !durably;
    return !durably || fdatasync(catalog->fd) == 0 ? HX_OK : hx_file_fail("sync", catalog->path.text);
}

/* It need not be synced, nor even succeed: an older number is still true. */
static void note_synced(const hx_catalog *catalog)
{
    synced_note note = {catalog->last_sequence, hx_checksum(&catalog->last_sequence, sizeof note.sequence)};
    if (catalog->synced_fd >= 0)
        (void)hx_file_write_at(catalog->synced_fd, SYNCED_FILE, &note, sizeof note, 0);
}

uint64_t hx_catalog_synced_sequence(const char *dir)
{
    hx_path path;
    char *bytes;
    size_t size;
    synced_note note = {0};
    if (hx_path_format(&path, "%s/" SYNCED_FILE, dir) != HX_OK ||
        hx_file_read(path.text, sizeof note, &bytes, &size) != HX_OK)
        return 0;
    memcpy(&note, bytes, size);
    free(bytes);
    return note.checksum == hx_checksum(&note.sequence, sizeof note.sequence) ? note.sequence : 0;
}

hx_status hx_catalog_flush(hx_disk *disk, bool durably)
{
    hx_catalog *catalog = disk->catalog;
    records changes = catalog->queued;
    hx_watchdog_wake(disk);
    if (!changes.count && !catalog->must_rewrite && !(durably && catalog->unsynced))
        return HX_OK;
    bool whole = catalog->must_rewrite || catalog->file_bytes + changes.count * HX_MAX_ENCODED_RECORD >
                                              2 * catalog->rewritten_bytes + SLACK_BYTES + disk->catalog_slack_bytes;
    size_t size;
    char *bytes = whole ? encode_state(disk, &size) : encode_changes(catalog, &changes, &size);
    catalog->queued = (records){0};
    catalog->must_rewrite = false;
    disk->catalog_busy_ns = hx_now_ns();
    hx_lock_release(disk->lock);
    hx_status status = !bytes  ? HX_OUT_OF_MEMORY()
                       : whole ? rewrite(catalog, bytes, size)
                               : append(catalog, bytes, size, durably);
    if (status == HX_OK && !catalog->unsynced)
        note_synced(catalog);
    disk->counters->written_bytes += bytes ? size : 0;
    for (size_t i = 0; i < changes.count; i++)
        if (changes.items[i].type == HX_RECORD_SEGMENT && !changes.items[i].segment.live)
            hx_key_db_delete(disk->key_db, changes.items[i].segment.id);
    free(changes.items);
    free(bytes);
    hx_lock_acquire(disk->lock);
    catalog->must_rewrite = catalog->must_rewrite || status != HX_OK;
    hx_catalog_note(disk, status);
    return status;
}

void hx_catalog_mark_clean_stop(hx_disk *disk)
{
    uint64_t last_unchecked_id = 0;
    HX_LIST_EACH (link, &disk->segments)
        if (HX_CONTAINER(link, hx_segment, link)->unchecked)
            last_unchecked_id = HX_MAX(last_unchecked_id, HX_CONTAINER(link, hx_segment, link)->id);
    hx_catalog *catalog = disk->catalog;
    char bytes[HX_MAX_ENCODED_RECORD];
    hx_record mark = {.type = HX_RECORD_SEGMENT, .segment = {.id = HX_CLEAN_STOP_ID, .offset = last_unchecked_id}};
    size_t size = encode(catalog, mark, bytes);
    hx_lock_release(disk->lock);
    (void)append(catalog, bytes, size, false); /* without it, the next purge only has more to read */
    hx_lock_acquire(disk->lock);
}

hx_status hx_catalog_open(hx_disk *disk, const char *dir, uint64_t last_sequence)
{
    hx_catalog *catalog = disk->catalog = malloc(sizeof *catalog);
    if (!catalog)
        return HX_OUT_OF_MEMORY();
    *catalog = (hx_catalog){.must_rewrite = true, .last_sequence = last_sequence, .fd = -1, .synced_fd = -1};
    hx_path synced;
    HX_TRY(hx_path_format(&catalog->path, "%s/" HX_CATALOG_FILE, dir));
    HX_TRY(hx_path_format(&synced, "%s/" SYNCED_FILE, dir));
    catalog->synced_fd = open(synced.text, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    /* If that fails, the old catalog is still true, and stays so: nothing is written over until a flush succeeds. */
    (void)hx_catalog_flush(disk, true);
    return HX_OK;
}

void hx_catalog_close(hx_disk *disk)
{
    hx_catalog *catalog = disk->catalog;
    if (!catalog)
        return;
    if (catalog->fd >= 0)
        close(catalog->fd);
    if (catalog->synced_fd >= 0)
        close(catalog->synced_fd);
    free(catalog->queued.items);
    free(catalog);
    disk->catalog = NULL;
}
