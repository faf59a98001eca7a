/* What an event log remembers: a tree of its namespace's blocks, beside the index and under the same lock. */
#ifndef HX_KVSTORE_EVENTS_PRIVATE_H
#define HX_KVSTORE_EVENTS_PRIVATE_H

#include "kvstore/events/block_tree.h"
#include "kvstore/events/event_log.h"
#include "kvstore/index/block.h"
#include "kvstore/index/key_table.h"
#include "kvstore/index/observer.h"

/* It lasts while its block is cached or the reader thinks so, and after that, without a parent, while it has
 * children. */
typedef struct hx_event_log_entry {
    hx_key key;
    const hx_block *block; /* or NULL */
    struct hx_event_log_entry *parent;
    hx_link sibling, children;
    hx_link pending; /* empty unless it is to be looked at */
    uint32_t child_count;
    uint32_t unvisited; /* of its children, from the first, which are to be looked at before it is again */
    uint32_t epoch;     /* of `told` */
    uint32_t leading_children;
    /* How far below it resume points may have come or gone, and the same for the children that it is visiting. */
    uint32_t window_blocks, window_blocks_below;
    uint8_t told;
    bool leads;   /* to a resume point; only with layer groups */
    bool leaving; /* it waits for its children to be withdrawn first */
    uint32_t tokens[];
} hx_event_log_entry;

/* Of one namespace. It may be huge, so it is freed without the lock. */
typedef struct hx_event_tree {
    hx_key_table entries;
    struct hx_event_tree *older;
} hx_event_tree;

typedef struct hx_group_observer {
    hx_block_observer observer;
    hx_event_log *log;
    const hx_namespace *space;
} hx_group_observer;

struct hx_event_log {
    hx_group_observer groups[HX_MAX_GROUPS];
    const hx_store_options *options;
    hx_lock *lock;
    const hx_index *index;
    hx_event_log_name name;
    hx_namespace *space; /* its first full group; NULL while the name does not exist */

    hx_event_tree *tree;
    hx_event_tree *retired;           /* of namespaces that the name has lost; the reader frees them */
    hx_event_log_entry *root;         /* the parent of unsalted first blocks */
    hx_event_log_entry *last_changed; /* or NULL */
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

/* Has the entry looked at, and its descendants for that many blocks. */
void hx_event_log_look_again(hx_event_log *log, hx_event_log_entry *entry, uint32_t window_blocks);
/* True if its parent must be looked at for that. */
bool hx_event_log_set_leads(hx_event_log_entry *entry, bool leads);
/* Lets go of as much of the entry as nothing needs, which may free it. */
void hx_event_log_tidy(hx_event_log *log, hx_event_log_entry *entry);
/* This one and the older ones. Without the lock. Takes NULL. */
void hx_event_trees_free(hx_event_tree *tree);

#endif
