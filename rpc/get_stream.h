/* Sends a chain's cached prefix straight from the store's memory. It holds two short leases at most, one being sent
 * while the next loads, so the context need not fit in DRAM. The call's thread. */
#ifndef HX_RPC_GET_STREAM_H
#define HX_RPC_GET_STREAM_H

#include "kvstore/store.h"
#include "rpc/transport.h"

/* `leases` counts those that are held; the transport may hold one for a little longer than the call. */
hx_status hx_get_stream_send(hx_call *call, const hx_chain *chain, hx_counter *leases, size_t *sent_blocks_out);

#endif
