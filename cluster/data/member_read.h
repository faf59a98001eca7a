/* Asks one member, or this node's own share, for blocks of one group in one shard, or for a list of opaque blocks. A
 * read may go to several in turn, each taking up where the last ended. On a thread that may wait. */
#ifndef HX_CLUSTER_DATA_MEMBER_READ_H
#define HX_CLUSTER_DATA_MEMBER_READ_H

#include "cluster/data/shards.h"
#include "cluster/membership/members.h"

typedef enum hx_fetch_kind { HX_FETCH_BYTES, HX_FETCH_LOOKUP, HX_FETCH_PREFETCH } hx_fetch_kind;

/* What all of a node's reads from the pool share. */
typedef struct hx_fetch_source {
    const hx_node *node;
    hx_members *members;
    hx_delete_tracker *tracker;
    hx_counter hit_blocks, hit_bytes, checksum_failures;
    /* Opaque blocks are asked for with no search, but not before this: some were lately found away from their owners.
     */
    _Atomic int64_t search_until_ns;
} hx_fetch_source;

/* Everything is borrowed. */
typedef struct hx_member_read {
    hx_fetch_source *source;
    hx_fetch_kind kind;
    const Helixkv__V1__Chain *shard;
    hx_range blocks; /* counted from the shard's first */
    hx_range layers, heads;
    size_t block_tokens, head_bytes;
    int64_t patience_ms; /* see hx_fetch_patience_ms */
    hx_canceller *canceller;

    /* Each block goes to a slot: that of its place among `blocks`, unless they are listed. */
    char *first_row;
    size_t slot_stride, layer_stride;
    const uint32_t *slots;
    /* May be NULL. Told of each block once it is verified and in its slot, or known to be there. */
    void (*on_arrival)(void *context, uint32_t slot);
    void *context;

    uint32_t found; /* the leading blocks that have arrived */
} hx_member_read;

/* How long the chain's reader can wait for a silent member, and still have time for another. 0 is the peer timeout. */
int64_t hx_fetch_patience_ms(const hx_node *node, const hx_chain *chain, hx_fetch_kind kind);
/* Raises `found`, also if it then fails. A NULL peer is this node's share. Lacking blocks is no failure. */
hx_status hx_member_read_from(hx_member_read *read, hx_peer *peer);

#endif
