#include "kvstore/segment/metadata/catalog_file.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define SYNCED_FILE "SYNCED"
#define DRAFT_SYNC_BYTES (32 * HX_MIB) /* so that no one flush has to sync a whole draft */
enum { CHUNK_RECORDS = 32 };

typedef struct synced_note {
    uint64_t sequence, checksum;
} synced_note;

typedef struct hx_record_chunk {
    struct hx_record_chunk *next;
    hx_record items[CHUNK_RECORDS];
} chunk;

bool hx_record_list_add(hx_record_list *list, const hx_record *record)
{
    if (list->count % CHUNK_RECORDS == 0) {
        chunk *added = malloc(sizeof *added);
        if (!added)
            return false;
        added->next = NULL;
        *(list->last ? &list->last->next : &list->first) = added;
        list->last = added;
    }
    list->last->items[list->count++ % CHUNK_RECORDS] = *record;
    return true;
}

hx_record *hx_record_list_last(const hx_record_list *list)
{
    return list->last ? &list->last->items[(list->count - 1) % CHUNK_RECORDS] : NULL;
}

void hx_record_list_drain(hx_record_list *list, void (*each)(void *context, const hx_record *record), void *context)
{
    size_t left = list->count;
    for (chunk *own = list->first, *next; own; own = next) {
        for (size_t i = 0; each && i < CHUNK_RECORDS && left; i++, left--)
            each(context, &own->items[i]);
        next = own->next;
        free(own);
    }
    *list = (hx_record_list){0};
}

static hx_status write_records(hx_catalog_files *files, hx_log_file *file, const hx_record_list *records)
{
    char *bytes = malloc(records->count * HX_MAX_ENCODED_RECORD + 1);
    if (!bytes)
        return HX_OUT_OF_MEMORY();
    size_t size = 0, left = records->count;
    for (chunk *own = records->first; own; own = own->next) {
        for (size_t i = 0; i < CHUNK_RECORDS && left; i++, left--) {
            own->items[i].sequence = ++file->last_sequence;
            size += hx_record_encode(&own->items[i], bytes + size);
        }
    }
    hx_status status = hx_file_write_at(file->fd, file->path.text, bytes, size, file->bytes);
    free(bytes);
    files->written_bytes += size;
    file->bytes += size;
    file->unsynced_bytes += size;
    return status;
}

static hx_status sync_file(hx_log_file *file)
{
    file->unsynced_bytes = 0;
    return fdatasync(file->fd) == 0 ? HX_OK : hx_file_fail("sync", file->path.text);
}

static void close_file(hx_log_file *file)
{
    if (file->fd >= 0)
        close(file->fd);
    file->fd = -1;
}

/* It need not be synced, nor even succeed: an older number is still true. */
static void note_synced(hx_catalog_files *files)
{
    synced_note note = {files->log.last_sequence, hx_checksum(&files->log.last_sequence, sizeof note.sequence)};
    if (files->note_fd < 0)
        files->note_fd = open(files->note_path.text, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    if (files->note_fd >= 0)
        (void)hx_file_write_at(files->note_fd, SYNCED_FILE, &note, sizeof note, 0);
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

hx_status hx_catalog_files_init(hx_catalog_files *files, const char *dir, uint64_t log_bytes, uint64_t last_sequence)
{
    *files = (hx_catalog_files){
        .log = {.fd = -1, .bytes = log_bytes, .last_sequence = last_sequence}, .draft.fd = -1, .note_fd = -1};
    HX_TRY(hx_path_format(&files->log.path, "%s/" HX_CATALOG_FILE, dir));
    HX_TRY(hx_path_format(&files->draft.path, "%s.new", files->log.path.text));
    return hx_path_format(&files->note_path, "%s/" SYNCED_FILE, dir);
}

hx_status hx_catalog_files_reopen(hx_catalog_files *files)
{
    unlink(files->draft.path.text);
    files->log.fd = open(files->log.path.text, O_WRONLY | O_CLOEXEC);
    /* A process that was killed may have renamed it and no more. */
    return files->log.fd >= 0 ? hx_file_sync_name(files->log.path.text) : hx_file_fail("open", files->log.path.text);
}

void hx_catalog_files_close(hx_catalog_files *files)
{
    hx_catalog_draft_drop(files);
    close_file(&files->log);
    if (files->note_fd >= 0)
        close(files->note_fd);
}

hx_status hx_catalog_files_append(hx_catalog_files *files, const hx_record_list *records, bool durably)
{
    HX_TRY(write_records(files, &files->log, records));
    if (!durably)
        return HX_OK;
    HX_TRY(sync_file(&files->log));
    note_synced(files);
    return HX_OK;
}

hx_status hx_catalog_draft_begin(hx_catalog_files *files)
{
    hx_log_file *draft = &files->draft;
    close_file(draft);
    draft->bytes = draft->unsynced_bytes = 0;
    draft->last_sequence = files->log.last_sequence;
    draft->fd = open(draft->path.text, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    return draft->fd >= 0 ? HX_OK : hx_file_fail("create", draft->path.text);
}

hx_status hx_catalog_draft_append(hx_catalog_files *files, const hx_record_list *records)
{
    HX_TRY(write_records(files, &files->draft, records));
    return files->draft.unsynced_bytes >= DRAFT_SYNC_BYTES ? sync_file(&files->draft) : HX_OK;
}

hx_status hx_catalog_draft_install(hx_catalog_files *files)
{
    hx_log_file *log = &files->log, *draft = &files->draft;
    HX_TRY(sync_file(draft));
    if (rename(draft->path.text, log->path.text) != 0)
        return hx_file_fail("replace", log->path.text);
    close_file(log);
    *log = (hx_log_file){log->path, draft->fd, draft->bytes, 0, draft->last_sequence};
    draft->fd = -1;
    HX_TRY(hx_file_sync_name(log->path.text));
    note_synced(files);
    return HX_OK;
}

void hx_catalog_draft_drop(hx_catalog_files *files)
{
    if (files->draft.fd >= 0)
        unlink(files->draft.path.text);
    close_file(&files->draft);
}
