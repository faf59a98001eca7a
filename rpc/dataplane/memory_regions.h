/* The buffers that clients on this host have registered with the server, and the regions of them that calls are using.
 * A registration is one connection to a local socket, and lasts as long as that does. Any thread. */
#ifndef HX_RPC_DATAPLANE_MEMORY_REGIONS_H
#define HX_RPC_DATAPLANE_MEMORY_REGIONS_H

#include "base/metrics.h"
#include "rpc/dataplane/region.h"
#include "rpc/transport/local/calls.h"
#include "rpc/transport/local/listener.h"

typedef struct hx_memory_regions hx_memory_regions;

/* Watches all the sockets on one thread of its own, and adds its gauges to `metrics`. Tenants are numbered from 0, and
 * each can name only its own buffers. A connection that is for `calls` keeps a thread. They, the store and the path
 * outlive the table. */
hx_status hx_memory_regions_open(const hx_store *store, uint32_t tenant_count, hx_local_file file,
                                 hx_local_calls *calls, hx_metrics *metrics, hx_memory_regions **table_out);
/* After every region has been released. Takes NULL. */
void hx_memory_regions_close(hx_memory_regions *table);
/* The result borrows from the table. */
Helixkv__V1__GetLocalSocketResponse hx_memory_regions_describe(hx_memory_regions *table, uint32_t tenant);

/* The bytes stay mapped until the region is released, and `named` is borrowed as long. A NULL table knows no handle. */
hx_status hx_region_acquire(hx_memory_regions *table, uint32_t tenant, const Helixkv__V1__Region *named,
                            hx_region **region_out);
/* The same for a call within the process, whose region is an hx_caller_memory. */
hx_status hx_region_of_caller(const Helixkv__V1__Region *named, hx_region **region_out);
/* Takes NULL. */
void hx_region_release(hx_region *region);

#endif
