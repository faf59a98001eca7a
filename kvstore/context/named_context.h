/* Makes, reads, changes and deletes the named contexts of this store alone; kvstore/context.h is for callers. Any
 * thread. */
#ifndef HX_KVSTORE_CONTEXT_NAMED_CONTEXT_H
#define HX_KVSTORE_CONTEXT_NAMED_CONTEXT_H

#include "kvstore/index/chain.h"
#include "kvstore/transfer/put.h"
#include "kvstore/transfer/transfers.h"

typedef struct hx_contexts hx_contexts;

enum { HX_MAX_CONTEXTS = 65536 };
#define HX_MAX_TTL_MS (100LL * 366 * 86400 * 1000)

typedef struct hx_context_info {
    char name[HX_MAX_NAME_BYTES + 1];
    char namespace_name[HX_MAX_NAME_BYTES + 1];
    hx_tier pin;
    uint64_t tokens; /* leftover ones too */
    uint64_t bytes;  /* of its whole blocks, shared or not */
    int64_t created_unix_ms;
    int64_t expires_unix_ms; /* 0 is never */
} hx_context_info;

/* Whether one put made both. A new TTL, or a pin to another of the server's own tiers, keeps the version. */
static inline bool hx_context_is_same_version(const hx_context_info *a, const hx_context_info *b)
{
    return a->created_unix_ms == b->created_unix_ms && a->tokens == b->tokens &&
           (a->pin == HX_OBJECT) == (b->pin == HX_OBJECT);
}

/* What a put needs to make one. */
hx_naming_hooks hx_contexts_naming(hx_contexts *contexts);

/* ---- Without the lock, as the functions of kvstore/context.h */

hx_status hx_context_check_ttl(int64_t ttl_ms);
hx_status hx_contexts_open_chain(hx_contexts *contexts, const char *tenant, const char *name, hx_context_info *info_out,
                                 hx_chain **chain_out);
size_t hx_contexts_list(hx_contexts *contexts, const char *tenant, const char *after, size_t most,
                        hx_context_info *infos_out);
hx_status hx_contexts_update(hx_contexts *contexts, const char *tenant, const char *name, const hx_tier *pin,
                             const int64_t *ttl_ms, int64_t deadline_ns);
hx_status hx_contexts_delete(hx_contexts *contexts, const char *tenant, const char *name, bool purge,
                             int64_t deadline_ns, size_t *deleted_blocks_out);

/* ---- With the lock */

/* Waits for the right to change the table, or a namespace that it may name. Does nothing without a disk tier. */
hx_status hx_contexts_begin_change(hx_contexts *contexts, int64_t deadline_ns);
void hx_contexts_end_change(hx_contexts *contexts);
/* Part of a change: deletes the expired contexts in the namespace of this name, and refuses if it has another. Lets go
 * of the lock meanwhile. */
hx_status hx_contexts_clear_namespace(hx_contexts *contexts, const char *tenant, const char *namespace_name,
                                      int64_t deadline_ns);

#endif
