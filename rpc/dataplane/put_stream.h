/* Put and PutLocal: copies a call's bytes once, from gRPC's buffers or a client's region into the store. The call's
 * thread. */
#ifndef HX_RPC_DATAPLANE_PUT_STREAM_H
#define HX_RPC_DATAPLANE_PUT_STREAM_H

#include "kvstore/store.h"
#include "rpc/dataplane/memory_regions.h"
#include "rpc/transport/message.h"

/* Reads the requests that follow `first`, whose data is `data`, and sends every response. `region` may be NULL.
 * `join_ms` is how long a block waits for its other slices. */
hx_status hx_put_stream_receive(hx_call *call, const hx_chain *chain, const Helixkv__V1__PutRequest *first,
                                hx_cursor data, const hx_region *region, int64_t join_ms);

#endif
