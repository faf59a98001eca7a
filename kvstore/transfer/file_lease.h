/* Leases blocks where they lie on disk, for a reader that brings them straight to a GPU and verifies them itself. It
 * pins their segments, and has the checksums from their headers. It borrows its chain, and belongs to one thread at a
 * time, which does not hold the store's lock. */
#ifndef HX_KVSTORE_TRANSFER_FILE_LEASE_H
#define HX_KVSTORE_TRANSFER_FILE_LEASE_H

#include "kvstore/index/chain.h"

typedef struct hx_file_lease hx_file_lease;

typedef struct hx_file_request {
    const hx_chain *chain;
    hx_range blocks;
    bool (*can_read)(void *context, const char *path); /* called without the lock */
    void *context;
    int64_t deadline_ns;
} hx_file_request;

/* Takes the leading blocks that only the disk has, as far as their files can be read and their headers are intact. NULL
 * if there are none. Whatever is wrong with the next, an ordinary lease finds out. */
hx_file_lease *hx_file_lease_start(const hx_file_request *request);
size_t hx_file_lease_blocks(const hx_file_lease *lease);

typedef struct hx_row_place {
    const char *path;
    uint64_t offset, layer_stride;
} hx_row_place;

/* These two are about one layer of the lease's block `index`. The checksum is the row's XXH3 under the seed. */
hx_row_place hx_file_lease_place(const hx_file_lease *lease, size_t index, uint32_t layer);
uint64_t hx_file_lease_checksum(const hx_file_lease *lease, size_t index, uint32_t layer, uint64_t *seed_out);
/* Counts these layers of all its blocks as read. */
void hx_file_lease_count(const hx_file_lease *lease, hx_range layers);
/* Never waits. Takes NULL. */
void hx_file_lease_release(hx_file_lease *lease);

#endif
