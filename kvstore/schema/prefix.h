/* A list of tokens and the chained keys of its whole blocks, or the keys that a caller gave in their place. It owns its
 * arrays and borrows its namespace. One thread at a time; it needs no lock. */
#ifndef HX_KVSTORE_SCHEMA_PREFIX_H
#define HX_KVSTORE_SCHEMA_PREFIX_H

#include "kvstore/schema/namespace.h"

/* Bytes that belong to one block of a chain. */
typedef struct hx_block_bytes {
    uint64_t block;
    const void *bytes;
    size_t size;
} hx_block_bytes;

/* All that a chain's keys can be made from. */
typedef struct hx_chain_source {
    const uint32_t *tokens;
    size_t token_count;
    const void *salt;
    size_t salt_bytes;
    const hx_block_bytes *extras; /* in rising order of block */
    size_t extra_count;
    /* For an opaque namespace, in place of tokens and extras. Their `block` is not read. */
    const hx_block_bytes *keys;
    size_t key_count;
    hx_block_bytes parent_key; /* may be empty */
    /* If set, in place of a salt: the chain is the shard that follows this key, in the store's share of a pool. */
    const hx_key *shard_parent;
    uint32_t tokens_before, tokens_after; /* of such a shard in its context, where it has layer groups */
    /* For such a shard, in place of tokens or a caller's keys: those that a share has its steps under. */
    const hx_key *stored_keys;
    size_t stored_count;
} hx_chain_source;

/* Without tokens it has one token, 0, for each key, and its root is the caller's parent key if there is one. */
typedef struct hx_prefix {
    const hx_namespace *space;
    uint32_t *tokens; /* leftover ones too */
    size_t token_count, token_capacity;
    size_t blocks;
    uint32_t block_tokens;
    bool borrows;        /* its tokens and salt */
    bool is_copy;        /* it was made from stored keys, so its tokens are zeros, and it is no request */
    hx_key *keys;        /* the root, then each whole block's: block i has the parent keys[i] and the key keys[i + 1] */
    size_t plain_blocks; /* the keys of blocks from this one on take more than tokens; SIZE_MAX if none do */
    char *salt;
    size_t salt_bytes;
    uint32_t tokens_before, tokens_after; /* as in its source */
} hx_prefix;

/* With layer groups, its blocks are the namespace's steps. The name is for errors. Destroy it after a failure too. */
hx_status hx_prefix_init(hx_prefix *prefix, const hx_namespace *space, const char *namespace_name,
                         const hx_chain_source *source);
/* A layer group's keys, for the whole steps of `steps`, which must outlive it and not grow. Destroy it likewise. */
hx_status hx_prefix_init_group(hx_prefix *prefix, const hx_namespace *group, const hx_prefix *steps);
/* Its first `blocks`, or all with the leftover tokens, of one that does not borrow. Destroy it likewise. */
hx_status hx_prefix_init_copy(hx_prefix *prefix, const hx_prefix *from, size_t blocks);
void hx_prefix_destroy(hx_prefix *prefix);

static inline size_t hx_prefix_blocks(const hx_prefix *prefix)
{
    return prefix->blocks;
}

/* Adds tokens and keys the blocks that they complete. */
hx_status hx_prefix_append(hx_prefix *prefix, const uint32_t *tokens, size_t count);
/* Adds one token. `mark` alone decides the key of the block that it completes. */
hx_status hx_prefix_append_marked(hx_prefix *prefix, uint32_t token, const hx_key *mark);
/* What its keys take besides tokens and a salt, in words for an error. NULL if nothing. */
const char *hx_prefix_other_inputs(const hx_prefix *prefix);

#endif
