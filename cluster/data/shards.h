/* A chain cut into shards, which are what the pool places. The protos call a shard a run. Any thread. */
#ifndef HX_CLUSTER_DATA_SHARDS_H
#define HX_CLUSTER_DATA_SHARDS_H

#include "helixkv/v1/store.pb-c.h"
#include "kvstore/remote_source.h"

/* Stored data depends on both. */
#define HX_SHARD_BYTES (16 * HX_MIB)
enum { HX_SHARD_BLOCKS = 64 };

uint32_t hx_shard_length(const hx_chain *chain);
uint32_t hx_shard_count(const hx_chain *chain);
/* The blocks of shard `index`. */
hx_range hx_shard_blocks(const hx_chain *chain, uint32_t index);
/* What it is placed by: its first block's key, so that it stays with its owners as it grows. */
const hx_key *hx_shard_key(const hx_chain *chain, uint32_t index);

/* Names a shard to a member. It borrows nothing, and points into itself. */
typedef struct hx_shard_message {
    Helixkv__V1__Chain chain;
    Helixkv__V1__Run run;
    char tenant[HX_MAX_TENANT_BYTES + 1], namespace_name[HX_MAX_NAME_BYTES + 1];
    hx_key keys[HX_SHARD_BLOCKS + 1]; /* the parent's first */
    ProtobufCBinaryData opaque_key;
    Helixkv__V1__BlockExtra extras[HX_SHARD_BLOCKS], *extra_list[HX_SHARD_BLOCKS];
    uint32_t tokens[];
} hx_shard_message;

/* `deletions` is how many of the tenant's deletes the member must have applied. The caller frees the message. */
hx_status hx_shard_describe(const hx_chain *chain, uint32_t index, bool named, uint64_t deletions,
                            hx_shard_message **message_out);
/* The shard as a chain in this node's own share. */
hx_status hx_shard_open(hx_store *store, const hx_chain *chain, uint32_t index, hx_chain **shard_out);
/* The keys that the blocks from `first_block` on have in a share. The caller frees them. */
hx_status hx_shard_list_keys(hx_store *store, const hx_chain *chain, size_t first_block, hx_key **keys_out);

#endif
