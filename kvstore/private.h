/* The store is its parts and the one lock that they share. Only this folder's own files see this. */
#ifndef HX_KVSTORE_PRIVATE_H
#define HX_KVSTORE_PRIVATE_H

#include "kvstore/context/contexts.h"
#include "kvstore/context/named_context.h"
#include "kvstore/events/block_tree.h"
#include "kvstore/events/trace_recorder.h"
#include "kvstore/index/block.h"
#include "kvstore/index/index.h"
#include "kvstore/object_state.h"
#include "kvstore/remote_source.h"
#include "kvstore/segment/counters.h"
#include "kvstore/segment/segment.h"
#include "kvstore/store.h"
#include "kvstore/transfer/chain.h"
#include "kvstore/transfer/transfers.h"

struct hx_store {
    hx_lock lock;
    hx_store_options options;
    hx_tenant_table tenants;
    hx_names names;
    hx_disk *disk; /* NULL when off */
    hx_index *index;
    hx_transfers *transfers;
    hx_contexts *contexts;
    hx_event_logs *event_logs;
    hx_recorder *recorder;          /* NULL when off */
    const hx_remote_source *remote; /* NULL outside a pool; read without the lock */
    hx_object_tier *object;         /* NULL without a bucket */

    struct {
        hx_disk_counters disk;
        hx_index_counters index;
        hx_transfer_counters transfers;
        hx_context_counters contexts;
        hx_bucket_counters object;
        hx_counter capacity_bytes[HX_TIERS], max_blocks, unrecorded_requests, zero;
    } counters;
    hx_metrics metrics;
    char description[512];
};

/* In metrics.c. Once the tenants exist, and before any other thread uses the store. */
void hx_store_register_metrics(hx_store *store);

#endif
