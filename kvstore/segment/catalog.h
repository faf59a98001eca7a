/* Keeps the catalog, the log that says which names and segments exist. Changes queue in memory, in order, and the
 * catalog's thread appends them. When the log has doubled, or an append has failed, it is rewritten from memory. With
 * the store's lock, unless a function says otherwise. */
#ifndef HX_KVSTORE_SEGMENT_CATALOG_H
#define HX_KVSTORE_SEGMENT_CATALOG_H

#include "kvstore/segment/segment.h"

/* Opening rewrites the catalog, which drops a torn end. Closing needs no lock. */
hx_status hx_catalog_open(hx_disk *disk, const char *dir, uint64_t last_sequence);
void hx_catalog_close(hx_disk *disk);
/* A sequence number that the catalog in `dir` is known to have reached durably, or 0. One that ends before it has been
 * cut short, and not by a crash. Needs no lock. */
uint64_t hx_catalog_synced_sequence(const char *dir);

/* Queue a name's or a segment's present state. They do nothing where there is no catalog. */
void hx_catalog_name(hx_disk *disk, const hx_name *name, bool exists);
void hx_catalog_segment(hx_disk *disk, const hx_segment *segment);

/* These two let go of the lock meanwhile, and are for the catalog's thread (kvstore/segment/commit.h). */

/* Writes all that is queued, so that it survives the process, and with `durably` a power cut. */
hx_status hx_catalog_flush(hx_disk *disk, bool durably);
/* Records that all has been synced, and that nothing more will be written. */
void hx_catalog_mark_clean_stop(hx_disk *disk);

#endif
