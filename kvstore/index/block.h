/* An entry of the index and its copies in memory. The index owns both, and the store's lock guards them. Where a
 * block lies on disk, and which load fills a copy, are handles that kvstore/transfer sets and the index only tests
 * for NULL. */
#ifndef HX_KVSTORE_INDEX_BLOCK_H
#define HX_KVSTORE_INDEX_BLOCK_H

#include "kvstore/policy/policy.h"
#include "kvstore/schema/namespace.h"
#include "tiers/memory/dram.h"

typedef struct hx_block hx_block;
typedef struct hx_index hx_index;

/* One block's bytes in device memory or DRAM. Without a block it is private: a sequence's tail, a put in progress, or
 * what a reader still holds of a deleted block. Its memory is reused only once it has neither block nor pins. */
typedef struct hx_block_copy {
    hx_policy_node node;
    hx_block *block;
    hx_namespace *space;
    struct hx_load *load; /* while that is filling it */
    /* The rest of its block's places, which block.c keeps here: */
    struct hx_block_copy *slower;
    struct hx_segment *segment; /* only in the fastest copy */
    uint32_t pins;
    unsigned layers : 14; /* fewer than a block's only in a lease's private copy of some */
    hx_tier tier : 2;
    uint8_t first_device; /* its parts lie on consecutive ones */
    bool failed : 1;      /* its load did */
    bool leaked : 1;      /* a device that was given up for hung may yet write here, so it is never reused */
    hx_dram_place dram;
    uint64_t parts[]; /* on devices, an offset for each TPA rank */
} hx_block_copy;

enum { HX_BLOCK_NUMBER_BITS = 31, HX_DEPTH_BITS = 24, HX_PARENT_BITS = 48, HX_PLACE_SHIFT = 3 };

/* An entry of the index, in one cache line. It exists while some tier holds its bytes, so a pointer to one is good only
 * until the next eviction or unlock. */
struct __attribute__((packed, aligned(4))) hx_block {
    uint8_t key_start[HX_INDEXED_KEY_BYTES];
    hx_policy_node on_disk;
    uint64_t next_in_bucket : HX_BLOCK_NUMBER_BITS;
    bool in_memory : 1;
    uint64_t place : HX_ADDRESS_BITS - HX_PLACE_SHIFT; /* its fastest copy if `in_memory`, and else its segment */
    unsigned named : 3;                                /* a bit for each tier in which a named context keeps it */
    uint64_t parent : HX_PARENT_BITS;                  /* the low bits of its key's prefix */
    unsigned depth : HX_DEPTH_BITS;
    unsigned slot : 6;
    bool dirty : 1;   /* queued for the disk, or on its way there */
    bool awaited : 1; /* and a durable put has asked for that */
};

static inline void *hx_block_place(const hx_block *block)
{
    return hx_address_unpack((uint64_t)block->place << HX_PLACE_SHIFT);
}

/* Its copy on the devices or in DRAM, or NULL. */
static inline hx_block_copy *hx_block_in(const hx_block *block, hx_tier tier)
{
    hx_block_copy *copy = block->in_memory ? hx_block_place(block) : NULL;
    return copy && copy->tier != tier ? (tier == HX_DRAM ? copy->slower : NULL) : copy;
}

/* NULL unless the disk has it. */
static inline struct hx_segment *hx_block_segment(const hx_block *block)
{
    return block->in_memory ? ((hx_block_copy *)hx_block_place(block))->segment : hx_block_place(block);
}

/* These take NULL. A copy's `tier` must be set. */
void hx_block_set_copy(hx_block *block, hx_tier tier, hx_block_copy *copy);
void hx_block_set_segment(hx_block *block, struct hx_segment *segment);

static inline bool hx_block_has_key(const hx_block *block, const hx_key *key)
{
    return memcmp(block->key_start, key, sizeof block->key_start) == 0;
}

/* As far as the index has it, and then zeros. That finds the block, but its checksums take the whole key. */
static inline hx_key hx_block_key(const hx_block *block)
{
    hx_key key = {{0}};
    memcpy(&key, block->key_start, sizeof block->key_start);
    return key;
}

/* The fastest tier that has all of the block's bytes now, or HX_TIERS if they are only on their way. */
hx_tier hx_block_tier(const hx_block *block);
const hx_namespace *hx_block_space(const hx_index *index, const hx_block *block);
/* Only the disk has it and cannot read it now, so a write may supply its bytes again. */
bool hx_block_wants_bytes(const hx_index *index, const hx_block *block);
/* And its drive is still quarantined, so it counts as a miss. */
bool hx_block_is_offline(const hx_index *index, const hx_block *block);

#endif
