/* Writes blocks through host memory. The first complete write of a key wins; later ones change nothing. A put borrows
 * its chain, and belongs to one thread at a time, which does not hold the store's lock. */
#ifndef HX_KVSTORE_TRANSFER_PUT_H
#define HX_KVSTORE_TRANSFER_PUT_H

#include "base/scatter.h"
#include "kvstore/index/chain.h"

typedef struct hx_put hx_put;

typedef struct hx_context_options {
    const char *name; /* a context that has it is replaced, atomically; its blocks stay as ordinary cache */
    hx_tier pin;      /* HX_DISK, a tier that keeps the blocks as well, or HX_OBJECT in its place */
    int64_t ttl_ms;   /* from now; 0 is for ever */
    /* Unless NULL, the put moves this version into or out of the bucket, and fails as busy if the name has another. */
    const struct hx_context_info *moves;
} hx_context_options;

typedef struct hx_put_options {
    bool durable;        /* finish only when the blocks would survive a power cut */
    int64_t deadline_ns; /* for every wait of this put */
    /* With a slice the put carries only that part of each block. Puts with one write id join, and a block appears when
     * they cover it. Parts still alone at the first one's deadline are discarded. */
    const hx_slice *slice;
    uint64_t write_id;
    int64_t join_ms;    /* if set, a block waits this long for its other slices, whatever the deadline */
    size_t first_block; /* the bytes start at this block; whole blocks are kept only if the one before is cached */
    /* Makes the chain a named context (kvstore/context.h), and the put durable. One that cannot fit is refused at the
     * start. With `first_block` past the end it carries no bytes, and names what is cached. Borrowed until the end. */
    const hx_context_options *context;
} hx_put_options;

typedef struct hx_put_result {
    size_t stored_blocks; /* the chain's cached prefix now; short of the chain where the budgets are */
    size_t new_blocks;    /* completed by this put; the others existed */
} hx_put_result;

hx_status hx_put_start(const hx_chain *chain, const hx_put_options *options, hx_put **put_out);
/* Whether such a put's bytes go straight to the bucket. Every layer group's put then has the context. */
bool hx_put_goes_to_bucket(const hx_put_options *options);
/* Whether they go to the store's own tiers, and not to a pool or the bucket. */
bool hx_put_is_local(const hx_put *put);
/* The chain's blocks back to back, cut anywhere. Waits for room while the disk catches up. After a failure, abort. */
hx_status hx_put_append(hx_put *put, const void *bytes, size_t size);
/* Writes the put's next `size` bytes to `to`, without the store's lock. If `to` is NULL, it passes over them. */
typedef hx_status hx_put_filler(void *context, void *to, size_t size);
/* As hx_put_append, for bytes that are not in memory yet. Not for a put that goes to a pool. */
hx_status hx_put_fill(hx_put *put, size_t size, hx_put_filler *fill, void *context);

/* In place of those two, for a writer that fills many blocks at once. Only for a local put.
 *
 * Gives the place of the next block, from the start of the put's first row in it to the end of its last. That is empty
 * if the block is not wanted, which is then passed over. While earlier blocks are reserved it never waits, and HX_BUSY
 * means that those must be committed first. */
hx_status hx_put_reserve(hx_put *put, hx_scatter *rows_out);
/* The oldest `count` reserved blocks have their bytes. */
hx_status hx_put_commit(hx_put *put, size_t count);
/* Before an abort: a device that was given up may yet write to the reserved blocks, so their memory is never reused. */
void hx_put_leak_reserved(hx_put *put);

/* Frees the put. Fails if bytes are missing, or if a durable put is not wholly on disk. */
hx_status hx_put_finish(hx_put *put, hx_put_result *result_out);
/* Frees the put. The whole blocks that it received stay. */
void hx_put_abort(hx_put *put);

#endif
