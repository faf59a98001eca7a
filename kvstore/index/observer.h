/* Tells those who follow a namespace what becomes of its blocks. For a namespace with none, a call only tests a
 * pointer. With the store's lock. */
#ifndef HX_KVSTORE_INDEX_OBSERVER_H
#define HX_KVSTORE_INDEX_OBSERVER_H

#include "kvstore/index/block.h"
#include "kvstore/index/chain.h"

/* Its owner links it into the namespace's `observers`, and unlinks it. The calls are as those below, and the first may
 * be NULL. */
typedef struct hx_block_observer {
    hx_link link;
    void (*add)(struct hx_block_observer *self, const hx_block *block, const hx_key *parent, const uint32_t *tokens);
    void (*note)(struct hx_block_observer *self, const hx_block *block);
    void (*forget)(struct hx_block_observer *self, const hx_block *block);
    /* Optional: blocks with these keys, of which it may take the first few, are about to be added. */
    void (*expect)(struct hx_block_observer *self, const hx_key *keys, size_t count);
} hx_block_observer;

/* The index keeps no tokens, so they are offered wherever they pass by. Repeating it is harmless. The block's key must
 * come from these alone. */
void hx_observers_add(const hx_namespace *space, const hx_block *block, const hx_key *parent, const uint32_t *tokens);
/* The same for block `depth` of a chain, if it is one to tell of. */
void hx_observers_add_from(const hx_chain *chain, size_t depth, const hx_block *block);
/* The tiers that can serve the block may have changed. */
void hx_observers_note(const hx_namespace *space, const hx_block *block);
/* It is about to leave the index. */
void hx_observers_forget(const hx_namespace *space, const hx_block *block);
/* At each block of a put, before it is added. */
void hx_observers_expect(const hx_chain *chain, size_t depth);

#endif
