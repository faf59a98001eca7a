/* Saves one layer group's blocks from an engine's paged tensors, as a stream of batches that go straight to the blocks'
 * places in DRAM. The call's thread. */
#ifndef HX_RPC_DATAPLANE_PAGED_PUT_H
#define HX_RPC_DATAPLANE_PAGED_PUT_H

#include "rpc/dataplane/region.h"

typedef struct hx_paged_put {
    hx_call *call;
    const hx_chain *chain; /* of the group, as are the next two */
    const hx_kv_part *part;
    hx_put *put;
    const hx_region *region;
    /* Called as the save advances, with the bytes that it has read or passed over since the last time. */
    hx_status (*report)(void *context, uint64_t bytes);
    void *context;
} hx_paged_put;

/* Gives the put all its bytes. Whatever the result, no copy is running on return, unless the GPU hangs. */
hx_status hx_paged_put_run(const hx_paged_put *put);

#endif
