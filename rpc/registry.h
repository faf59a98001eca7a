/* The buffers that clients on this host have registered with the server, and the regions of them that calls are using.
 * A registration is one connection to a local socket, and lasts as long as that does. Any thread. */
#ifndef HX_RPC_REGISTRY_H
#define HX_RPC_REGISTRY_H

#include "base/list.h"
#include "base/metrics.h"
#include "helixkv/status.h"
#include "helixkv/v1/store.pb-c.h"

typedef struct hx_registry hx_registry;

/* The client can change these bytes at any time, so they are only ever copied, never interpreted. */
typedef struct hx_region {
    uint8_t *bytes;
    uint64_t size;
    bool ring;
    /* The registry's own. */
    hx_link link;
    struct hx_registration *owner;
    uint64_t transfer;
    atomic_bool cancelled;
    unsigned confirmations; /* owed to the client when the region is returned */
} hx_region;

/* Listens on a thread of its own, and adds its gauges to `metrics`. Tenants are numbered from 0, and each
 * can name only its own buffers. */
hx_status hx_registry_open(uint32_t tenant_count, hx_metrics *metrics, hx_registry **registry_out);
/* After every region has been returned. Takes NULL. */
void hx_registry_close(hx_registry *registry);
/* The result borrows from the registry. */
Helixkv__V1__GetLocalSocketResponse hx_registry_describe(hx_registry *registry, uint32_t tenant);

/* The bytes stay mapped until the region is returned. A NULL registry knows no handle. */
hx_status hx_registry_borrow(hx_registry *registry, uint32_t tenant, const Helixkv__V1__Region *named,
                             hx_region **region_out);
/* Fails once the client wants the region back, or has gone. Ask between copies. */
hx_status hx_region_check(const hx_region *region);
/* Takes NULL. */
void hx_region_return(hx_region *region);

#endif
