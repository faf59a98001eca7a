/* This node's portions of named contexts: a manifest on its disk, and holds on some of the runs. Every node that holds
 * a run has the manifest, so each can see to its own runs' replicas, and none needs to lead. Any thread. */
#ifndef HX_CLUSTER_PORTIONS_H
#define HX_CLUSTER_PORTIONS_H

#include "cluster/manifest.h"
#include "kvstore/owned.h"

/* What is owed to a delete that had to leave blocks to a put in progress. */
typedef enum hx_debt { HX_OWES_NOTHING, HX_OWES_DELETE, HX_OWES_PURGE } hx_debt;

typedef struct hx_portion_state {
    hx_key key;
    char tenant[HX_MAX_TENANT_BYTES + 1];
    hx_context_info info;
    uint64_t settled_generation; /* the view in which its runs were last seen on all of their owners, or 0 */
    int64_t tried_ns;            /* when that was last attempted */
    bool seen_named;
    bool is_orphan; /* it has no name, and is kept in case a rebuild gives it one */
    hx_debt debt;   /* if it never gets its name */
} hx_portion_state;

typedef struct hx_portion {
    hx_portion_state state;
    size_t file_bytes;
    uint32_t run_count;
    hx_hold **holds;       /* NULL for a run that is not held */
    atomic_bool *is_whole; /* for each run: it is held, and had all its blocks when last looked at */
    bool claimed;
    atomic_bool doomed; /* whoever has claimed it should give up */
} hx_portion;

/* Reads the manifests, and holds each of their runs that the store has any of. */
hx_status hx_portions_open(hx_cluster *cluster);
void hx_portions_close(hx_cluster *cluster);

/* Waits until nobody else has claimed it. Only the claimer may touch its holds. NULL if there is none. */
hx_portion *hx_portion_claim(hx_cluster *cluster, const hx_key *key);
/* The same, but one is made, durably, if there is none. With `rewrites`, its file is written in any case. */
hx_status hx_portion_claim_or_add(hx_cluster *cluster, const hx_manifest *manifest, uint32_t run_count, bool rewrites,
                                  hx_portion **portion_out);
/* Ends a claim. */
void hx_portion_yield(hx_cluster *cluster, hx_portion *portion);
void hx_portion_mark(hx_cluster *cluster, hx_portion *claimed, uint64_t settled_generation);
/* Ends a claim by erasing the manifest. The runs stay, as cache. */
hx_status hx_portion_remove(hx_cluster *cluster, hx_portion *portion);
/* Interrupts any claimer, and does the same. */
hx_status hx_portion_drop(hx_cluster *cluster, const hx_key *key);

/* Needs no claim. Neither value ever falls. */
void hx_portion_note(hx_cluster *cluster, const hx_key *key, bool seen_named, hx_debt debt);
void hx_portion_note_orphan(hx_cluster *cluster, const hx_key *key);

/* HX_NOT_FOUND unless this node has it. */
hx_status hx_portion_manifest(hx_cluster *cluster, const hx_key *key, bool brief, hx_manifest *manifest_out);

typedef bool hx_portion_filter(const hx_portion_state *state, const void *context);
/* Returns how many pass the filter, which runs under a lock and may be NULL. */
size_t hx_portions_count(hx_cluster *cluster, hx_portion_filter *filter, const void *context);
/* Copies them. The caller frees the array. */
hx_status hx_portions_list(hx_cluster *cluster, hx_portion_filter *filter, const void *context,
                           hx_portion_state **states_out, size_t *count_out);
/* Shows each that comes after a key, or all, to `visit` until that returns false. It runs under a lock. */
void hx_portions_visit(hx_cluster *cluster, const hx_key *after,
                       bool (*visit)(const hx_portion *portion, void *context), void *context);
/* Has each one's replicas looked at again. */
void hx_portions_unsettle(hx_cluster *cluster);

#endif
