/* A drive of a set speed with no file behind it, for benchmarks and tests. It keeps only the sectors that are not all
 * zeros, so blocks of zeros cost no memory and still pass their checksums. Its contents outlive a store, which can
 * therefore be closed and opened again. The caller frees it once its store has closed. Any thread. */
#ifndef HX_TIERS_SIMULATED_SIMULATED_DRIVE_H
#define HX_TIERS_SIMULATED_SIMULATED_DRIVE_H

#include "tiers/file/drive_arena.h"

/* Zero is no limit, and no delay. Reads and writes take turns, and their latencies overlap. */
typedef struct hx_drive_model {
    uint64_t read_bytes_per_second, write_bytes_per_second;
    int64_t latency_us;    /* added to each request */
    int64_t sync_us;       /* and this to a sync, which holds up no other request */
    uint64_t memory_bytes; /* once it takes this much, further sectors are forgotten, and read as zeros */
    bool stalled;          /* no request ends */
} hx_drive_model;

/* For hx_store_options.drives. Its size is whatever the store asks for. */
hx_status hx_simulated_drive_create(const hx_drive_model *model, hx_drive_backend **drive_out);
/* Requests that have begun keep their times. */
void hx_simulated_drive_change(hx_drive_backend *drive, const hx_drive_model *model);
/* How many bytes it has read or written so far; for HX_SYNC, how many syncs it has made. */
uint64_t hx_simulated_drive_count(hx_drive_backend *drive, hx_operation operation);
/* NULL is ignored. */
void hx_simulated_drive_free(hx_drive_backend *drive);

#endif
