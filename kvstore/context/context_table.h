/* The named contexts in memory, without their tokens, and what the rest of the folder needs of them. */
#ifndef HX_KVSTORE_CONTEXT_CONTEXT_TABLE_H
#define HX_KVSTORE_CONTEXT_CONTEXT_TABLE_H

#include "kvstore/context.h"
#include "kvstore/context/context_file.h"
#include "kvstore/index/pin.h"

typedef struct hx_context {
    hx_context_info info;
    hx_pins pins; /* their namespace has the tenant */
    uint64_t file_bytes;
    int64_t kept_until_ns; /* whatever the wall clock says, since that may be wrong */
    bool cold;             /* its memory tier has yet to be filled, after a restart */
} hx_context;

struct hx_contexts {
    hx_path dir;
    hx_context **sorted; /* by tenant and then name */
    size_t count, capacity;
    uint64_t file_bytes;
    size_t given_up; /* see hx_context_give_up */
    bool changing;   /* one change at a time, as each lets go of the lock for its file */
    /* The directory has a change that is not synced, so a power cut may bring back the context that had these pins. */
    bool unsynced;
    hx_pins replaced;
    pthread_t thread;
    pthread_cond_t thread_wake;
    bool has_thread, stopping;
};

/* Where the name is, or would go. */
size_t hx_contexts_place(const hx_contexts *table, const char *tenant, const char *name);
/* NULL if there is none. It may have expired. */
hx_context *hx_contexts_find(const hx_store *store, const char *tenant, const char *name);
/* Makes room for one more, so that hx_contexts_set cannot fail. NULL when out of memory. */
hx_context *hx_contexts_prepare(hx_store *store);
/* Fills a prepared entry, which takes the pins over and replaces any other of its name. */
void hx_contexts_set(hx_store *store, hx_context *entry, const hx_context_record *record, hx_pins *pins);
void hx_contexts_remove(hx_store *store, hx_context *entry);
bool hx_context_has_expired(const hx_context *entry);
/* How many of its leading blocks the store has. */
size_t hx_context_intact_blocks(const hx_store *store, const hx_context *entry);
hx_context_info hx_context_describe(const hx_context_record *record, const hx_namespace_spec *spec);

/* Waits for the right to change the table, or a namespace that it may name. Does nothing without a disk tier. */
hx_status hx_contexts_begin_change(hx_store *store, int64_t deadline_ns);
void hx_contexts_end_change(hx_store *store);
/* Part of a change, and of each one's start: syncs the directory if it is unsettled. Lets go of the lock meanwhile. */
hx_status hx_contexts_sync(hx_store *store);
/* Part of a change: deletes the expired contexts in the namespace of this name, and refuses if it has another. Lets go
 * of the lock meanwhile. */
hx_status hx_contexts_clear_namespace(hx_store *store, const char *tenant, const char *namespace_name,
                                      int64_t deadline_ns);

/* ---- For a put, in context.c */

/* Refuses bad options, and a chain that cannot be named. Needs no lock. */
hx_status hx_context_check(const hx_chain *chain, const hx_context_options *options);
/* Pins the blocks, unless the tier is off or they cannot fit. */
hx_status hx_context_pin(const hx_chain *chain, hx_tier tier, hx_pins *pins_out);
/* Both, if the table has room too. */
hx_status hx_context_reserve(const hx_chain *chain, const hx_context_options *options, hx_pins *pins_out);
/* Once the blocks are durable: names them, and takes the pins over. Lets go of the lock meanwhile. */
hx_status hx_context_commit(const hx_chain *chain, const hx_context_options *options, hx_pins *pins,
                            int64_t deadline_ns);

/* ---- For context_keeper.c, in context.c. These let go of the lock meanwhile, and the second is part of a change. */

hx_status hx_context_read(hx_store *store, const char *path, hx_context_record **record_out, hx_chain **chain_out);
hx_status hx_context_destroy(hx_store *store, hx_context *entry, bool purge, int64_t deadline_ns, size_t *deleted_out);
/* Brings the blocks into a memory tier, as far as it can. */
void hx_context_warm(const hx_chain *chain, hx_tier tier, int64_t deadline_ns);

#endif
