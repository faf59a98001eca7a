/* What eviction knows of a block, for those who move it to another store. With the store's lock. */
#ifndef HX_KVSTORE_INDEX_BLOCK_USE_H
#define HX_KVSTORE_INDEX_BLOCK_USE_H

#include "kvstore/index/block.h"

/* A last use, in terms that mean the same in any store. */
typedef struct hx_block_age {
    uint64_t requests; /* that have come since */
    uint8_t kind;      /* HX_KIND_UNKNOWN if it has had none since the start */
} hx_block_age;

/* Higher is better kept. `order` decides among equal merits. */
typedef struct hx_block_worth {
    uint64_t order;
    float merit;
} hx_block_worth;

/* The blocks that follow it directly. Never too many, but see hx_policy_node. */
unsigned hx_block_children(const hx_block *block);
hx_block_age hx_block_age_of(const hx_index *index, const hx_block *block);
hx_block_worth hx_block_worth_of(const hx_index *index, const hx_block *block);
/* For a block that has had no use here. If the age is unknown, or from before this store's first request, it counts as
 * unused, and is evicted before such blocks of an earlier `arrival`. */
void hx_block_restore_age(hx_index *index, hx_block *block, hx_block_age age, uint64_t arrival);

#endif
