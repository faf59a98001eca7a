/* Makes the store a member of a pool, behind tables of operations that cluster/ fills in; kvstore/transfer/remote.h has
 * the one for blocks. Once it is attached, the store's namespaces and named contexts are the source's, and so are the
 * blocks of each chain that asks for it. Every operation is called without the store's lock, on any thread, and ends in
 * bounded time. */
#ifndef HX_KVSTORE_REMOTE_SOURCE_H
#define HX_KVSTORE_REMOTE_SOURCE_H

#include "kvstore/context.h"
#include "kvstore/context/named_context.h"
#include "kvstore/index/chain.h"
#include "kvstore/store.h"
#include "kvstore/transfer/put.h"
#include "kvstore/transfer/remote.h"
#include "kvstore/transfer/sequence.h"

/* These are as the store's functions of like names. */
typedef struct hx_remote_names {
    hx_status (*create_namespace)(hx_cluster *cluster, const char *name, const hx_namespace_spec *spec,
                                  int64_t deadline_ns);
    hx_status (*delete_namespace)(hx_cluster *cluster, const char *tenant, const char *name, int64_t deadline_ns);
    /* Brings the store's own namespaces up to date, as far as it can. */
    void (*learn_namespaces)(hx_cluster *cluster);
    hx_status (*open_context)(hx_cluster *cluster, const char *tenant, const char *name, hx_context_info *info_out,
                              hx_chain **chain_out);
    hx_status (*check_context)(hx_cluster *cluster, const char *tenant, const char *name);
    size_t (*list_contexts)(hx_cluster *cluster, const char *tenant, const char *after, size_t most,
                            hx_context_info *infos_out);
    hx_status (*update_context)(hx_cluster *cluster, const char *tenant, const char *name, const hx_tier *pin,
                                const int64_t *ttl_ms, int64_t deadline_ns);
    /* With `only`, any other version of the name is HX_NOT_FOUND. */
    hx_status (*delete_context)(hx_cluster *cluster, const char *tenant, const char *name, const hx_context_info *only,
                                bool purge, int64_t deadline_ns, size_t *deleted_out);
} hx_remote_names;

/* Zeroed is a store that is in no pool. */
typedef struct hx_pool_health {
    bool on;
    bool draining, drained; /* the second: and it has handed over its share */
    bool has_etcd;
    bool isolated; /* it has heard from nobody for its lease, so it serves nothing that it has stored */
} hx_pool_health;

typedef struct hx_remote_source {
    hx_cluster *cluster;
    hx_remote_blocks blocks;
    hx_remote_names names;
    hx_pool_health (*health)(hx_cluster *cluster); /* never waits */
} hx_remote_source;

/* Borrows the source; NULL detaches it. While nothing else calls the store. */
void hx_store_attach(hx_store *store, const hx_remote_source *source);
bool hx_store_has_source(const hx_store *store);
hx_pool_health hx_store_pool_health(const hx_store *store);

/* Before a `named` chain is read, since its shards do not wait for deletes: HX_NOT_FOUND if the source has lost the
 * name. After a restart it waits until the context's blocks are loaded, or fails with HX_TIMEOUT. */
hx_status hx_store_check_context(hx_store *store, const char *tenant, const char *name);

/* For a request about one shard: HX_BUSY unless this store applies the tenant's deletes, up to `number`, soon. */
hx_status hx_store_await_deletes(hx_store *store, const char *tenant, uint64_t number);

/* For an engine, which reads and writes only the store's own tiers. Both do nothing without a source, and a failure
 * costs only a recompute, so both give up long before the deadline if the pool is slow. The first copies what follows
 * the store's own prefix from the source, and the second what follows the source's to it. If `sequence`, which may be
 * NULL, is new, has these tokens and fits the devices, the first only has it load them straight from the source. */
void hx_store_pull(hx_store *store, const char *tenant, const char *namespace_name, const hx_chain_source *tokens,
                   hx_sequence *sequence, int64_t deadline_ns);
void hx_store_push(hx_store *store, const char *tenant, const char *namespace_name, const hx_chain_source *tokens,
                   int64_t deadline_ns);

typedef struct hx_block_sink {
    hx_status (*take)(void *context, const void *bytes, size_t size);
    void *context;
} hx_block_sink;

hx_block_sink hx_put_sink(hx_put *put);
/* Gives a chain's blocks to the sink, until the first that is missing. */
hx_status hx_chain_copy(const hx_chain *chain, hx_range blocks, hx_block_sink sink, int64_t deadline_ns,
                        size_t *copied_out);

/* ---- What a source needs of the store's own state */

hx_status hx_store_create_own_namespace(hx_store *store, const char *name, const hx_namespace_spec *spec,
                                        int64_t deadline_ns);
hx_status hx_store_delete_own_namespace(hx_store *store, const char *tenant, const char *name, int64_t deadline_ns);
/* A NULL tenant is all of them. */
hx_status hx_store_list_own_namespaces(hx_store *store, const char *tenant, hx_namespace_info **infos_out,
                                       size_t *count_out);

#endif
