/* This node's replicas of named contexts. A replica is a manifest on its disk, and holds on the shards that it owns;
 * the protos call it a portion. Every node that holds a shard has the manifest, so each can repair its own shards, and
 * none needs to lead. The table owns its replicas. Any thread. */
#ifndef HX_CLUSTER_CONTEXTS_LOCAL_REPLICAS_H
#define HX_CLUSTER_CONTEXTS_LOCAL_REPLICAS_H

#include "cluster/contexts/manifest.h"
#include "cluster/records/node.h"
#include "kvstore/local_shard.h"

/* A delete that had to leave blocks to a put in progress, and is carried out if that put fails. */
typedef enum hx_deferred_delete { HX_DEFERRED_NONE, HX_DEFERRED_DELETE, HX_DEFERRED_PURGE } hx_deferred_delete;

typedef struct hx_replica_state {
    hx_key key;
    char tenant[HX_MAX_TENANT_BYTES + 1];
    hx_context_info info;
    uint64_t settled_generation; /* the view in which its shards were last seen on all of their owners, or 0 */
    int64_t tried_ns;            /* when that was last attempted */
    bool seen_named;
    bool is_orphan;              /* it has no name, and is kept in case a rebuild gives it one */
    hx_deferred_delete deferred; /* if it never gets its name */
} hx_replica_state;

typedef struct hx_replica {
    hx_replica_state state;
    size_t file_bytes;
    uint32_t shard_count;
    hx_shard_pin **holds;  /* NULL for a shard that is not held */
    atomic_bool *is_whole; /* for each shard: it is held, and had all its blocks when last looked at */
    bool is_locked;
    atomic_bool is_being_dropped; /* whoever has locked it should give up */
} hx_replica;

typedef struct hx_local_replicas hx_local_replicas;

/* Whether this data directory has any. */
bool hx_local_replicas_exist(const char *data_dir);
/* Borrows the node. Reads the manifests, and holds each of their shards that the store has any of. */
hx_status hx_local_replicas_open(const hx_node *node, uint32_t tenant_count, hx_local_replicas **table_out);
/* Takes NULL. */
void hx_local_replicas_close(hx_local_replicas *table);

/* Waits until nobody else has locked it. Only who has the lock may touch its holds. NULL if there is none. */
hx_replica *hx_replica_lock(hx_local_replicas *table, const hx_key *key);
/* The same, but one is made, durably, if there is none. With `rewrites`, its file is written in any case. */
hx_status hx_replica_lock_or_add(hx_local_replicas *table, const hx_manifest *manifest, uint32_t shard_count,
                                 bool rewrites, hx_replica **replica_out);

void hx_replica_unlock(hx_local_replicas *table, hx_replica *replica);
void hx_replica_mark(hx_local_replicas *table, hx_replica *replica, uint64_t settled_generation);
/* Erases a locked replica's manifest, and ends the lock in any case. The shards stay, as cache. */
hx_status hx_replica_remove(hx_local_replicas *table, hx_replica *replica);
/* Interrupts whoever has locked it, and does the same. */
hx_status hx_replica_drop(hx_local_replicas *table, const hx_key *key);

/* These two need no lock. Neither value ever falls. */
void hx_replica_note(hx_local_replicas *table, const hx_key *key, bool seen_named, hx_deferred_delete deferred);
void hx_replica_note_orphan(hx_local_replicas *table, const hx_key *key);

/* HX_NOT_FOUND unless this node has it. */
hx_status hx_replica_manifest(hx_local_replicas *table, const hx_key *key, bool brief, hx_manifest *manifest_out);

typedef bool hx_replica_filter(const hx_replica_state *state, const void *context);
/* Returns how many pass the filter, which runs under a lock and may be NULL. */
size_t hx_local_replicas_count(hx_local_replicas *table, hx_replica_filter *filter, const void *context);
/* Copies them. The caller frees the array. */
hx_status hx_local_replicas_list(hx_local_replicas *table, hx_replica_filter *filter, const void *context,
                                 hx_replica_state **states_out, size_t *count_out);
/* Shows each that comes after a key, or all, to `visit` until that returns false. It runs under a lock. */
void hx_local_replicas_visit(hx_local_replicas *table, const hx_key *after,
                             bool (*visit)(const hx_replica *replica, void *context), void *context);
/* How many have been added since the start. */
uint64_t hx_local_replicas_additions(const hx_local_replicas *table);
/* Has repair look at each one again. */
void hx_local_replicas_unsettle(hx_local_replicas *table);

#endif
