/* The data directory: its lock, version and files, and the state of the threads that use them. */
#ifndef HX_KVSTORE_DISK_H
#define HX_KVSTORE_DISK_H

#include "base/file.h"
#include "kvstore/state.h"

typedef struct hx_journal hx_journal;
typedef struct hx_reader hx_reader;
typedef struct hx_run_index hx_run_index;
typedef struct hx_writer hx_writer;

struct hx_disk {
    int lock_fd;
    hx_tier *tier;
    hx_run_index *index;
    hx_journal *journal; /* NULL while recovering and closing, when changes need no record */
    hx_reader *reader;
    hx_writer *writer;
    hx_link runs;
    uint64_t last_run_id;
    /* What the catalog and the index may take of the budget, and their worst case for today's runs. */
    uint64_t metadata_budget_bytes;
    uint64_t run_metadata_bytes;
};

/* These two are called without the lock, when no other thread uses the store. A failed open still needs the close. */
hx_status hx_disk_open(hx_store *store);
void hx_disk_close(hx_store *store);

#endif
