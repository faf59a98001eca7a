/* The named contexts in memory, without their tokens, for this folder's files alone. The store's lock guards them, and
 * these functions need it. */
#ifndef HX_KVSTORE_CONTEXT_CONTEXT_TABLE_H
#define HX_KVSTORE_CONTEXT_CONTEXT_TABLE_H

#include "kvstore/context/context_file.h"
#include "kvstore/context/contexts.h"
#include "kvstore/context/named_context.h"
#include "kvstore/index/block.h"
#include "kvstore/index/chain.h"
#include "kvstore/index/context_pins.h"
#include "kvstore/segment/segment.h"
#include "kvstore/transfer/chain.h"

#include <pthread.h>

typedef struct hx_context {
    hx_context_info info;
    hx_pins pins; /* their namespace has the tenant */
    uint64_t file_bytes;
    int64_t kept_until_ns; /* whatever the wall clock says, since that may be wrong */
    bool cold;             /* its memory tier has yet to be filled, after a restart */
} hx_context;

struct hx_contexts {
    const hx_store_options *options;
    hx_lock *lock;
    hx_context_counters *counters;
    const hx_names *names;
    hx_index *index;
    hx_transfers *transfers;
    hx_disk *disk; /* without one there are no contexts */

    hx_path dir;
    hx_context **sorted; /* by tenant and then name */
    size_t count, capacity;
    uint64_t table_changes; /* entries added and removed */
    uint64_t file_bytes;
    size_t given_up; /* by `drive drop` */
    bool changing;   /* one change at a time, as each lets go of the lock for its file */
    /* The directory has a change that is not synced, so a power cut may bring back the context that had these pins. */
    bool unsynced;
    hx_pins replaced;
    hx_wait_queue next_changes;
    pthread_t thread;
    hx_wait_queue thread_wake;
    bool has_thread, stopping;
};

/* Where the name is, or would go. */
size_t hx_contexts_place(const hx_contexts *contexts, const char *tenant, const char *name);
/* NULL if there is none. It may have expired. */
hx_context *hx_contexts_find(const hx_contexts *contexts, const char *tenant, const char *name);
/* Makes room for one more, so that hx_contexts_set cannot fail. NULL when out of memory. */
hx_context *hx_contexts_prepare(hx_contexts *contexts);
/* Fills a prepared entry, which takes the pins over and replaces any other of its name. */
void hx_contexts_set(hx_contexts *contexts, hx_context *entry, const hx_context_record *record, hx_pins *pins);
void hx_contexts_remove(hx_contexts *contexts, hx_context *entry);
bool hx_context_has_expired(const hx_context *entry);
/* The pins of the first group that lacks a block, and how many it has before that one. NULL if the context is whole. */
const hx_pins *hx_context_find_damage(const hx_contexts *contexts, const hx_context *entry, size_t *intact_out);
hx_context_info hx_context_describe(const hx_context_record *record, const hx_namespace_spec *spec);

/* Part of a change, and of each one's start: syncs the directory if it is unsynced. Lets go of the lock meanwhile. */
hx_status hx_contexts_sync(hx_contexts *contexts);

/* ---- In named_context.c. These let go of the lock meanwhile, and the second is part of a change. */

hx_status hx_context_read(hx_contexts *contexts, const char *path, hx_context_record **record_out,
                          hx_chain **chain_out);
hx_status hx_context_destroy(hx_contexts *contexts, hx_context *entry, bool purge, int64_t deadline_ns,
                             size_t *deleted_out);

static inline bool is_served(const hx_contexts *contexts)
{
    return !contexts->options->inspector && !contexts->options->drops_missing;
}

static inline void free_chain(hx_contexts *contexts, hx_chain *chain)
{
    hx_lock_release(contexts->lock);
    hx_chain_free(chain);
    hx_lock_acquire(contexts->lock);
}

#endif
