/* Finds a store's named contexts at its start, and checks them against its blocks. */
#ifndef HX_KVSTORE_CONTEXT_CONTEXTS_H
#define HX_KVSTORE_CONTEXT_CONTEXTS_H

#include "kvstore/context/named_context.h"
#include "kvstore/index/block.h"
#include "kvstore/segment/segment.h"
#include "kvstore/transfer/chain.h"

typedef struct hx_context_counters {
    hx_counter contexts, damaged_contexts;
} hx_context_counters;

/* All is borrowed until the close. */
typedef struct hx_context_setup {
    const hx_store_options *options;
    hx_lock *lock;
    hx_context_counters *counters;
    const hx_names *names;
    hx_index *index;
    hx_transfers *transfers;
    hx_disk *disk; /* or NULL */
} hx_context_setup;

/* Without the lock, once the namespaces are known and before any block is. Pins the contexts' blocks. */
hx_status hx_contexts_open(const hx_context_setup *setup, hx_contexts **contexts_out);
/* Without the lock, before the disk closes. Takes NULL. */
void hx_contexts_close(hx_contexts *contexts);

/* ---- With the lock, in a store that is not served */

/* Tells the inspector of those that lack blocks, and returns how many there are in all. */
size_t hx_contexts_verify(const hx_contexts *contexts);
/* Gives up those that lack blocks: tells the inspector, or without one removes their files. */
hx_status hx_contexts_drop_short(hx_contexts *contexts, uint64_t *lost_out, uint64_t *kept_out);

#endif
