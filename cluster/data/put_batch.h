/* Some of a put's blocks on their way to their owners, with one call to each: those of one shard, or many opaque ones.
 * One thread at a time. */
#ifndef HX_CLUSTER_DATA_PUT_BATCH_H
#define HX_CLUSTER_DATA_PUT_BATCH_H

#include "cluster/data/put_plan.h"
#include "rpc/dataplane/client/send_buffer.h"

typedef struct hx_put_batch hx_put_batch;

/* What all of one put's batches share. They borrow it. */
typedef struct hx_put_route {
    hx_shard_copier *copier;
    hx_counter *sent_bytes;
    const hx_chain *chain;
    hx_put_options options;
    const hx_view *view;
    hx_holders *plan;   /* or NULL */
    size_t block_bytes; /* of the slice; 0 if it only has the owners make durable what they have */
    bool is_long;       /* it sends more than one message */
    hx_error failure;   /* the latest of an owner */
} hx_put_route;

/* Takes the leading `blocks`. An owner's failure only ends that owner's part, here and below. */
hx_status hx_put_batch_start(hx_put_route *route, hx_range blocks, hx_put_batch **batch_out);
hx_range hx_put_batch_blocks(const hx_put_batch *batch);
/* Its next bytes. */
void hx_put_batch_send(hx_put_batch *batch, hx_send_buffer *chunk);

typedef struct hx_batch_result {
    uint32_t fewest_copies; /* of any of its blocks */
    size_t new_blocks;
} hx_batch_result;

/* After all its bytes: waits for the owners. */
hx_batch_result hx_put_batch_finish(hx_put_batch *batch);
/* Takes NULL. */
void hx_put_batch_free(hx_put_batch *batch);

/* A put sends what it has at least this often, or the owners would give up on a slow client that this server still
 * waits for. */
enum { HX_MAX_LINGER_MS = 250 };

#endif
