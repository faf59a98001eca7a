/* The catalog's files: the log, the draft of the next one, and the note of how far the log has been synced. For one
 * thread at a time, which needs no lock. */
#ifndef HX_KVSTORE_SEGMENT_METADATA_CATALOG_FILE_H
#define HX_KVSTORE_SEGMENT_METADATA_CATALOG_FILE_H

#include "base/file.h"
#include "kvstore/segment/metadata/format.h"

/* Records in order, with no sequence numbers yet. No call copies those that are there. Zeroed is empty. */
typedef struct hx_record_list {
    struct hx_record_chunk *first, *last;
    size_t count;
} hx_record_list;

/* False when out of memory. */
bool hx_record_list_add(hx_record_list *list, const hx_record *record);
/* NULL if it is empty. */
hx_record *hx_record_list_last(const hx_record_list *list);
/* Empties it, and tells `each` of every record unless that is NULL. */
void hx_record_list_drain(hx_record_list *list, void (*each)(void *context, const hx_record *record), void *context);

typedef struct hx_log_file {
    hx_path path;
    int fd; /* or -1 */
    uint64_t bytes, unsynced_bytes, last_sequence;
} hx_log_file;

typedef struct hx_catalog_files {
    hx_log_file log, draft;
    hx_path note_path;
    int note_fd;
    uint64_t written_bytes; /* in all */
} hx_catalog_files;

/* Opens nothing yet. Close them after a failure too. */
hx_status hx_catalog_files_init(hx_catalog_files *files, const char *dir, uint64_t log_bytes, uint64_t last_sequence);
/* To go on with the log that is there. */
hx_status hx_catalog_files_reopen(hx_catalog_files *files);
/* Drops any draft. */
void hx_catalog_files_close(hx_catalog_files *files);

hx_status hx_catalog_files_append(hx_catalog_files *files, const hx_record_list *records, bool durably);

/* In place of any other. */
hx_status hx_catalog_draft_begin(hx_catalog_files *files);
hx_status hx_catalog_draft_append(hx_catalog_files *files, const hx_record_list *records);
/* Makes it the log, durably. */
hx_status hx_catalog_draft_install(hx_catalog_files *files);
void hx_catalog_draft_drop(hx_catalog_files *files);

/* A sequence number that the catalog in `dir` is known to have reached durably, or 0. One that ends before it has been
 * cut short, and not by a crash. */
uint64_t hx_catalog_synced_sequence(const char *dir);

#endif
