/* Which blocks the named contexts keep, and in which tiers. Pins form a tree of keys apart from the index, so they can
 * be taken before the blocks arrive and they outlast damage. They are not the short pins of readers and writers. With
 * the store's lock, which those that walk a context let go of now and then. */
#ifndef HX_KVSTORE_INDEX_CONTEXT_PINS_H
#define HX_KVSTORE_INDEX_CONTEXT_PINS_H

#include "kvstore/index/block.h"
#include "kvstore/index/chain.h"

typedef struct hx_pin {
    hx_key key;
    struct hx_pin *parent;       /* valid only while some context pins both */
    uint32_t contexts[HX_TIERS]; /* that keep it there; all of them keep it on disk */
    uint32_t timed;              /* how many of those are timed pins (kvstore/timed_pins.h), which deletes ignore */
} hx_pin;

/* One context's pins, in the first of its layer groups and through that in the others. Zeroed is none. */
typedef struct hx_pins {
    hx_namespace *space;
    hx_pin *last;
    hx_tier tier;
    hx_range blocks; /* that end in `last` */
    struct hx_pins *next_group;
    bool is_timed;
} hx_pins;

/* Of an index of this size. Needs no lock. */
static inline uint64_t hx_most_pinned_blocks(uint64_t max_blocks)
{
    return max_blocks / 4 * 3;
}

/* The most that pins may take of a tier: three quarters of the disk's room for segments, and half of a memory tier. */
uint64_t hx_pins_limit(const hx_index *index, hx_tier tier);
/* HX_NO_SPACE, naming the budget to raise, unless the chain's blocks could be pinned in that tier. */
hx_status hx_pins_check(const hx_chain *chain, hx_tier tier);
/* At the start, without the lock: the same for the pins that there are, and the size of the index. */
hx_status hx_pins_check_index(const hx_index *index);
/* Pins the chain's blocks on disk and at `tier`, whatever the limits. */
hx_status hx_pins_take(const hx_chain *chain, hx_tier tier, hx_pins *pins_out);
/* The same within the limits, and unless the tier is off. */
hx_status hx_pins_reserve(const hx_chain *chain, hx_tier tier, hx_pins *pins_out);
/* For a timed pin: on disk, or without a disk in DRAM. Such pins may take a quarter of what their tenant may pin. */
hx_status hx_pins_reserve_timed(const hx_chain *chain, hx_pins *pins_out);
void hx_pins_release(hx_index *index, hx_pins *pins);
/* A bit for each tier that must keep this key. */
uint8_t hx_kept_tiers(const hx_index *index, const hx_key *key);
/* The same, but none if only timed pins keep it. */
uint8_t hx_pinned_tiers(const hx_index *index, const hx_key *key);
/* How many named contexts keep it. */
uint32_t hx_pin_holders(const hx_index *index, const hx_key *key);

#endif
