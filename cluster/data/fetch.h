/* Finding blocks of one group in one shard: in this node's share, and then on one member after another, each taking up
 * where the last ended.
 */
#ifndef HX_CLUSTER_DATA_FETCH_H
#define HX_CLUSTER_DATA_FETCH_H

#include "base/wait_queue.h"
#include "cluster/data/shard_placement.h"
#include "cluster/membership/members.h"

typedef enum hx_fetch_kind { HX_FETCH_BYTES, HX_FETCH_LOOKUP, HX_FETCH_PREFETCH } hx_fetch_kind;

/* What all of a node's fetches share. */
typedef struct hx_fetch_source {
    const hx_node *node;
    hx_members *members;
    hx_counter hit_blocks, hit_bytes, checksum_failures;
} hx_fetch_source;

struct hx_fetch {
    hx_fetch_source *source;
    hx_fetch_kind kind;
    hx_shard_message *shard;
    hx_shard_place place;
    hx_range blocks; /* counted from the shard's first */
    hx_range layers, heads;
    size_t block_tokens, head_bytes;
    int64_t patience_ms; /* see hx_fetch_patience_ms */
    hx_canceller canceller;

    char *buffer; /* NULL if the rows go to the reader's memory */
    size_t buffer_bytes;
    char *first_row;
    size_t block_stride, layer_stride;
    size_t found;
    hx_error failure; /* of a member that may have had more */

    /* The fetcher's, under its lock */
    hx_link link;
    hx_wait_queue finished;
    uint32_t users;
    bool running, done;
};

/* How long the chain's reader can wait for a silent member, and still have time for another. 0 is the peer timeout. */
int64_t hx_fetch_patience_ms(const hx_node *node, const hx_chain *chain, hx_fetch_kind kind);
/* Sets `found`. On a thread that may wait. */
void hx_fetch_run(hx_fetch *fetch);

#endif
