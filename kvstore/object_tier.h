/* Makes a bucket the store's lowest tier. docs/guides/object-storage.md says how it behaves. These do nothing in a
 * store that has none. Without the store's lock. */
#ifndef HX_KVSTORE_OBJECT_TIER_H
#define HX_KVSTORE_OBJECT_TIER_H

#include "kvstore/store.h"

/* Blocks move to and from the bucket in the background only between these two, which the store's owner calls while any
 * pool is attached. The second first gives the queued writes a few seconds. */
hx_status hx_store_start_object_tier(hx_store *store);
void hx_store_stop_object_tier(hx_store *store);

/* For an engine, as hx_store_pull and hx_store_push. The second only queues the blocks. Any thread. */
void hx_store_pull_objects(hx_store *store, const char *tenant, const char *namespace_name,
                           const hx_chain_source *tokens, int64_t deadline_ns);
void hx_store_push_objects(hx_store *store, const char *tenant, const char *namespace_name,
                           const hx_chain_source *tokens);

#endif
