/* The tier below disk and pool, which is a bucket, behind a table of operations that kvstore/object_tier.c fills in.
 * Every operation is called without the store's lock, on any thread, and ends in bounded time. So are the functions
 * here, which are in remote.c. A chain uses the tier from hx_chain_use_remote on. */
#ifndef HX_KVSTORE_TRANSFER_OBJECT_HOOKS_H
#define HX_KVSTORE_TRANSFER_OBJECT_HOOKS_H

#include "kvstore/bucket/read.h"
#include "kvstore/transfer/chain.h"
#include "kvstore/transfer/put.h"

typedef struct hx_object_tier hx_object_tier;
typedef struct hx_object_put hx_object_put;
typedef hx_status hx_put_finisher(hx_put *put, hx_put_result *result_out);

typedef struct hx_object_hooks {
    hx_object_tier *tier;
    hx_bucket *bucket;
    /* Starts copying the chain's blocks from the bucket into the store's own tiers, up to `end_block`. Never waits. */
    void (*promote)(hx_object_tier *tier, const hx_chain *chain, size_t end_block);
    /* Around a put to the other tiers. The first brings back the blocks that it builds on, and the second queues the
     * blocks up to `end_block` for the bucket. */
    void (*before_put)(hx_object_tier *tier, const hx_chain *chain, const hx_put_options *options);
    void (*after_put)(hx_object_tier *tier, const hx_chain *chain, size_t end_block);
    /* Calls `finish` for such a put of a named context, which then replaces any of its name in the bucket. */
    hx_status (*name_above)(hx_object_tier *tier, const hx_chain *chain, const hx_put_options *options,
                            hx_put_finisher *finish, hx_put *put, hx_put_result *result_out);
    /* A put of a context that is pinned to HX_OBJECT, as those of hx_remote_blocks. */
    hx_status (*put_start)(hx_object_tier *tier, const hx_chain *chain, const hx_put_options *options,
                           hx_object_put **put_out);
    hx_status (*put_fill)(hx_object_put *put, size_t size, hx_put_filler *fill, void *context);
    hx_status (*put_finish)(hx_object_put *put, hx_put_result *result_out);
    void (*put_free)(hx_object_put *put);
} hx_object_hooks;

/* Borrows the table, before any chain or delete. */
void hx_transfers_set_object_hooks(hx_transfers *transfers, const hx_object_hooks *hooks);

/* How many of the blocks, from the first on, the bucket could serve now. */
size_t hx_chain_count_in_bucket(const hx_chain *chain, hx_range blocks);
/* The same for the tiers above it: the store's own, and the pool if the chain uses one. */
size_t hx_chain_count_above_bucket(const hx_chain *chain, hx_range blocks);
/* Starts on the leading blocks that are to be read from the bucket, or else gives HX_NOT_FOUND. In that case it may
 * shorten `*blocks` to those that the pool has. */
hx_status hx_chain_read_bucket(const hx_chain *chain, hx_range *blocks, hx_range layers, hx_bucket_read **read_out);

#endif
