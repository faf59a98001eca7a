/* The tier below disk: other stores, behind a table of operations that cluster/ fills in. Once it is attached, the
 * store's namespaces and named contexts are the source's, and so are the blocks of each chain that asks for it.
 * Every operation is called without the store's lock, on any thread, and ends in bounded time. */
#ifndef HX_KVSTORE_REMOTE_SOURCE_H
#define HX_KVSTORE_REMOTE_SOURCE_H

#include "kvstore/context.h"

typedef struct hx_cluster hx_cluster;
typedef struct hx_fetch hx_fetch;
typedef struct hx_remote_put hx_remote_put;

typedef struct hx_remote_blocks {
    /* How many of `blocks` it has, from the first on. With `prefetch`, their owners start reading them. */
    size_t (*match)(hx_cluster *cluster, const hx_chain *chain, hx_range blocks, bool prefetch);
    /* Starts on `*taken_out` of the blocks, at least one. HX_BUSY: too many bytes are on their way. */
    hx_status (*fetch)(hx_cluster *cluster, const hx_chain *chain, hx_range blocks, hx_range layers,
                       hx_fetch **fetch_out, size_t *taken_out);
    /* The layers of `*blocks_out` leading blocks, back to back and verified, valid until the release. The bytes are
     * NULL if they have landed. */
    hx_status (*await)(hx_fetch *fetch, int64_t deadline_ns, const char **bytes_out, size_t *blocks_out);
    void (*release)(hx_fetch *fetch); /* never waits, but see hx_read_target */

    /* These are as hx_put's, with options that have been checked. */
    hx_status (*put_start)(hx_cluster *cluster, const hx_chain *chain, const hx_put_options *options,
                           hx_remote_put **put_out);
    hx_status (*put_append)(hx_remote_put *put, const void *bytes, size_t size);
    hx_status (*put_finish)(hx_remote_put *put, hx_put_result *result_out); /* does not free it */
    void (*put_free)(hx_remote_put *put);

    hx_status (*remove)(hx_cluster *cluster, const hx_chain *chain, size_t first_block, bool purge, int64_t deadline_ns,
                        size_t *deleted_out);
    /* Until this store has applied all the tenant's deletes that it knows of, and at least `number` of them.
     * HX_BUSY at the deadline, or at once if there may be some that it cannot know of. */
    hx_status (*await_deletes)(hx_cluster *cluster, const char *tenant, uint64_t number, int64_t deadline_ns);
} hx_remote_blocks;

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
    hx_status (*delete_context)(hx_cluster *cluster, const char *tenant, const char *name, bool purge,
                                int64_t deadline_ns, size_t *deleted_out);
} hx_remote_names;

/* Zeroed is a store that is in no pool. */
typedef struct hx_pool_health {
    bool on;
    bool draining, drained; /* the second: and it holds no named context any more */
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

/* Before its first use: lookups, windows, prefetches, puts and deletes of the chain go to the source too, if there is
 * one. A `named` chain's blocks are known to be there, so they are sought on every member. */
void hx_chain_use_remote(hx_chain *chain, bool named);
/* Before a `named` chain is read, since its shards do not wait for deletes: HX_NOT_FOUND if the source has lost the
 * name.
 */
hx_status hx_store_check_context(hx_store *store, const char *tenant, const char *name);
bool hx_chain_is_named(const hx_chain *chain);

/* What a reader wants of the blocks that are fetched. */
typedef struct hx_read_target {
    hx_range heads; /* the others are left undefined */
    /* Unless NULL, each row goes straight to its place here, which saves a copy. Such a lease has no bytes of its own,
     * and its release waits until nothing more is written. */
    char *bytes;
    uint32_t first_block, first_layer;
    size_t block_stride, layer_stride;
} hx_read_target;

/* Borrows it, while leases are started. NULL is whole blocks again. */
void hx_chain_set_target(const hx_chain *chain, const hx_read_target *target);
hx_read_target hx_chain_target(const hx_chain *chain);
/* After a wait: whether its rows are in their places. */
bool hx_lease_is_in_target(const hx_lease *lease);

/* For a request about one shard: HX_BUSY unless this store applies the tenant's deletes, up to `number`, soon. */
hx_status hx_store_await_deletes(hx_store *store, const char *tenant, uint64_t number);

/* Whether the store's own blocks of this chain may have been deleted in the pool, and so must not be used. Never waits.
 */
bool hx_chain_may_be_deleted(const hx_chain *chain);

/* For an engine, which reads and writes only the store's own tiers. Both do nothing without a source, and a failure
 * costs only a recompute, so both give up long before the deadline if the pool is slow. The first copies what follows
 * the store's own prefix from the source, and the second what follows the source's to it. */
void hx_store_pull(hx_store *store, const char *tenant, const char *namespace_name, const hx_chain_source *tokens,
                   int64_t deadline_ns);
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

/* The root, then each block's. */
const hx_key *hx_chain_keys(const hx_chain *chain);
/* Keys from this block on take more than tokens. */
size_t hx_chain_plain_blocks(const hx_chain *chain);
const char *hx_chain_namespace(const hx_chain *chain);

hx_status hx_store_create_own_namespace(hx_store *store, const char *name, const hx_namespace_spec *spec,
                                        int64_t deadline_ns);
hx_status hx_store_delete_own_namespace(hx_store *store, const char *tenant, const char *name, int64_t deadline_ns);
/* A NULL tenant is all of them. */
hx_status hx_store_list_own_namespaces(hx_store *store, const char *tenant, hx_namespace_info **infos_out,
                                       size_t *count_out);

#endif
