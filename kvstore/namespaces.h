/* Namespaces and their names. */
#ifndef HX_KVSTORE_NAMESPACES_H
#define HX_KVSTORE_NAMESPACES_H

#include "kvstore/state.h"

hx_status hx_namespace_find(const hx_store *store, const char *tenant, const char *name, hx_namespace **space_out);
/* NULL if no name has this spec. */
hx_namespace *hx_namespace_with_digest(const hx_store *store, const hx_key *digest);
/* Its shard namespace for a pool's shards (see kvstore/local_shard.h), or NULL. */
hx_namespace *hx_namespace_of_shards(const hx_store *store, const hx_namespace *space);
/* The same, made if need be. Its record reaches the disk before those of its blocks. */
hx_status hx_namespace_open_shards(hx_store *store, const hx_namespace *space, hx_namespace **shard_space_out);
/* hx_namespace_find, but it asks a pool before it gives up, and lets go of the lock meanwhile. */
hx_status hx_namespace_seek(hx_store *store, const char *tenant, const char *name, hx_namespace **space_out);
hx_namespace *hx_namespace_hold(hx_namespace *space);
void hx_namespace_release(hx_namespace *space);

/* These change memory and queue a catalog record, but do not wait for the disk. */
hx_status hx_name_add(hx_store *store, const char *name, const hx_namespace_spec *spec);
hx_status hx_name_remove(hx_store *store, const char *tenant, const char *name);
/* At close. */
void hx_names_destroy(hx_store *store);

#endif
