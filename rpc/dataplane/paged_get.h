/* Loads one layer group's blocks into an engine's paged tensors, as a stream of batches that run while the next are
 * prepared. A load by layer goes over the blocks once for each *band* of layers. The call's thread. */
#ifndef HX_RPC_DATAPLANE_PAGED_GET_H
#define HX_RPC_DATAPLANE_PAGED_GET_H

#include "rpc/dataplane/region.h"

typedef struct hx_paged_progress {
    uint64_t moved_bytes;
    uint32_t layers; /* unless 0: the part's first so many are in place, */
    size_t blocks;   /* for this many leading blocks */
} hx_paged_progress;

typedef struct hx_paged_get {
    hx_call *call;
    const hx_chain *chain;
    const hx_kv_part *part;
    const hx_region *region;
    bool by_layer;
    hx_counter *leases; /* as for hx_get_cursor_start */
    /* Called as the load advances, and with `by_layer` at the end of each band but the last. */
    hx_status (*report)(void *context, const hx_paged_progress *progress);
    void *context;
} hx_paged_get;

/* `*blocks_out` leading blocks are whole. Whatever the result, no copy is running on return, unless the GPU hangs. */
hx_status hx_paged_get_run(const hx_paged_get *get, size_t *blocks_out);

#endif
