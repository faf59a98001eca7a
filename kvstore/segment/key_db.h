/* The key database, which users know as index.rocksdb: each segment's keys, so that a restart need not read a header
 * from every segment. It holds only copies. An entry that is missing or stale is read from its segment again, so it is
 * never synced, its failures cost only time, and a damaged database is replaced. NULL is one that keeps nothing. Needs
 * no lock. */
#ifndef HX_KVSTORE_SEGMENT_KEY_DB_H
#define HX_KVSTORE_SEGMENT_KEY_DB_H

#include "kvstore/segment/format.h"

typedef struct hx_key_db hx_key_db;

hx_status hx_key_db_open(const char *path, uint64_t budget_bytes, hx_key_db **keys_out);
/* Only for reading. HX_NOT_FOUND if there is none, and HX_CORRUPT if any of it is damaged. */
hx_status hx_key_db_inspect(const char *path, hx_key_db **keys_out);
/* Writes out what is in memory. The close does too, but says nothing of a failure. */
hx_status hx_key_db_save(hx_key_db *keys);
void hx_key_db_close(hx_key_db *keys);

/* Keeps the header as far as its keys. */
void hx_key_db_put(hx_key_db *keys, const hx_segment_header *header, uint64_t header_checksum);
/* Fills a header that has room for the segment's keys. False unless the entry is for this very segment. */
bool hx_key_db_get(hx_key_db *keys, const hx_segment_record *segment, hx_segment_header *header_out);
void hx_key_db_delete(hx_key_db *keys, uint64_t segment_id);
/* Deletes the entries of all other segments than these, which are sorted by id. */
void hx_key_db_keep(hx_key_db *keys, const hx_segment_record *segments, size_t count);

#endif
