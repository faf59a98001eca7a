/* Named contexts: token lists whose blocks are durable and pinned until they are deleted or expire. One is made by a
 * put with `context` set. Names are those of namespaces in form, and each tenant has its own. Any thread, without the
 * store's lock. */
#ifndef HX_KVSTORE_CONTEXT_H
#define HX_KVSTORE_CONTEXT_H

#include "kvstore/context/named_context.h"
#include "kvstore/index/chain.h"
#include "kvstore/store.h"

/* The chain has the context's tokens, salt and spec, and is read like any other. Damage on disk, or a delete meanwhile,
 * makes its cached prefix short. */
hx_status hx_context_open(hx_store *store, const char *tenant, const char *name, hx_context_info *info_out,
                          hx_chain **chain_out);
/* Up to `most` in order of name, from the first that comes after `after`, which may be empty. Returns how many. */
size_t hx_context_list(hx_store *store, const char *tenant, const char *after, size_t most, hx_context_info *infos_out);
/* Durable on return. NULL leaves a setting as it is. */
hx_status hx_context_update(hx_store *store, const char *tenant, const char *name, const hx_tier *pin,
                            const int64_t *ttl_ms, int64_t deadline_ns);
/* Removes it and the blocks that no other named context uses, durably. With `purge`, as hx_chain_delete. */
hx_status hx_context_delete(hx_store *store, const char *tenant, const char *name, bool purge, int64_t deadline_ns,
                            size_t *deleted_blocks_out);

#endif
