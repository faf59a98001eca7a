/* How the store keeps its event logs (kvstore/events/event_log.h) informed. For a namespace without one, a call only
 * tests a pointer. */
#ifndef HX_KVSTORE_EVENTS_BLOCK_TREE_H
#define HX_KVSTORE_EVENTS_BLOCK_TREE_H

#include "kvstore/state.h"

/* Before recovery, and before the names are freed. */
hx_status hx_event_logs_open(hx_store *store);
void hx_event_logs_close(hx_store *store);

/* An event log follows a name, which need not exist yet. */
void hx_event_logs_attach(hx_store *store, const hx_name *name);
void hx_event_logs_detach(hx_store *store, const hx_name *name);

/* The index keeps no tokens, so they are offered wherever they pass by. Repeating it is harmless. The block's key must
 * come from these alone. */
void hx_observers_add(const hx_namespace *space, const hx_block *block, const hx_key *parent, const uint32_t *tokens);
/* The same for block `depth` of a chain, if it is one to tell of. */
void hx_observers_add_from(const hx_chain *chain, size_t depth, const hx_block *block);
/* The tiers that can serve the block may have changed. */
void hx_observers_note(const hx_namespace *space, const hx_block *block);
/* It is about to leave the index. */
void hx_observers_forget(const hx_namespace *space, const hx_block *block);

#endif
