/* The data directories of one store: their locks, their version, and which drive of the stripe each is. The first
 * drive also holds the catalog. Needs no lock. */
#ifndef HX_KVSTORE_DATA_DIRS_H
#define HX_KVSTORE_DATA_DIRS_H

#include "base/file.h"
#include "kvstore/store.h"

#define HX_BLOCK_FILE "blocks.dat"
#define HX_CATALOG_FILE "catalog.log"

typedef struct hx_data_dir {
    const char *path; /* the caller's */
    int lock_fd;
    bool joined; /* it was not this drive before, so the catalog's runs are not in it */
} hx_data_dir;

/* Locks the directories, which may come in any order and are created if missing, and lists them by drive. After
 * success the caller closes the locks. With `read_only` they must be in use already, and nothing is written. */
hx_status hx_data_dirs_claim(const char *const *paths, uint32_t count, bool read_only, hx_data_dir *dirs_out);
/* 0 for a file that is missing. */
uint64_t hx_data_file_bytes(const char *dir, const char *name);

#endif
