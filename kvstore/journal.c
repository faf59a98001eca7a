#include "kvstore/journal.h"

#include "kvstore/disk.h"
#include "kvstore/drive_health.h"
#include "kvstore/format.h"
#include "kvstore/run.h"
#include "kvstore/run_index.h"
#include "kvstore/watchdog.h"
#include "kvstore/writer.h"

#include <fcntl.h>
#include <stdlib.h>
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

struct hx_journal {
    hx_path path;
    records queued;
    bool must_rewrite; /* the file and the queue do not add up to the state in memory */
    uint64_t last_sequence;
    /* The flushing thread's own: */
    int fd, synced_fd;
    bool unsynced;
    uint64_t file_bytes, rewritten_bytes;
};

static hx_record name_record(const hx_name *name, bool exists)
{
    const hx_namespace_spec *spec = &name->space->spec;
    hx_record record = {.type = exists ? HX_RECORD_NAME : HX_RECORD_NAME_DELETED,
                        .name = {spec->fingerprint, spec->layers, spec->kv_heads, spec->head_dim, spec->block_tokens,
                                 spec->dtype, spec->latent_dim, "", ""}};
    memcpy(record.name.tenant, spec->tenant, strlen(spec->tenant));
    memcpy(record.name.name, name->text, strlen(name->text));
    return record;
}

static hx_record run_record(const hx_store *store, const hx_run *run)
{
    uint16_t drive = (uint16_t)store->disk->dirs.items[run->drive].number;
    return (hx_record){.type = HX_RECORD_RUN,
                       .run = {run->id, run->offset, run->slots, drive, run->first_depth, run->live,
                               run->header_checksum, run->space->digest}};
}

static void queue(hx_store *store, hx_record record)
{
    hx_journal *journal = store->disk ? store->disk->journal : NULL;
    if (!journal)
        return;
    records *queued = &journal->queued;
    const hx_record *last = queued->items && queued->count ? &queued->items[queued->count - 1] : NULL;
    if (last && last->type == HX_RECORD_RUN && record.type == HX_RECORD_RUN && last->run.id == record.run.id)
        queued->count--; /* superseded: eviction takes a run slot by slot */
    if (queued->count == queued->capacity && queued->capacity < MAX_QUEUED) {
        hx_record *items = realloc(queued->items, (2 * queued->capacity + 16) * sizeof *items);
        if (items)
            *queued = (records){items, queued->count, 2 * queued->capacity + 16};
    }
    if (queued->items && queued->count < queued->capacity)
        queued->items[queued->count++] = record;
    else
        journal->must_rewrite = true;
    hx_writer_wake(store);
}

void hx_journal_name(hx_store *store, const hx_name *name, bool exists)
{
    queue(store, name_record(name, exists));
}

void hx_journal_run(hx_store *store, const hx_run *run)
{
    queue(store, run_record(store, run));
}

bool hx_journal_has_queued(const hx_store *store)
{
    return store->disk->journal->queued.count > 0;
}

static size_t encode(hx_journal *journal, hx_record record, char *bytes_out)
{
    record.sequence = ++journal->last_sequence;
    return hx_record_encode(&record, bytes_out);
}

/* NULL when out of memory. */
static char *encode_state(hx_store *store, size_t *size_out)
{
    hx_journal *journal = store->disk->journal;
    size_t count = store->name_count + store->disk->run_count + 1, size = 0;
    char *bytes = malloc(count * HX_MAX_ENCODED_RECORD);
    if (!bytes)
        return NULL;
    HX_LIST_EACH (link, &store->names)
        size += encode(journal, name_record(HX_CONTAINER(link, hx_name, link), true), bytes + size);
    for (size_t i = 0; i < HX_RUN_LISTS; i++)
        HX_LIST_EACH (link, &store->disk->runs[i])
            if (HX_CONTAINER(link, hx_run, link)->live)
                size += encode(journal, run_record(store, HX_CONTAINER(link, hx_run, link)), bytes + size);
    *size_out = size;
    return bytes;
}

static char *encode_changes(hx_journal *journal, const records *changes, size_t *size_out)
{
    char *bytes = malloc(changes->count * HX_MAX_ENCODED_RECORD + 1);
    *size_out = 0;
    for (size_t i = 0; bytes && i < changes->count; i++)
        *size_out += encode(journal, changes->items[i], bytes + *size_out);
    return bytes;
}

static hx_status rewrite(hx_journal *journal, const char *bytes, size_t size)
{
    if (journal->fd >= 0)
        close(journal->fd);
    journal->fd = -1;
    HX_TRY(hx_file_replace(journal->path.text, bytes, size));
    journal->fd = open(journal->path.text, O_WRONLY | O_CLOEXEC);
    journal->file_bytes = journal->rewritten_bytes = size;
    journal->unsynced = false;
    return journal->fd >= 0 ? HX_OK : hx_file_fail("open", journal->path.text);
}

static hx_status append(hx_journal *journal, const char *bytes, size_t size, bool durably)
{
    HX_TRY(hx_file_write_at(journal->fd, journal->path.text, bytes, size, journal->file_bytes));
    journal->file_bytes += size;
    journal->unsynced = !durably;
    return !durably || fdatasync(journal->fd) == 0 ? HX_OK : hx_file_fail("sync", journal->path.text);
}

/* It need not be synced, nor even succeed: an older number is still true. */
static void note_synced(const hx_journal *journal)
{
    synced_note note = {journal->last_sequence, hx_checksum(&journal->last_sequence, sizeof note.sequence)};
    if (journal->synced_fd >= 0)
        (void)hx_file_write_at(journal->synced_fd, SYNCED_FILE, &note, sizeof note, 0);
}

uint64_t hx_journal_synced_sequence(const char *dir)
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

hx_status hx_journal_flush(hx_store *store, bool durably)
{
    hx_journal *journal = store->disk->journal;
    records changes = journal->queued;
    hx_watchdog_wake(store);
    if (!changes.count && !journal->must_rewrite && !(durably && journal->unsynced))
        return HX_OK;
    bool whole =
        journal->must_rewrite || journal->file_bytes + changes.count * HX_MAX_ENCODED_RECORD >
                                     2 * journal->rewritten_bytes + SLACK_BYTES + store->disk->catalog_slack_bytes;
    size_t size;
    char *bytes = whole ? encode_state(store, &size) : encode_changes(journal, &changes, &size);
    journal->queued = (records){0};
    journal->must_rewrite = false;
    store->disk->catalog_busy_ns = hx_now_ns();
    hx_store_unlock(store);
    hx_status status = !bytes  ? HX_OUT_OF_MEMORY()
                       : whole ? rewrite(journal, bytes, size)
                               : append(journal, bytes, size, durably);
    if (status == HX_OK && !journal->unsynced)
        note_synced(journal);
    store->counters.disk_written_bytes += bytes ? size : 0;
    for (size_t i = 0; i < changes.count; i++)
        if (changes.items[i].type == HX_RECORD_RUN && !changes.items[i].run.live)
            hx_run_index_delete(store->disk->index, changes.items[i].run.id);
    free(changes.items);
    free(bytes);
    hx_store_lock(store);
    journal->must_rewrite = journal->must_rewrite || status != HX_OK;
    hx_catalog_note(store, status);
    return status;
}

hx_status hx_journal_sync_runs(hx_store *store)
{
    hx_status status = hx_disk_sync(store);
    store->disk->failed_syncs += status != HX_OK;
    if (status != HX_OK)
        hx_runs_drop_unsynced(store);
    HX_TRY(status);
    HX_TRY(hx_journal_flush(store, true));
    store->disk->syncs++;
    return HX_OK;
}

void hx_journal_mark_clean_stop(hx_store *store)
{
    uint64_t last_unchecked_id = 0;
    for (size_t i = 0; i < HX_RUN_LISTS; i++)
        HX_LIST_EACH (link, &store->disk->runs[i])
            if (HX_CONTAINER(link, hx_run, link)->unchecked)
                last_unchecked_id = HX_MAX(last_unchecked_id, HX_CONTAINER(link, hx_run, link)->id);
    hx_journal *journal = store->disk->journal;
    char bytes[HX_MAX_ENCODED_RECORD];
    hx_record mark = {.type = HX_RECORD_RUN, .run = {.id = HX_CLEAN_STOP_ID, .offset = last_unchecked_id}};
    size_t size = encode(journal, mark, bytes);
    hx_store_unlock(store);
    (void)append(journal, bytes, size, false); /* without it, the next purge only has more to read */
    hx_store_lock(store);
}

hx_status hx_journal_open(hx_store *store, const char *dir, uint64_t last_sequence)
{
    hx_journal *journal = store->disk->journal = malloc(sizeof *journal);
    if (!journal)
        return HX_OUT_OF_MEMORY();
    *journal = (hx_journal){.must_rewrite = true, .last_sequence = last_sequence, .fd = -1, .synced_fd = -1};
    hx_path synced;
    HX_TRY(hx_path_format(&journal->path, "%s/" HX_CATALOG_FILE, dir));
    HX_TRY(hx_path_format(&synced, "%s/" SYNCED_FILE, dir));
    journal->synced_fd = open(synced.text, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    /* If that fails, the old catalog is still true, and stays so: nothing is written over until a flush succeeds. */
    (void)hx_journal_flush(store, true);
    return HX_OK;
}

void hx_journal_close(hx_store *store)
{
    hx_journal *journal = store->disk->journal;
    if (!journal)
        return;
    if (journal->fd >= 0)
        close(journal->fd);
    if (journal->synced_fd >= 0)
        close(journal->synced_fd);
    free(journal->queued.items);
    free(journal);
    store->disk->journal = NULL;
}
