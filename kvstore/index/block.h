/* An entry of the index and its copies in memory. The index owns both, and the store's lock guards them. Where a
 * block lies on disk, and which load fills a copy, are handles that kvstore/transfer sets and the index only tests
 * for NULL. */
#ifndef HX_KVSTORE_INDEX_BLOCK_H
#define HX_KVSTORE_INDEX_BLOCK_H

#include "kvstore/policy/policy.h"
#include "kvstore/schema/namespace.h"

typedef struct hx_block hx_block;
typedef struct hx_index hx_index;

/* One block's bytes in device memory or DRAM. Without a block it is private: a sequence's tail, a put in progress, or
 * what a reader still holds of a deleted block. Its memory is reused only once it has neither block nor pins. */
typedef struct hx_block_copy {
    hx_policy_node node;
    hx_block *block;
    hx_namespace *space;
    struct hx_load *load; /* while that is filling it */
    uint32_t pins;
    unsigned layers : 14; /* fewer than a block's only in a lease's private copy of some */
    hx_tier tier : 2;
    uint8_t first_memory; /* its parts lie in consecutive ones */
    bool failed : 1;      /* its load did */
    bool leaked : 1;      /* a device that was given up for hung may yet write here, so it is never reused */
    char *dram;
    uint64_t parts[]; /* offsets: one in DRAM, and one for each TPA rank on devices */
} hx_block_copy;

/* An entry of the index. It exists while some tier holds its bytes, so a pointer to one is good only until the next
 * eviction or unlock. */
struct hx_block {
    hx_key key;
    uint64_t parent; /* the prefix of its key */
    hx_block *next_in_bucket;
    hx_block_copy *in[HX_DISK];
    struct hx_segment *segment;
    hx_policy_node on_disk;
    uint32_t depth;
    uint8_t slot;
    uint8_t named; /* a bit for each tier in which a named context keeps it */
    bool dirty;    /* queued for the disk, or on its way there */
    bool awaited;  /* and a durable put has asked for that */
};

/* The fastest tier that has all of the block's bytes now, or HX_TIERS if they are only on their way. */
hx_tier hx_block_tier(const hx_block *block);
const hx_namespace *hx_block_space(const hx_index *index, const hx_block *block);
/* Only the disk has it and cannot read it now, so a write may supply its bytes again. */
bool hx_block_wants_bytes(const hx_index *index, const hx_block *block);
/* And its drive is still quarantined, so it counts as a miss. */
bool hx_block_is_offline(const hx_index *index, const hx_block *block);

#endif
