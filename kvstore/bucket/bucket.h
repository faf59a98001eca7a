/* Blocks and named contexts in an S3 bucket, which any number of servers may share. They agree on what it holds through
 * a log in the bucket, and each keeps the log's result in memory, so a lookup sends no request. This part knows keys,
 * but not chains or the other tiers. Any thread, without the store's lock. A function that waits may be on a fiber. */
#ifndef HX_KVSTORE_BUCKET_BUCKET_H
#define HX_KVSTORE_BUCKET_BUCKET_H

#include "base/metrics.h"
#include "kvstore/schema/store_options.h"

typedef struct hx_bucket hx_bucket;

typedef struct hx_bucket_counters {
    hx_counter capacity_bytes, used_bytes, pinned_bytes, blocks, contexts;
    hx_counter hit_blocks, hit_bytes, read_bytes, admitted_bytes, written_bytes, evicted_blocks;
    hx_counter queued_blocks, dropped_blocks, corrupt_blocks, errors, pending_deletes, degraded;
} hx_bucket_counters;

/* All is borrowed until the close, except the directory and the options' URL. */
typedef struct hx_bucket_setup {
    const hx_store_options *options;
    const char *data_dir; /* for deletes that wait for the bucket; or NULL */
    hx_bucket_counters *counters;
    /* Applies another server's delete to this one's own tiers. With no keys it is all of the layer group's blocks, and
     * with no digest those of every namespace. */
    hx_status (*delete_copies)(void *context, const hx_key *digest, const hx_key *keys, size_t count);
    void *context;
} hx_bucket_setup;

/* Reads the log. A wrong setting is refused, but a bucket that is away is tried again until it is back. */
hx_status hx_bucket_open(const hx_bucket_setup *setup, hx_bucket **bucket_out);
/* Fails all requests from now on, so that their callers end. */
void hx_bucket_cancel(hx_bucket *bucket);
/* Once no read or upload is held. Takes NULL. */
void hx_bucket_close(hx_bucket *bucket);

/* Whether it answered last time. */
bool hx_bucket_is_up(hx_bucket *bucket);
/* Waits until the catalog has every change that any server has been told of so far. It fails at once if the bucket is
 * not up, and otherwise within the timeout. */
hx_status hx_bucket_refresh(hx_bucket *bucket);

typedef enum hx_presence {
    HX_READABLE,  /* nothing is while the bucket is away or slow */
    HX_NAMED,     /* the same for a named context, whose reader would rather wait */
    HX_STORED,    /* and not known to be damaged */
    HX_ON_ITS_WAY /* or stored */
} hx_presence;

/* How many leading keys are so, or with `has` false how many are not. */
size_t hx_bucket_count(hx_bucket *bucket, const hx_key *keys, size_t count, hx_presence presence, bool has);
/* The first key that at least `least_pins` named contexts have, or `count`. With `inverts`, the first that fewer do. */
size_t hx_bucket_find_pinned(hx_bucket *bucket, const hx_key *keys, size_t count, uint32_t least_pins, bool inverts);
/* How many of the keys a delete would take. */
size_t hx_bucket_count_unpinned(hx_bucket *bucket, const hx_key *keys, size_t count);
/* Eviction takes what was used longest ago. This gives a time for that, which no other call has. */
int64_t hx_bucket_now_us(hx_bucket *bucket);
void hx_bucket_touch(hx_bucket *bucket, const hx_key *key, int64_t unix_us);

/* ---- Deletes */

/* Around the removal of blocks from the server's own tiers and then from the bucket. Nothing is copied from the bucket
 * to those tiers in between. */
void hx_bucket_begin_delete(hx_bucket *bucket);
void hx_bucket_end_delete(hx_bucket *bucket);
/* Deletes the blocks that no named context in the bucket has: with no keys, all of the layer group's. If the bucket is
 * away, the delete waits for it in the data directory, and nothing is read from the bucket until it has arrived.
 * HX_UNAVAILABLE if it can wait only in memory. */
hx_status hx_bucket_delete(hx_bucket *bucket, const hx_key *digest, const hx_key *keys, size_t count);
/* Waits until no object has bytes of the blocks that have been deleted so far: in this layer group, or with NULL in
 * any, and then the log has no deleted context's tokens either. */
hx_status hx_bucket_purge(hx_bucket *bucket, const hx_key *digest, int64_t deadline_ns);

#endif
