/* The client's memory that one call reads or writes: part of a shared buffer, tensors on a GPU, or in the server's own
 * process a buffer or a source. memory_regions.h gives them out. The call's thread. */
#ifndef HX_RPC_DATAPLANE_REGION_H
#define HX_RPC_DATAPLANE_REGION_H

#include "base/list.h"
#include "gpu/ipc/imported.h"
#include "kvstore/group_put.h"
#include "rpc/dataplane/part.h"
#include "rpc/transport/in_process.h"

/* The client can change these bytes at any time, so they are only ever copied, never interpreted. */
typedef struct hx_region {
    uint8_t *bytes; /* NULL on a GPU and for a source, which have no rings */
    uint64_t size;
    bool ring;
    hx_imported *device;            /* or NULL */
    const hx_caller_memory *source; /* or NULL */
    uint8_t *scratch;               /* for the bytes of a source that are not stored */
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
hx_status hx_region_check_parts(const hx_region *region, const hx_kv_parts *parts, bool by_layer);

/* The client has the bytes after the next flush. */
hx_status hx_region_write(const hx_region *region, uint64_t offset, const void *bytes, size_t size);
hx_status hx_region_flush(const hx_region *region);
/* Gives its next bytes to the put, in order from the start. `*size` is at most HX_CHUNK_BYTES, and may be lowered. */
hx_status hx_region_read(const hx_region *region, uint64_t offset, size_t *size, hx_group_put *put);

#endif
