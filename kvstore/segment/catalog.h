/* Keeps the catalog, the log that says which names and segments exist. Changes queue in memory, in order, and one
 * thread appends them. When the log has doubled, a new one is written from memory, a part with each flush. After a
 * failure that is done all at once. With the store's lock, unless a function says otherwise. */
#ifndef HX_KVSTORE_SEGMENT_CATALOG_H
#define HX_KVSTORE_SEGMENT_CATALOG_H

#include "kvstore/segment/segment.h"

/* As a start found it. */
typedef struct hx_catalog_end {
    uint64_t last_sequence, file_bytes;
    bool has_every_record, has_bad_bytes;
} hx_catalog_end;

/* From here on changes queue. It writes nothing yet. */
hx_status hx_catalog_create(hx_disk *disk, const char *dir, hx_catalog_end end);
/* The first flush. It rewrites the catalog, unless `in_a_hurry` and the old one is good enough to go on with. */
void hx_catalog_open(hx_disk *disk, bool in_a_hurry);
/* Needs no lock. */
void hx_catalog_close(hx_disk *disk);

/* Queue a name's or a segment's present state. They do nothing where there is no catalog. The end of a namespace's last
 * name is the end of all its segments too. */
void hx_catalog_name(hx_disk *disk, const hx_name *name, bool exists);
void hx_catalog_segment(hx_disk *disk, const hx_segment *segment);
/* For one that the start has left out. */
void hx_catalog_forget(hx_disk *disk, uint64_t segment_id);

/* So much is queued that a long run of changes should wait for a flush. */
bool hx_catalog_is_behind(const hx_disk *disk);

/* These two let go of the lock meanwhile, and are for the catalog's thread (kvstore/segment/commit.h). */

/* Writes all that is queued, so that it survives the process, and with `durably` a power cut. */
hx_status hx_catalog_flush(hx_disk *disk, bool durably);
/* Records that all has been synced, and that nothing more will be written. */
void hx_catalog_mark_clean_stop(hx_disk *disk);

#endif
