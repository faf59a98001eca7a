/* Get and GetLocal: sends cached blocks straight from the store's memory, or copies them once, into a client's region.
 * The call's thread. */
#ifndef HX_RPC_DATAPLANE_GET_STREAM_H
#define HX_RPC_DATAPLANE_GET_STREAM_H

#include "kvstore/store.h"
#include "rpc/dataplane/memory_regions.h"
#include "rpc/transport/transport.h"

/* Sends every response to `request`. `region` may be NULL. `leases` is as for hx_get_cursor_start. */
hx_status hx_get_stream_send(hx_call *call, const hx_chain *chain, const Helixkv__V1__GetRequest *request,
                             const hx_region *region, hx_counter *leases);

#endif
