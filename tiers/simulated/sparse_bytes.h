/* A span of bytes that takes memory only for its sectors that are not all zeros. Offsets and sizes are multiples of
 * HX_DISK_ALIGNMENT. Not thread-safe. */
#ifndef HX_TIERS_SIMULATED_SPARSE_BYTES_H
#define HX_TIERS_SIMULATED_SPARSE_BYTES_H

#include "tiers/common/arena.h"

/* Zeroed is all zeros. */
typedef struct hx_sparse_bytes {
    void *sectors; /* a tsearch tree */
    uint64_t memory_bytes;
} hx_sparse_bytes;

void hx_sparse_read(const hx_sparse_bytes *sparse, hx_piece piece);
/* Sectors become zeros instead while it takes `memory_limit_bytes` or more, unless that is 0. */
hx_status hx_sparse_write(hx_sparse_bytes *sparse, hx_piece piece, uint64_t memory_limit_bytes);
void hx_sparse_erase(hx_sparse_bytes *sparse, uint64_t offset, uint64_t bytes);
void hx_sparse_destroy(hx_sparse_bytes *sparse);

#endif
