/* The index on disk, in RocksDB: each run's keys, so that a restart need not read a header from every run. It holds
 * only copies. An entry that is missing or stale is read from its run again, so it is never synced, its failures cost
 * only time, and a damaged database is replaced. NULL is an index that keeps nothing. Needs no lock. */
#ifndef HX_KVSTORE_RUN_INDEX_H
#define HX_KVSTORE_RUN_INDEX_H

#include "kvstore/format.h"

typedef struct hx_run_index hx_run_index;

hx_status hx_run_index_open(const char *path, uint64_t budget_bytes, hx_run_index **index_out);
/* Only for reading. HX_NOT_FOUND if there is none, and HX_CORRUPT if any of it is damaged. */
hx_status hx_run_index_inspect(const char *path, hx_run_index **index_out);
/* Writes out what is in memory. The close does too, but says nothing of a failure. */
hx_status hx_run_index_save(hx_run_index *index);
void hx_run_index_close(hx_run_index *index);

/* Keeps the header as far as its keys. */
void hx_run_index_put(hx_run_index *index, const hx_run_header *header, uint64_t header_checksum);
/* Fills a header that has room for the run's keys. False unless the entry is for this very run. */
bool hx_run_index_get(hx_run_index *index, const hx_run_record *run, hx_run_header *header_out);
void hx_run_index_delete(hx_run_index *index, uint64_t run_id);
/* Deletes the entries of all other runs than these, which are sorted by id. */
void hx_run_index_keep(hx_run_index *index, const hx_run_record *runs, size_t count);

#endif
