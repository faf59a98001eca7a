/* The key database, which users know as index.rocksdb: each segment's keys, so that a restart need not read a header
 * from every segment. It holds only copies. An entry that is missing or stale is read from its segment again, so it is
 * never synced, its failures cost only time, and a damaged database is replaced. NULL is one that keeps nothing. Needs
 * no lock. */
#ifndef HX_KVSTORE_SEGMENT_METADATA_KEY_DB_H
#define HX_KVSTORE_SEGMENT_METADATA_KEY_DB_H

#include "kvstore/segment/metadata/format.h"

typedef struct hx_key_db hx_key_db;

/* It deletes the entries of later segments than this, whose ids will be used again. */
hx_status hx_key_db_open(const char *path, uint64_t budget_bytes, uint64_t last_segment_id, hx_key_db **keys_out);
/* Only for reading. HX_NOT_FOUND if there is none, and HX_CORRUPT if any of it is damaged. */
hx_status hx_key_db_inspect(const char *path, hx_key_db **keys_out);
/* Writes out what is in memory. The close does too, but says nothing of a failure. */
hx_status hx_key_db_save(hx_key_db *keys);
void hx_key_db_close(hx_key_db *keys);

/* Keeps the header as far as its keys. These two never wait: a thread does them in order, and they are left undone if
 * it is far behind. */
void hx_key_db_put(hx_key_db *keys, const hx_segment_header *header, uint64_t header_checksum);
void hx_key_db_delete(hx_key_db *keys, uint64_t segment_id);
void hx_key_db_put_now(hx_key_db *keys, const hx_segment_header *header, uint64_t header_checksum);
/* Fills a header that has room for the segment's keys. False unless the entry is for this very segment. */
bool hx_key_db_get(hx_key_db *keys, const hx_segment_record *segment, hx_segment_header *header_out);

/* A walk gets entries in the order of their ids, which is much faster. It deletes those that it passes over, up to
 * `last_stale_id`. One thread may walk at a time. */
void hx_key_db_begin_walk(hx_key_db *keys, uint64_t last_stale_id);
bool hx_key_db_walk_to(hx_key_db *keys, const hx_segment_record *segment, hx_segment_header *header_out);
/* With `finish` it passes over the rest first. False if it met damage, and so the database was replaced by an empty
 * one. */
bool hx_key_db_end_walk(hx_key_db *keys, bool finish);

#endif
