/* The buffers that clients on this host have registered with the server, and the regions of them that calls are using.
 * A registration is one connection to a local socket, and lasts as long as that does. Any thread. */
#ifndef HX_RPC_DATAPLANE_MEMORY_REGIONS_H
#define HX_RPC_DATAPLANE_MEMORY_REGIONS_H

#include "base/list.h"
#include "base/metrics.h"
#include "gpu/ipc/imported.h"
#include "rpc/dataplane/part.h"

typedef struct hx_memory_regions hx_memory_regions;

/* The client can change these bytes at any time, so they are only ever copied, never interpreted. */
typedef struct hx_region {
    uint8_t *bytes; /* NULL on a GPU, which has no rings */
    uint64_t size;
    bool ring;
    /* The table's own. */
    hx_imported *device; /* or NULL */
    hx_link link;
    struct hx_registration *owner;
    uint64_t transfer;
    atomic_bool cancelled;
    unsigned confirmations; /* owed to the client when the region is released */
} hx_region;

/* Listens on a thread of its own, and adds its gauges to `metrics`. Tenants are numbered from 0, and each
 * can name only its own buffers. */
hx_status hx_memory_regions_open(uint32_t tenant_count, hx_metrics *metrics, hx_memory_regions **table_out);
/* After every region has been released. Takes NULL. */
void hx_memory_regions_close(hx_memory_regions *table);
/* The result borrows from the table. */
Helixkv__V1__GetLocalSocketResponse hx_memory_regions_describe(hx_memory_regions *table, uint32_t tenant);

/* The bytes stay mapped until the region is released, and `named` is borrowed as long. Calls on one device
 * buffer run one at a time, so this may wait. A NULL table knows no handle. */
hx_status hx_region_acquire(hx_memory_regions *table, uint32_t tenant, const Helixkv__V1__Region *named,
                            hx_region **region_out);
/* Fails once the client wants the region back, or has gone. Ask between copies. */
hx_status hx_region_check(const hx_region *region);
/* Refuses a part that a device buffer's tensors do not match. Takes NULL. */
hx_status hx_region_check_parts(const hx_region *region, const hx_kv_parts *parts, bool by_layer);

/* The client has the bytes after the next flush. */
hx_status hx_region_write(const hx_region *region, uint64_t offset, const void *bytes, size_t size);
hx_status hx_region_flush(const hx_region *region);
/* In order, from the start. `*size` may be lowered. The bytes are valid until the next read. */
hx_status hx_region_read(const hx_region *region, uint64_t offset, size_t *size, const void **bytes_out);

/* Takes NULL. */
void hx_region_release(hx_region *region);

#endif
