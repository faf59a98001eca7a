/* This node's portions of named contexts: a manifest on its disk, and holds on some of the shards. Every node that
 * holds a shard has the manifest, so each can see to its own shards' replicas, and none needs to lead. Any thread. */
#ifndef HX_CLUSTER_CONTEXTS_LOCAL_REPLICAS_H
#define HX_CLUSTER_CONTEXTS_LOCAL_REPLICAS_H

#include "cluster/contexts/manifest.h"
#include "kvstore/local_shard.h"

/* What is owed to a delete that had to leave blocks to a put in progress. */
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
    atomic_bool is_being_dropped; /* whoever has is_locked it should give up */
} hx_replica;

/* Reads the manifests, and holds each of their shards that the store has any of. */
hx_status hx_local_replicas_open(hx_cluster *cluster);
void hx_local_replicas_close(hx_cluster *cluster);

/* Waits until nobody else has is_locked it. Only the claimer may touch its holds. NULL if there is none. */
hx_replica *hx_replica_lock(hx_cluster *cluster, const hx_key *key);
/* The same, but one is made, durably, if there is none. With `rewrites`, its file is written in any case. */
hx_status hx_replica_lock_or_add(hx_cluster *cluster, const hx_manifest *manifest, uint32_t shard_count, bool rewrites,
                                 hx_replica **replica_out);
/* Ends a claim. */
void hx_replica_unlock(hx_cluster *cluster, hx_replica *replica);
void hx_replica_mark(hx_cluster *cluster, hx_replica *is_locked, uint64_t settled_generation);
/* Ends a claim by erasing the manifest. The shards stay, as cache. */
hx_status hx_replica_remove(hx_cluster *cluster, hx_replica *replica);
/* Interrupts any claimer, and does the same. */
hx_status hx_replica_drop(hx_cluster *cluster, const hx_key *key);

/* Needs no claim. Neither value ever falls. */
void hx_replica_note(hx_cluster *cluster, const hx_key *key, bool seen_named, hx_deferred_delete deferred);
void hx_replica_note_orphan(hx_cluster *cluster, const hx_key *key);

/* HX_NOT_FOUND unless this node has it. */
hx_status hx_replica_manifest(hx_cluster *cluster, const hx_key *key, bool brief, hx_manifest *manifest_out);

typedef bool hx_replica_filter(const hx_replica_state *state, const void *context);
/* Returns how many pass the filter, which runs under a lock and may be NULL. */
size_t hx_local_replicas_count(hx_cluster *cluster, hx_replica_filter *filter, const void *context);
/* Copies them. The caller frees the array. */
hx_status hx_local_replicas_list(hx_cluster *cluster, hx_replica_filter *filter, const void *context,
                                 hx_replica_state **states_out, size_t *count_out);
/* Shows each that comes after a key, or all, to `visit` until that returns false. It runs under a lock. */
void hx_local_replicas_visit(hx_cluster *cluster, const hx_key *after,
                             bool (*visit)(const hx_replica *replica, void *context), void *context);
/* Has each one's replicas looked at again. */
void hx_local_replicas_unsettle(hx_cluster *cluster);

#endif
