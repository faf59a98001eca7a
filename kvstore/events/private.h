/* What an event log remembers: a tree of its namespace's blocks, beside the index and under the same lock. */
#ifndef HX_KVSTORE_EVENTS_PRIVATE_H
#define HX_KVSTORE_EVENTS_PRIVATE_H

#include "kvstore/events/block_tree.h"
#include "kvstore/events/event_log.h"
#include "kvstore/index/block.h"
#include "kvstore/index/observer.h"

/* It lasts while its block is cached or the reader thinks so, and after that, without a parent, while it has
 * children. */
typedef struct hx_event_log_entry {
    hx_key key;
    const hx_block *block; /* or NULL */
    struct hx_event_log_entry *next_in_bucket, *parent;
    hx_link sibling, children;
    hx_link pending; /* empty unless it is to be looked at */
    uint32_t epoch;  /* of `told` */
    uint8_t told;
    bool leaving; /* it waits for its children to be withdrawn first */
    uint32_t tokens[];
} hx_event_log_entry;

struct hx_event_log {
    hx_block_observer observer;
    const hx_store_options *options;
    hx_lock *lock;
    const hx_index *index;
    hx_event_log_name name;
    hx_namespace *space; /* NULL while the name does not exist */

    hx_event_log_entry **buckets;
    size_t bucket_count;
    hx_event_log_entry *root; /* the parent of unsalted first blocks */
    hx_link pending;
    uint32_t epoch;
    bool must_restart;
    uint64_t offline_epoch; /* as of the last restart */
};

struct hx_event_logs {
    size_t count;
    hx_event_log items[];
};

/* The tiers in which the reader thinks that the block is. */
static inline uint8_t hx_event_log_told(const hx_event_log *log, const hx_event_log_entry *entry)
{
    return entry->epoch == log->epoch ? entry->told : 0;
}

/* Lets go of as much of the entry as nothing needs, which may free it. */
void hx_event_log_tidy(hx_event_log *log, hx_event_log_entry *entry);

#endif
