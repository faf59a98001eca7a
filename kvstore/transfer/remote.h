/* The tier below disk: the blocks of other stores, behind a table of operations that cluster/ fills in. Every operation
 * is called without the store's lock, on any thread, and ends in bounded time. So are the functions here. */
#ifndef HX_KVSTORE_TRANSFER_REMOTE_H
#define HX_KVSTORE_TRANSFER_REMOTE_H

#include "base/size.h"
#include "kvstore/index/chain.h"
#include "kvstore/schema/step.h"
#include "kvstore/transfer/chain.h"
#include "kvstore/transfer/put.h"

typedef struct hx_cluster hx_cluster;
typedef struct hx_fetch hx_fetch;
typedef struct hx_remote_put hx_remote_put;

/* A pool's fetches are about this long, so that a reader can pass the first bytes on while the rest are on their way.
 */
#define HX_FETCH_WINDOW_BYTES (2 * HX_MIB)

typedef struct hx_remote_blocks {
    /* How many of `blocks` it has, from the first on. With `prefetch`, their owners start reading them. */
    size_t (*match)(hx_cluster *cluster, const hx_chain *chain, hx_range blocks, bool prefetch);
    /* Which blocks of every group it has in these steps, by asking their likely owners or else all members. The caller
     * frees the result. NULL is none. */
    hx_step_tiers *(*find_steps)(hx_cluster *cluster, const hx_chain *chain, hx_range steps, bool everywhere);
    /* Starts on `*taken_out` of the blocks, at least one. HX_BUSY: too many bytes are on their way. */
    hx_status (*fetch)(hx_cluster *cluster, const hx_chain *chain, hx_range blocks, hx_range layers,
                       hx_fetch **fetch_out, size_t *taken_out);
    /* The layers of `*blocks_out` leading blocks, back to back and verified, valid until the release. The bytes are
     * NULL if they went to the chain's hx_read_target. */
    hx_status (*await)(hx_fetch *fetch, int64_t deadline_ns, const char **bytes_out, size_t *blocks_out);
    void (*release)(hx_fetch *fetch); /* never waits, but see hx_read_target */

    /* These are as hx_put's, with options that have been checked. Each layer group has a put, and all have the context.
     * The first group's starts first and finishes last. */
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

/* Borrows the table; NULL detaches it. While nothing else calls the store. */
void hx_transfers_set_remote(hx_transfers *transfers, const hx_remote_blocks *remote, hx_cluster *cluster);
/* See hx_store_await_deletes. */
hx_status hx_transfers_await_deletes(hx_transfers *transfers, const char *tenant, uint64_t number);

/* Before its first use: lookups, windows, prefetches, puts and deletes of the chain go to the source too, and to the
 * bucket, where there are those. A `named` chain's blocks are known to be there, so they are sought on every member. */
void hx_chain_use_remote(hx_chain *chain, bool named);
bool hx_chain_uses_remote(const hx_chain *chain);
bool hx_chain_is_named(const hx_chain *chain);
/* Whether the store's own blocks of this chain may have been deleted in the pool, and so must not be used. Never
 * waits. */
bool hx_chain_may_be_deleted(const hx_chain *chain);
/* When the reader stops waiting, so that the pool can pass over a silent member in good time. */
void hx_chain_set_deadline(hx_chain *chain, int64_t deadline_ns);
/* How long that was from the call; 0 if it was not made. */
int64_t hx_chain_timeout_ms(const hx_chain *chain);
/* Extends a match of `blocks` by what the pool and then the bucket have of the rest. */
void hx_chain_match_remote(const hx_chain *chain, hx_range blocks, bool prefetch, hx_match *match);
/* As hx_chain_resume, over the store's own tiers, the pool and the bucket together. */
hx_match hx_chain_resume_remote(const hx_chain *chain, const hx_selection *selection, size_t limit_tokens);

/* What the pool keeps with a chain and all its groups, and releases with them. */
typedef struct hx_remote_state {
    void (*release)(struct hx_remote_state *state);
} hx_remote_state;

/* Where that is kept; NULL at first. */
hx_remote_state **hx_chain_remote_state(const hx_chain *chain);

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

#endif
