/* A draft has the names as they were when it began, each segment as it was when a cursor passed it, and every change
 * since it began. Since a segment's last record is its state, those add up to the present once the cursor has ended. */
#include "kvstore/segment/catalog.h"

#include "kvstore/segment/drive_health.h"
#include "kvstore/segment/metadata/catalog_file.h"
#include "kvstore/segment/metadata/name_records.h"
#include "kvstore/segment/private.h"
#include "kvstore/segment/watchdog.h"

#include <stdlib.h>

enum { MAX_QUEUED = 65536, SLACK_BYTES = 32 * 1024, DRAFT_STEP_SEGMENTS = 4096 };
/* Few, since what a flush frees all at once makes a later malloc under the lock slow. */
enum { BEHIND_RECORDS = 256 };

struct hx_catalog {
    hx_record_list queued;
    bool must_rewrite;  /* the log and the queue do not add up to the state in memory, */
    bool lost_a_change; /* and nor would the draft */
    bool drafting;
    hx_segment_cursor cursor; /* while drafting */
    uint64_t rewrite_at_bytes;
    hx_catalog_end found;
    hx_catalog_files files; /* the flushing thread's own */
};

/* What one flush writes. */
typedef struct flush_step {
    hx_record_list earlier; /* changes from before this step of a draft, which lets go of the lock */
    hx_record_list state, changes;
    bool begins_draft, drafts, ends_draft, appends, durably;
} flush_step;

static hx_record segment_record(const hx_disk *disk, const hx_segment *segment)
{
    uint16_t drive = (uint16_t)disk->dirs.items[segment->drive].number;
    return (hx_record){.type = HX_RECORD_SEGMENT,
                       .segment = {segment->id, segment->offset, segment->slots, drive, segment->first_depth,
                                   segment->live | segment->unloaded, segment->header_checksum,
                                   segment->space->digest}};
}

static hx_record stop_mark(uint64_t last_unchecked_id)
{
    return (hx_record){.type = HX_RECORD_SEGMENT, .segment = {.id = HX_CLEAN_STOP_ID, .offset = last_unchecked_id}};
}

static void queue(hx_disk *disk, hx_record record)
{
    hx_catalog *catalog = disk ? disk->catalog : NULL;
    if (!catalog)
        return;
    hx_record *last = hx_record_list_last(&catalog->queued);
    if (last && last->type == HX_RECORD_SEGMENT && record.type == HX_RECORD_SEGMENT &&
        last->segment.id == record.segment.id)
        last->segment = record.segment; /* superseded: eviction takes a segment slot by slot */
    else if (catalog->queued.count == MAX_QUEUED || !hx_record_list_add(&catalog->queued, &record))
        catalog->must_rewrite = catalog->lost_a_change = true;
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
    /* A later namespace of the same spec would inherit what a deleted one recorded. */
    if (segment->space->names || !(segment->live | segment->unloaded))
        queue(disk, segment_record(disk, segment));
}

void hx_catalog_forget(hx_disk *disk, uint64_t segment_id)
{
    queue(disk, (hx_record){.type = HX_RECORD_SEGMENT, .segment.id = segment_id});
}

bool hx_catalog_is_behind(const hx_disk *disk)
{
    return disk && disk->catalog && disk->catalog->queued.count > BEHIND_RECORDS && !disk->catalog->must_rewrite;
}

static hx_record_list take_queued(hx_catalog *catalog)
{
    hx_record_list queued = catalog->queued;
    catalog->queued = (hx_record_list){0};
    return queued;
}

static void stop_drafting(hx_catalog *catalog)
{
    if (catalog->drafting)
        hx_segment_cursor_end(&catalog->cursor);
    catalog->drafting = false;
}

static hx_status begin_draft(hx_disk *disk, flush_step *step)
{
    hx_catalog *catalog = disk->catalog;
    stop_drafting(catalog);
    hx_segment_cursor_start(disk, &catalog->cursor);
    catalog->drafting = step->begins_draft = true;
    catalog->lost_a_change = false;
    HX_LIST_EACH (link, &disk->names->list) {
        hx_record own[HX_MAX_NAME_RECORDS];
        for (size_t i = 0, count = hx_name_records(HX_CONTAINER(link, hx_name, link), true, own); i < count; i++)
            if (!hx_record_list_add(&step->state, &own[i]))
                return HX_OUT_OF_MEMORY();
    }
    return HX_OK;
}

/* It goes faster than the changes come, which bounds both files. */
static hx_status advance_draft(hx_disk *disk, flush_step *step)
{
    hx_catalog *catalog = disk->catalog;
    for (size_t left = HX_MAX(DRAFT_STEP_SEGMENTS, 4 * step->earlier.count); left > 0; left--) {
        hx_lock_yield(disk->lock);
        const hx_segment *segment = hx_segment_cursor_next(disk, &catalog->cursor);
        if (!segment) {
            step->ends_draft = !catalog->lost_a_change;
            break;
        }
        if (segment->space->names && (segment->live | segment->unloaded)) {
            hx_record record = segment_record(disk, segment);
            if (!hx_record_list_add(&step->state, &record))
                return HX_OUT_OF_MEMORY();
        }
    }
    return HX_OK;
}

static hx_status plan_step(hx_disk *disk, flush_step *step)
{
    hx_catalog *catalog = disk->catalog;
    bool is_long = catalog->files.log.bytes + catalog->queued.count * HX_MAX_ENCODED_RECORD > catalog->rewrite_at_bytes;
    if (catalog->drafting ? catalog->lost_a_change : catalog->must_rewrite || is_long)
        HX_TRY(begin_draft(disk, step));
    step->drafts = catalog->drafting;
    if (step->drafts) {
        step->earlier = take_queued(catalog);
        HX_TRY(advance_draft(disk, step));
    }
    step->changes = take_queued(catalog);
    step->appends = !catalog->must_rewrite && !step->ends_draft;
    return HX_OK;
}

/* Without the lock, as is the next. */
static hx_status write_step(hx_catalog_files *files, const flush_step *step)
{
    /* The later changes may show that blocks have left a segment, so the record of their new one is synced first. */
    if (step->appends && step->earlier.count)
        HX_TRY(hx_catalog_files_append(files, &step->earlier, step->durably && step->changes.count));
    if (step->appends)
        HX_TRY(hx_catalog_files_append(files, &step->changes, step->durably));
    if (step->begins_draft)
        HX_TRY(hx_catalog_draft_begin(files));
    if (!step->drafts)
        return HX_OK;
    if (!step->begins_draft)
        HX_TRY(hx_catalog_draft_append(files, &step->earlier));
    HX_TRY(hx_catalog_draft_append(files, &step->state));
    HX_TRY(hx_catalog_draft_append(files, &step->changes));
    return step->ends_draft ? hx_catalog_draft_install(files) : HX_OK;
}

static void forget_keys(void *key_db, const hx_record *record)
{
    if (record->type == HX_RECORD_SEGMENT && !record->segment.live)
        hx_key_db_delete(key_db, record->segment.id);
}

static void rewrite_when_doubled(hx_disk *disk, uint64_t bytes)
{
    disk->catalog->rewrite_at_bytes = 2 * bytes + SLACK_BYTES + disk->catalog_slack_bytes;
}

static hx_status run_step(hx_disk *disk, bool durably)
{
    hx_catalog *catalog = disk->catalog;
    flush_step step = {.durably = durably};
    uint64_t written_bytes = catalog->files.written_bytes;
    hx_status status = plan_step(disk, &step);
    disk->catalog_busy_ns = hx_now_ns();
    hx_watchdog_wake(disk);
    hx_lock_release(disk->lock);
    if (status == HX_OK)
        status = write_step(&catalog->files, &step);
    if (status != HX_OK)
        hx_catalog_draft_drop(&catalog->files);
    disk->counters->written_bytes += catalog->files.written_bytes - written_bytes;
    hx_record_list_drain(&step.earlier, forget_keys, disk->key_db);
    hx_record_list_drain(&step.changes, forget_keys, disk->key_db);
    hx_record_list_drain(&step.state, NULL, NULL);
    hx_lock_acquire(disk->lock);
    if (status != HX_OK || step.ends_draft) {
        stop_drafting(catalog);
        catalog->must_rewrite = status != HX_OK || catalog->lost_a_change;
        rewrite_when_doubled(disk, catalog->files.log.bytes);
    }
    return status;
}

hx_status hx_catalog_flush(hx_disk *disk, bool durably)
{
    hx_catalog *catalog = disk->catalog;
    hx_watchdog_wake(disk);
    if (!catalog->queued.count && !catalog->must_rewrite && !(durably && catalog->files.log.unsynced_bytes))
        return HX_OK;
    hx_status status;
    do
        status = run_step(disk, durably);
    while (status == HX_OK && catalog->must_rewrite);
    hx_catalog_note(disk, status);
    return status;
}

void hx_catalog_mark_clean_stop(hx_disk *disk)
{
    uint64_t last_unchecked_id = 0;
    hx_segment_cursor cursor;
    hx_segment_cursor_start(disk, &cursor);
    for (const hx_segment *segment; (segment = hx_segment_cursor_next(disk, &cursor)); hx_lock_yield(disk->lock))
        if (segment->unchecked)
            last_unchecked_id = HX_MAX(last_unchecked_id, segment->id);
    hx_segment_cursor_end(&cursor);
    hx_record mark = stop_mark(last_unchecked_id);
    hx_record_list records = {0};
    hx_lock_release(disk->lock);
    if (hx_record_list_add(&records, &mark)) /* without it, the next purge only has more to read */
        (void)hx_catalog_files_append(&disk->catalog->files, &records, false);
    hx_record_list_drain(&records, NULL, NULL);
    hx_lock_acquire(disk->lock);
}

hx_status hx_catalog_create(hx_disk *disk, const char *dir, hx_catalog_end end)
{
    hx_catalog *catalog = disk->catalog = calloc(1, sizeof *catalog);
    if (!catalog)
        return HX_OUT_OF_MEMORY();
    catalog->found = end;
    return hx_catalog_files_init(&catalog->files, dir, end.file_bytes, end.last_sequence);
}

void hx_catalog_open(hx_disk *disk, bool in_a_hurry)
{
    hx_catalog *catalog = disk->catalog;
    hx_lock_release(disk->lock);
    bool goes_on = in_a_hurry && catalog->found.has_every_record && hx_catalog_files_reopen(&catalog->files) == HX_OK;
    hx_lock_acquire(disk->lock);
    if (goes_on)
        queue(disk, stop_mark(UINT64_MAX)); /* the last clean stop must not vouch for what is written now */
    else
        catalog->must_rewrite = true;
    if (!catalog->found.has_bad_bytes)
        rewrite_when_doubled(disk, disk->segment_count * HX_ENCODED_SEGMENT_RECORD);
    /* If that fails, the old catalog is still true, and stays so: nothing is written over until a flush succeeds. */
    (void)hx_catalog_flush(disk, true);
}

void hx_catalog_close(hx_disk *disk)
{
    hx_catalog *catalog = disk->catalog;
    if (!catalog)
        return;
    stop_drafting(catalog);
    hx_catalog_files_close(&catalog->files);
    hx_record_list_drain(&catalog->queued, NULL, NULL);
    free(catalog);
    disk->catalog = NULL;
}
