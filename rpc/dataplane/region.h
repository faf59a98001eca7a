/* The client's memory that one call reads or writes: part of a shared buffer, paged tensors, or in the server's own
 * process a buffer or a source. memory_regions.h gives them out. The call's thread. */
#ifndef HX_RPC_DATAPLANE_REGION_H
#define HX_RPC_DATAPLANE_REGION_H

#include "base/list.h"
#include "gpu/ipc/imported.h"
#include "kvstore/group_put.h"
#include "rpc/dataplane/part.h"
#include "rpc/dataplane/socket_ring.h"
#include "rpc/transport/in_process.h"

/* The client can change these bytes at any time, so they are only ever copied, never interpreted. */
typedef struct hx_region {
    uint8_t *bytes; /* NULL for paged tensors and for a source, which have no rings */
    uint64_t size;
    bool ring;
    hx_imported *pages;     /* or NULL */
    const uint64_t *blocks; /* in them, one for each of the part's */
    size_t block_count;
    const hx_caller_memory *source; /* or NULL */
    uint8_t *scratch;               /* for the bytes of a source that are not stored */
    hx_socket_ring *socket_ring;    /* for a ring whose positions are not in the call's messages, or NULL */
    /* The table's own. */
    hx_link link;
    struct hx_registration *owner; /* NULL within the process */
    uint64_t transfer;
    atomic_bool cancelled;
    unsigned confirmations; /* owed to the client when the region is released */
} hx_region;

/* Fails once the client wants the region back, or has gone. Ask between copies. */
hx_status hx_region_check(const hx_region *region);
/* Refuses a part that a device buffer's tensors do not match. Takes NULL. */
hx_status hx_region_check_parts(const hx_region *region, const hx_kv_parts *parts);

/* Gives its next bytes, at most HX_CHUNK_BYTES, to the put, in order from the start. Not for paged tensors. */
hx_status hx_region_read(const hx_region *region, uint64_t offset, size_t size, hx_group_put *put);

#endif
